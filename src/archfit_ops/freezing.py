"""`freeze(model)`: weights that exist as int8 only, for serving and under LoRA."""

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
    reusable,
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
    """Makes the weights of Linears, convolutions and experts int8, in place. Returns the model.

    `skip` and `include` are as for `convert`. `rotate` applies a Hadamard rotation to Linear's
    weights and inputs, which lowers the error. With `device`, each weight is quantized there in
    turn and the rest of the model follows, so the float model never has to fit on it.
    `fuse` lets the norms, activations and sibling layers around them run in fewer kernels.
    `calibration` is an iterable of inputs, for a convolutional network. Its images then stay int8
    between the layers, with scales measured on those inputs; fragile layers stay in float, and the
    model is put in evaluation mode.
    If this stops part-way, each layer is either frozen or untouched: call it again to finish.
    """
    check_is_model(model, "freeze")
    if not isinstance(rotate, bool):
        raise TypeError(f"rotate must be True or False, not {rotate!r}; put what to skip in a list")
    target = None if device is None else torch.device(device)
    skip, include = reusable(skip), reusable(include)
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
    for layer in layers:  # what stays in float computes in float, even if it had been converted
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
    storage.adopt_when_loading(model)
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
    """Chooses the layers again, by measurement, and finds their scales. It changes nothing."""
    inputs, frozen = checked_batches(batches), list(filter(is_frozen, model.modules()))
    doubtful = [layer.module for layer in layers if layer.reason in PRECAUTIONS]

    def int8_convs(*others: nn.Module) -> set[nn.Module]:
        chosen = [*frozen, *others, *(layer.module for layer in layers if layer.reason is None)]
        return {module for module in chosen if isinstance(module, nn.Conv2d)}

    if not int8_convs(*doubtful):
        raise ValueError(
            "calibration serves convolutions, and none of this model's will be int8; leave it out"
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
    """With few layers, even a ruinous one need not stand out from the others as fragile."""
    return all(error < 0.02 for name, error in errors.items() if model.get_submodule(name) is layer)


def _prepare_pretrained_libraries() -> None:
    """Teaches `save_pretrained` and `from_pretrained` about frozen layers, if they are in use."""
    libraries = {"transformers.modeling_utils", "diffusers.models.modeling_utils"}
    is_wanted = not libraries.isdisjoint(sys.modules) and importlib.util.find_spec("transformers")
    if is_wanted and importlib.util.find_spec("transformers.core_model_loading"):  # version 5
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
