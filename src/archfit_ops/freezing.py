"""`freeze`, which replaces a model's float weights with int8 ones, for serving and for LoRA."""

import importlib
import importlib.util
import math
import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from archfit_ops.conversion import Model
from archfit_ops.fusion.eager import modules as eager
from archfit_ops.fusion.static import storage
from archfit_ops.fusion.static.calibration import (
    Calibration,
    calibrate,
    checked_batches,
    trial_batch,
)
from archfit_ops.layer_errors import sensitivity
from archfit_ops.layers.experts import FROZEN_EXPERTS
from archfit_ops.layers.forms import form_of, set_form
from archfit_ops.layers.frozen import is_frozen
from archfit_ops.layers.linear import FROZEN_LINEARS
from archfit_ops.models.finishing import finish
from archfit_ops.models.freeze_layers import (
    by_shared_weight,
    check_finite,
    freeze_group,
    select_for_freezing,
    weights_of,
)
from archfit_ops.models.report import warn_if_little_is_int8
from archfit_ops.models.selection import (
    FRAGILE,
    PRECAUTIONS,
    Layer,
    Pattern,
    Patterns,
    check_is_model,
    pattern_list,
    skipped_modules,
)
from archfit_ops.models.training import guard_training


def freeze(
    model: Model,
    skip: Patterns = (),
    rotate: bool = True,
    calibration: Iterable[Any] | None = None,
    *,
    include: Patterns = (),
    device: torch.device | str | int | None = None,
    fuse: bool = True,
) -> Model:
    """Replaces the weights of Linears, convolutions and experts with int8 ones, in place.

    Frozen weights cannot be trained, though gradients pass through them. Output heads, routers,
    adapters and layers that may read raw input stay in float, and so do narrow convolutions without
    calibration. `conversion_report` shows the outcome. If this function stops part-way, each layer
    is either frozen or untouched: call it again to finish.

    Args:
        model: The module to change.
        skip: Module names, glob patterns, modules or classes to leave in float, with their
            children.
        rotate: Whether to apply a Hadamard rotation to each Linear's weight and input, which lowers
            the error.
        calibration: An iterable of sample inputs, for a convolutional network. Its activations then
            stay int8 between the layers, with scales measured on those inputs. Layers with an
            unusually large error stay in float, and the model is put in evaluation mode.
        include: Layers to freeze although they would stay in float by default, given as for `skip`.
        device: Where to quantize the weights, one at a time. The rest of the model is moved there
            afterwards, so the float model never has to fit on it.
        fuse: Whether the norms, activations and sibling layers around frozen layers run in fewer
            kernels. False also unfuses a model that is already frozen.

    Returns:
        `model` itself.
    """
    check_is_model(model, "freeze")
    if not isinstance(rotate, bool):
        raise TypeError(f"rotate must be True or False, not {rotate!r}; put what to skip in a list")
    target = None if device is None else torch.device(device)
    skip, include = pattern_list(skip), pattern_list(include)
    layers = select_for_freezing(
        model, skip, include, storage.fragile_layers(model), calibration is not None
    )
    _check_same_rotation(model, rotate)
    for first, *_ in by_shared_weight(layers):
        for weight in weights_of(first.module).values():
            check_finite(first.name, weight)
    measured = None
    if calibration is not None:
        layers, measured = _calibrate(model, calibration, layers, skip, rotate, include)
    _prepare_pretrained_libraries()
    # A layer that stays in float must compute in float, even if `convert` changed it earlier.
    for layer in layers:
        if layer.kind.frozen and form_of(layer.module) is layer.kind.converted:
            set_form(layer.module, None)
    try:
        for group in by_shared_weight(layers):
            freeze_group(group, rotate, target)
    finally:
        finish(model, layers)
        guard_training(model)
    if fuse:
        eager.fuse(model, skipped_modules(model, skip))
    else:
        eager.unfuse(model, "freeze was given fuse=False")
    if measured is not None:
        fragile = [layer.module for layer in layers if layer.reason == FRAGILE]
        storage.store_calibration(model.eval(), measured, fragile)
    storage.activate(model)
    storage.add_calibration_hook(model)
    if target is not None:
        model.to(target)
    warn_if_little_is_int8(model)
    return model


def _calibrate(
    model: nn.Module,
    batches: Iterable[Any],
    layers: list[Layer],
    skip: list[Pattern],
    rotate: bool,
    include: list[Pattern],
) -> tuple[list[Layer], Calibration]:
    """Chooses the layers again by their measured errors, and returns them with the scales.

    The model is not changed.
    """
    inputs, frozen = checked_batches(batches), list(filter(is_frozen, model.modules()))
    doubtful = [layer.module for layer in layers if layer.reason in PRECAUTIONS]

    def int8_convs(*others: nn.Module) -> set[nn.Module]:
        chosen = [*frozen, *others, *(layer.module for layer in layers if layer.reason is None)]
        return {module for module in chosen if isinstance(module, nn.Conv2d)}

    if not int8_convs(*doubtful):
        raise ValueError(
            "calibration applies only to convolutions, and none of this model's will be int8; "
            "call freeze without calibration"
        )
    if any(tensor.is_meta for tensor in model.parameters()):
        raise ValueError(
            "a model on 'meta' cannot be calibrated; to load a calibrated state dict, "
            "call freeze without calibration"
        )
    if not frozen:  # a frozen model has no float output to compare with
        trial, candidates = [trial_batch(inputs)], [*include, *doubtful]
        found = sensitivity(model, trial, math.inf, rotate=rotate, include=candidates)
        fragile = set(map(model.get_submodule, found.fragile))
        cleared = [m for m in doubtful if m not in fragile and _is_harmless(model, m, found.errors)]
        layers = select_for_freezing(model, skip, [*include, *cleared], fragile, calibrating=True)
    return layers, calibrate(model, inputs, int8_convs())


def _is_harmless(model: nn.Module, layer: nn.Module, errors: dict[str, float]) -> bool:
    """Whether the layer's own error is small in absolute terms.

    `Sensitivity.fragile` compares with the median layer, so among few layers it can miss a bad one.
    """
    return all(error < 0.02 for name, error in errors.items() if model.get_submodule(name) is layer)


def _prepare_pretrained_libraries() -> None:
    """Imports `archfit_ops.hf` if transformers or diffusers is in use, so that saving works."""
    libraries = {"transformers.modeling_utils", "diffusers.models.modeling_utils"}
    is_wanted = not libraries.isdisjoint(sys.modules) and importlib.util.find_spec("transformers")
    # This module is new in transformers 5.
    if is_wanted and importlib.util.find_spec("transformers.core_model_loading"):
        importlib.import_module("archfit_ops.hf")


def _check_same_rotation(model: nn.Module, rotate: bool) -> None:
    frozen = {
        name: m
        for name, m in model.named_modules()
        if form_of(m) in (*FROZEN_LINEARS, FROZEN_EXPERTS)
    }
    if frozen and all(module.rotate != rotate for module in frozen.values()):
        raise ValueError(
            f"{next(iter(frozen)) or 'the model'} is already frozen with rotate={not rotate}; "
            "pass that, or start again from the float model"
        )
