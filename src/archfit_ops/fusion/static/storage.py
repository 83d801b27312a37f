"""Stores a calibration in a model's buffers, and loads one from a state dict."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from archfit_ops._compat.torch import add_hook_after_loading, add_load_hook, buffer_dict
from archfit_ops.fusion.static import program
from archfit_ops.fusion.static.calibration import Buffer, Calibration
from archfit_ops.fusion.static.hooks import HOOKS, checksum, hooks_in
from archfit_ops.fusion.static.input_range import INPUT_RANGE, SEEN
from archfit_ops.fusion.static.program import CALIBRATED, FINGERPRINT
from archfit_ops.fusion.static.report import UNCAPTURED
from archfit_ops.fusion.static.weights import MARKER, WEIGHTS, WatchedWeights, store_weights
from archfit_ops.layers.conv import FROZEN_CONV2D
from archfit_ops.layers.forms import form_of, set_form
from archfit_ops.layers.frozen import INPUT_SCALE, RESIDUAL_SCALE, is_frozen
from archfit_ops.models import loading
from archfit_ops.models.loading import FRAGILE_MARKER

FORMAT = 1  # the calibration format's version, which each marker buffer holds
_MARKERS = (MARKER, FRAGILE_MARKER)
ENTRIES = (*_MARKERS, FINGERPRINT, HOOKS, INPUT_RANGE, WEIGHTS, INPUT_SCALE, RESIDUAL_SCALE)
_DTYPES = dict.fromkeys((*_MARKERS, FINGERPRINT, HOOKS), torch.int32) | {WEIGHTS: torch.bfloat16}


def _store(model: nn.Module, entries: Mapping[Buffer, Tensor]) -> None:
    """Registers the entries as buffers, in place of any earlier calibration."""
    for module in model.modules():
        if form_of(module) is CALIBRATED:
            set_form(module, None)
        vars(module).pop(UNCAPTURED, None)
        for name in (*ENTRIES, SEEN):
            if name in buffer_dict(module):
                del buffer_dict(module)[name]
    for (module, name), value in entries.items():
        _register(module, name, value)


@torch.inference_mode(False)
def _register(module: nn.Module, name: str, value: Tensor) -> None:
    device = next(itertools.chain(module.buffers(), module.parameters())).device
    # Loading assigns the saved buffers but not those derived from them, so none may start on the
    # meta device.
    if device.type == "meta":
        device = value.device
    own = value.detach().to(device, _DTYPES.get(name, torch.float32), copy=True)
    module.register_buffer(name, own if name == WEIGHTS else own.reshape(()))


def store_calibration(model: nn.Module, found: Calibration, fragile: Iterable[nn.Module]) -> None:
    marker = torch.tensor(FORMAT, device="cpu")
    entries = {(layer, FRAGILE_MARKER): marker for layer in fragile}
    for root, peak in found.input_ranges.items():
        entries[root, MARKER] = marker
        entries[root, FINGERPRINT] = torch.tensor(found.fingerprints[root], device="cpu")
        if 0 < peak < torch.inf:
            entries[root, INPUT_RANGE] = torch.tensor(peak, device="cpu")
    _store(model, found.scales | entries)
    for module in {model, *found.input_ranges} if found.input_ranges else ():
        store_weights(module)
        if hooks := hooks_in(WatchedWeights(module).inner_modules):
            _register(module, HOOKS, torch.tensor(checksum(hooks), device="cpu"))
    for module, reason in found.uncaptured.items():
        vars(module)[UNCAPTURED] = reason


def activate(model: nn.Module) -> None:
    """Builds the program of each calibrated module in the model.

    Children go first, because a parent's guard records the state of its children.
    """
    for module in reversed(list(model.modules())):
        if MARKER in buffer_dict(module) or WEIGHTS in buffer_dict(module):
            program.activate(module)


def fragile_layers(model: nn.Module) -> set[nn.Module]:
    """Returns the layers that calibration left in float for their error, and that still are."""
    marked = (module for module in model.modules() if FRAGILE_MARKER in buffer_dict(module))
    return {module for module in marked if not is_frozen(module)}


def load_calibration(model: nn.Module, entries: Mapping[str, Tensor], prefix: str = "") -> None:
    """Gives a frozen model the calibration found among these entries of a state dict.

    Call `after_loading` once the model has its weights.
    """
    found = {}
    for path, module in model.named_modules():
        start = f"{prefix}{path}." if path else prefix
        for name in ENTRIES:
            is_scale = name in (INPUT_SCALE, RESIDUAL_SCALE)
            if start + name in entries and (not is_scale or form_of(module) is FROZEN_CONV2D):
                found[module, name] = entries[start + name]
    _store(model, found)


def after_loading(model: nn.Module, *_: Any) -> None:
    """Builds the programs of a calibration that has just been loaded.

    Pickled models name this function, so it must keep its name and module.
    """
    marked = [module for module in model.modules() if MARKER in buffer_dict(module)]
    if any(form_of(module) is not CALIBRATED for module in marked):
        # A calibration from an earlier release has no stored weights, so the loaded ones are taken.
        if not any(WEIGHTS in buffer_dict(module) for module in marked):
            store_weights(model)
        activate(model)


def check_entries(entries: Mapping[str, Any]) -> None:
    """Raises if a calibration entry has an unknown format or is not one positive number."""
    for key, value in entries.items():
        name = key.rpartition(".")[2]
        if name not in ENTRIES or name == WEIGHTS or value.is_meta:
            continue
        if name in _MARKERS and value.tolist() != FORMAT:
            raise RuntimeError(
                f"cannot load {key}: the calibration has format {value.tolist()}, and this release "
                f"reads format {FORMAT}; upgrade archfit-ops"
            )
        if value.numel() != 1 or not 0 < float(value) < torch.inf:
            raise RuntimeError(
                f"cannot load {key}: it must be one positive number; calibrate again"
            )


def load_hook(model: nn.Module, state_dict: Mapping[str, Any], prefix: str, *_: Any) -> None:
    """Takes the calibration from a state dict, before torch loads that into the model.

    Pickled models name this function, so it must keep its name and module.
    """
    own = {key: value for key, value in state_dict.items() if key.startswith(prefix)}
    if not any(key.rpartition(".")[2] in ENTRIES for key in own):
        _refuse_weights_without_scales(model, own, prefix)
        return
    check_entries(own)
    # The layers must be frozen or float, as they were saved, before they take their scales.
    loading.load_hook(model, own, prefix)
    load_calibration(model, own, prefix)
    add_hook_after_loading(model, after_loading)


def _refuse_weights_without_scales(model: nn.Module, own: Mapping[str, Any], prefix: str) -> None:
    for path, module in model.named_modules(prefix=prefix.rstrip(".")):
        weight = own.get(f"{path}.weight")
        is_bare = weight is not None and f"{path}.{INPUT_SCALE}" not in own
        if is_bare and INPUT_SCALE in buffer_dict(module):
            raise RuntimeError(
                f"cannot load {path}: the layer is calibrated, but was saved without calibration; "
                "load the weights first, and calibrate afterwards"
            )


def add_calibration_hook(model: nn.Module) -> None:
    """Makes `load_state_dict` restore a saved calibration, if the model has convolutions."""
    if any(isinstance(module, nn.Conv2d) for module in model.modules()):
        # The hook goes first, so that a bad entry stops the loading before anything has changed.
        add_load_hook(model, load_hook, first=True)
