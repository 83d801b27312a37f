"""Defines the state dict of a frozen layer (format 2), and checks one before it is loaded.

See docs/int8/formats.md.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from archfit_ops._compat.torch import buffer_dict, parameter_dict
from archfit_ops._reference import ROTATION_BLOCK

FORMAT = 2
ROTATION = (1, ROTATION_BLOCK)  # the value of `weight_rotation`: its kind, and its block size
_STORED_DIMENSIONS = 6  # no float layer's weight has as many, so no float layer can load it
_KEYS = ("weight", "weight_scale", "weight_rotation")
EXPERT_WEIGHTS = ("gate_up_proj", "up_proj", "down_proj")


def weight_names(layer: nn.Module) -> tuple[str, ...]:
    """Returns the names of the layer's weights: "weight", or two for transformers' fused experts.

    Each of the experts' weights is stored as `weight` would be.
    """
    own = layer.__dict__
    if "has_gate" in own and "is_concatenated" in own:
        return "gate_up_proj" if own["has_gate"] else "up_proj", "down_proj"
    return ("weight",)


def stored_shape(shape: Sequence[int]) -> list[int]:
    return [shape[0], *[1] * (_STORED_DIMENSIONS - len(shape)), *shape[1:]]


def scale_shape(shape: Sequence[int]) -> list[int]:
    """Returns the shape of a weight's scales, one for each output. A 3-D weight holds experts."""
    return [*shape[: 2 if len(shape) == 3 else 1], 1]


def stored(w_q: Tensor) -> Tensor:
    """Returns the state dict's `weight`. It is contiguous, since safetensors takes no other."""
    return w_q.contiguous().view(stored_shape(w_q.shape))


def is_plain_int8(weight: Tensor) -> bool:
    """Whether the weight is int8 in its float shape, as in compressed-tensors and format 1."""
    return weight.dtype == torch.int8 and weight.dim() != _STORED_DIMENSIONS


def entries_of(weight: str, of_layer: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Returns the layer's entries that describe this weight or the quantization of its input.

    Entries of other int8 schemes are included. All are named as if the weight were `weight`.
    """
    # `*_int8` is the layer's own buffer, which torch's set_model_state_dict adds to a state dict.
    others = (f"{weight}_int8", *(f"{name}_bias" for name in EXPERT_WEIGHTS))
    return {
        name.replace(weight, "weight", 1): value
        for name, value in of_layer.items()
        if name.startswith((weight, "input_scale", "input_zero_point")) and name not in others
    }


def problem_with_kind(entries: Mapping[str, Tensor], rotate: bool) -> str | None:
    """Returns why a frozen layer cannot load entries with these names and dtypes, or None."""
    if "weight" in entries and entries["weight"].dtype != torch.int8:
        return (
            f"the layer is frozen, but its weight here is {entries['weight'].dtype}; "
            "load a float checkpoint first, and freeze afterwards"
        )
    if unknown := [name for name in entries if name not in _KEYS]:
        return (
            f"it has {unknown[0]}, which format {FORMAT} lacks; "
            "it is from another int8 scheme, or needs a later archfit-ops"
        )
    if absent := [name for name in _KEYS[:2] if name not in entries]:
        return f"it has no {absent[0]}; a frozen layer's entries must be loaded together"
    if ("weight_rotation" in entries) != rotate:
        saved, here = ("unrotated", "rotated") if rotate else ("rotated", "unrotated")
        return (
            f"its weight is {saved}, but the layer is {here}; "
            f"load it into freeze(model, rotate={not rotate})"
        )
    return None


def problem_with_values(entries: Mapping[str, Tensor], shape: torch.Size) -> str | None:
    """Returns why the entries' shapes or rotation do not fit an int8 weight of `shape`, or None."""
    of_weight = list(shape) if is_plain_int8(entries["weight"]) else stored_shape(shape)
    for name, expected in (("weight", of_weight), ("weight_scale", scale_shape(shape))):
        if list(entries[name].shape) != expected:
            return f"its {name} is {list(entries[name].shape)}, but the layer's is {expected}"
    rotation = entries.get("weight_rotation")
    if rotation is not None and not rotation.is_meta and rotation.tolist() != list(ROTATION):
        return (
            f"its weight_rotation is {rotation.tolist()}, and this release knows {list(ROTATION)}; "
            "upgrade archfit-ops"
        )
    return None


def check_state_dict(model: nn.Module, state_dict: Mapping[str, Any], prefix: str) -> None:
    """Raises if any layer would get a weight of the wrong kind, before anything has been loaded.

    Listing the keys as missing or unexpected would not do, since `strict=False` lets those pass.
    """
    by_layer: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, value in state_dict.items():
        layer_name, _, name = key.rpartition(".")
        if isinstance(value, Tensor):
            by_layer[layer_name][name] = value
    for name, layer in model.named_modules(prefix=prefix.rstrip("."), remove_duplicate=False):
        for weight in weight_names(layer) if name in by_layer else ():
            entries = entries_of(weight, by_layer[name])
            if entries and (problem := _problem(layer, weight, entries)):
                raise RuntimeError(f"cannot load {name or 'the layer'}: {problem}")


def _problem(layer: Any, weight: str, entries: Mapping[str, Tensor]) -> str | None:
    if (w_q := buffer_dict(layer).get(f"{weight}_int8")) is not None:
        return problem_with_kind(entries, layer.rotate) or problem_with_values(entries, w_q.shape)
    saved, own = entries.get("weight"), parameter_dict(layer).get(weight)
    if saved is None or own is None or saved.dtype != torch.int8 or not own.is_floating_point():
        return None
    return (
        "its weight is int8, but the layer is not frozen; "
        "freeze the model first, with the same skip and include as when it was saved"
    )
