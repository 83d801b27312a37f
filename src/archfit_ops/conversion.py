"""`convert`, which gives a model int8 arithmetic but keeps its float weights, for training."""

from collections.abc import Iterable
from typing import TypeVar

from torch import nn

from archfit_ops.fusion.eager.modules import fuse_batch_norms, fuse_custom_norms
from archfit_ops.layers.forms import form_of, set_form
from archfit_ops.models.finishing import finish
from archfit_ops.models.kinds import EXPERTS
from archfit_ops.models.op_lists import checked_ops, default_ops
from archfit_ops.models.report import warn_if_little_is_int8
from archfit_ops.models.selection import (
    NOT_IN_OPS,
    Patterns,
    check_is_model,
    pattern_list,
    select,
    skipped_modules,
)

Model = TypeVar("Model", bound=nn.Module)


def convert(
    model: Model,
    ops: str | Iterable[str | type[nn.Module]] | None = None,
    skip: Patterns = (),
    *,
    include: Patterns = (),
    rotate: bool = True,
    int8_backward: bool = False,
) -> Model:
    """Makes the model's layers compute in int8, in place, for training. To serve, use `freeze`.

    Classes, parameters, buffers and hooks stay the same. Output heads, routers, adapters and layers
    that may read raw input stay in float. `conversion_report` shows the outcome.

    Args:
        model: The module to change.
        ops: The kinds of layer to convert, as names such as "nn.Linear" or as classes. The default
            is the build's list, which `python -m archfit_ops ops` shows and can narrow.
        skip: Module names, glob patterns, modules or classes to leave in float, with their
            children.
        include: Layers to convert although they would stay in float by default, given as for
            `skip`.
        rotate: Whether to apply a Hadamard rotation to each Linear's input and weight, which lowers
            the error.
        int8_backward: Whether a Linear's two backward products run in int8 too.

    Returns:
        `model` itself.
    """
    check_is_model(model, "convert")
    wanted = default_ops() if ops is None else checked_ops(ops)
    skip = pattern_list(skip)
    layers = select(model, skip, include)
    for layer in layers:
        module, kind = layer.module, layer.kind
        if kind.op not in wanted:
            layer.reason = NOT_IN_OPS
        elif kind is EXPERTS:
            layer.reason = layer.reason or "fused experts can be frozen, but not trained in int8"
        elif layer.reason is None:
            set_form(module, kind.converted)
            if kind.is_linear:
                module.rotate, module.int8_backward = rotate, int8_backward
        elif form_of(module) is kind.converted:  # an earlier call converted it
            set_form(module, None)
    finish(model, layers)
    if "nn.RMSNorm" in wanted:  # a library's own RMSNorm class has no `Kind`
        fuse_custom_norms(model, skipped_modules(model, skip))
    fuse_batch_norms(model)
    warn_if_little_is_int8(model)
    return model
