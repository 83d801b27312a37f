"""`convert(model)`: int8 arithmetic on float weights, for training."""

from collections.abc import Iterable
from typing import TypeVar

from torch import nn

from archfit_ops.fusion.eager.modules import fuse_batch_norms, fuse_own_norms
from archfit_ops.layers.forms import form_of, set_form
from archfit_ops.models.finishing import finish
from archfit_ops.models.kinds import EXPERTS
from archfit_ops.models.op_lists import checked, default_ops
from archfit_ops.models.report import warn_if_little_is_int8
from archfit_ops.models.selection import (
    NOT_IN_OPS,
    Patterns,
    check_is_model,
    reusable,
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
    """Changes the model's layers to int8 ones, in place, and returns it. To serve, use `freeze`.

    `ops` lists the kinds, as in "nn.Linear"; it defaults to the build's list. `skip` takes module
    names or glob patterns, modules or classes, and leaves them and their children in float.
    Output heads, adapters and layers that may read raw input stay in float too, unless `include`
    names them in the same way.
    `rotate` applies a Hadamard rotation to Linear's operands, which lowers the error.
    `int8_backward` runs Linear's two backward products in int8 as well.
    Classes, parameters, buffers and hooks stay the same. See `conversion_report`.
    """
    check_is_model(model, "convert")
    wanted = default_ops() if ops is None else checked(ops)
    skip = reusable(skip)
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
        elif form_of(module) is kind.converted:  # by an earlier call
            set_form(module, None)
    finish(model, layers)
    if "nn.RMSNorm" in wanted:  # a library's own, which no kind covers
        fuse_own_norms(model, skipped_modules(model, skip))
    fuse_batch_norms(model)
    warn_if_little_is_int8(model)
    return model
