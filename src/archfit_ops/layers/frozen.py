"""Holds a frozen layer's weights, and keeps them right when it is moved, cast, saved or loaded.

The int8 tensors are buffers, so that optimizers and `next(model.parameters()).dtype` never see
them. The layer also has the attribute `rotate`, and the attributes `float_dtype` and
`channels_last`, which describe the float weight that it replaces.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from archfit_ops._compat.torch import (
    APPLY_METHOD,
    REPLICATE_METHOD,
    buffer_dict,
    class_apply,
    set_unsaved_buffer_names,
    unsaved_buffer_names,
)
from archfit_ops.layers import frozen_format
from archfit_ops.layers.forms import Form, form_of, replicate, set_form
from archfit_ops.layers.frozen_format import EXPERT_WEIGHTS, weight_names
from archfit_ops.layers.frozen_weight import FrozenWeight, refuse_write
from archfit_ops.operators.functional import is_channels_last

# A calibrated convolution keeps the scales of its input and of its residual in these buffers.
INPUT_SCALE, RESIDUAL_SCALE = "static_scale", "static_residual_scale"
_ASSIGN = "assign_to_params_buffers"


class FrozenForm(Form):
    """The form of a frozen layer: its `forward`, and the methods that protect its int8 weights."""

    def __init__(
        self,
        name: str,
        forward: Callable[..., Tensor],
        transposed: bool = False,
        weights: Sequence[str] = ("weight",),
    ) -> None:
        methods: dict[str, Callable[..., Any]] = {
            "forward": forward,
            "extra_repr": _extra_repr,
            "register_parameter": functools.partial(_register, "register_parameter"),
            "register_buffer": functools.partial(_register, "register_buffer"),
            APPLY_METHOD: _apply,
            REPLICATE_METHOD: _replicate,
            "_save_to_state_dict": _save_to_state_dict,
            "_load_from_state_dict": _load_from_state_dict,
        }
        super().__init__(name, methods, weights, _expose_weights)
        self._transposed = transposed

    def is_transposed(self, layer: nn.Module) -> bool:
        """Whether a float weight is `[..., K, N]`, while the integers are `[..., N, K]`."""
        return self._transposed or (
            weight_names(layer)[0] in EXPERT_WEIGHTS and bool(layer.is_transposed)
        )


def _own_buffers(layer: nn.Module) -> list[str]:
    parts = ("_int8", "_scale", "_rotation")
    return [
        *(name + part for name in weight_names(layer) for part in parts),
        INPUT_SCALE,
        RESIDUAL_SCALE,
    ]


def is_frozen(module: object) -> bool:
    return isinstance(form_of(module), FrozenForm)


def take_frozen_form(layer: nn.Module, form: FrozenForm) -> None:
    """Gives a layer its frozen form. It must have its int8 buffers and attributes already."""
    set_form(layer, form)
    _expose_weights(layer)


def drop_frozen_form(layer: Any) -> None:
    """Removes a layer's frozen form and int8 buffers, which leaves it with no weight at all."""
    set_form(layer, None)
    set_unsaved_buffer_names(layer, set(unsaved_buffer_names(layer)))
    for name in (*weight_names(layer), *_own_buffers(layer)):
        buffer_dict(layer).pop(name, None)
    del layer.rotate, layer.float_dtype, layer.channels_last


class _WeightDeletionGuard(set[str]):
    """The set of a layer's non-persistent buffer names, made to refuse `del layer.weight`.

    This set's `discard` is the only method that torch calls when it deletes a buffer.
    """

    buffers: dict[str, Any]
    weights: Sequence[str]

    def discard(self, name: Any) -> None:
        if name in self.weights:
            self.buffers[name] = None
            refuse_write()
        super().discard(name)

    def __reduce__(self) -> tuple[Any, ...]:
        return set, (list(self),)


def _expose_weights(layer: Any) -> None:
    """Sets each weight attribute of the layer to a read-only `FrozenWeight`."""
    form: Any = form_of(layer)
    names = _WeightDeletionGuard(unsaved_buffer_names(layer))
    names.buffers, names.weights = buffer_dict(layer), weight_names(layer)
    set_unsaved_buffer_names(layer, names)
    for name in names.weights:
        # This empty buffer makes torch send any assignment to the weight to `_register`.
        buffer_dict(layer)[name] = None
        settings = layer.float_dtype, layer.rotate, form.is_transposed(layer), name
        vars(layer)[name] = FrozenWeight(buffer_dict(layer), *settings)


def int8_weight(layer: Any, name: str = "weight") -> tuple[Tensor, Tensor]:
    """Returns the integers and their scales. Raises if a loader has forced a float weight in."""
    buffers = buffer_dict(layer)
    if name not in buffers or buffers[name] is not None:
        refuse_write()
    return buffers[name + "_int8"], buffers[name + "_scale"]


def in_kernel_layout(w_q: Tensor) -> Tensor:
    layout = torch.channels_last if w_q.dim() == 4 else torch.contiguous_format
    return w_q.detach().contiguous(memory_format=layout)


def _register(method: str, layer: Any, name: str, value: Any, *args: Any, **kwargs: Any) -> None:
    """Implements `register_parameter` and `register_buffer`, and refuses to replace a weight."""
    if name not in weight_names(layer):
        getattr(type(layer), method)(layer, name, value, *args, **kwargs)
        return
    _expose_weights(layer)  # torch removes the old value before it registers the new one
    # peft assigns a layer its own weight when it unwraps it.
    if not (
        isinstance(value, FrozenWeight)
        and value.buffers is buffer_dict(layer)
        and value.name_in_layer == name
    ):
        refuse_write()


def _apply(layer: Any, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
    """Implements `.to()`, `.half()` and the like, which move the frozen buffers but cast none.

    The buffers keep their layout too. The requested dtype and layout are recorded on the layer.
    """
    w_q, *_ = (int8_weight(layer, name)[0] for name in weight_names(layer))
    layout = torch.channels_last if layer.channels_last else torch.contiguous_format
    probe = w_q.new_empty([2] * w_q.dim(), dtype=layer.float_dtype)
    probe = fn(probe.contiguous(memory_format=layout))
    own = [buffer_dict(layer).get(name) for name in _own_buffers(layer)]

    def apply(tensor: Tensor) -> Tensor:
        result = fn(tensor)
        changed = result.dtype != tensor.dtype or result.stride() != tensor.stride()
        is_own = any(tensor is buffer for buffer in own)
        return tensor.to(result.device) if changed and is_own else result

    class_apply(layer, apply, *args, **kwargs)
    layer.float_dtype, layer.channels_last = probe.dtype, is_channels_last(probe)
    _expose_weights(layer)
    return layer


def _save_to_state_dict(layer: Any, destination: Any, prefix: str, keep_vars: bool) -> None:
    type(layer)._save_to_state_dict(layer, destination, prefix, keep_vars)
    for name in weight_names(layer):
        int8_weight(layer, name)
        destination[prefix + name] = frozen_format.stored(destination.pop(f"{prefix}{name}_int8"))


def _load_from_state_dict(
    layer: Any,
    state_dict: dict[str, Any],
    prefix: str,
    metadata: Any,
    strict: bool,
    missing_keys: list[str],
    *rest: Any,
) -> None:
    frozen_format.check_state_dict(layer, state_dict, prefix)
    for name in weight_names(layer):
        key, shape = prefix + name, buffer_dict(layer)[f"{name}_int8"].shape
        if (w_q := state_dict.pop(key, None)) is not None:
            state_dict[f"{key}_int8"] = in_kernel_layout(w_q.reshape(shape))
            state_dict[f"{key}_scale"] = state_dict[f"{key}_scale"].detach().float()
    for key in state_dict.keys() & {prefix + INPUT_SCALE, prefix + RESIDUAL_SCALE}:
        state_dict[key] = state_dict[key].float()
    metadata = {**metadata, _ASSIGN: metadata.get(_ASSIGN) is True}  # format 1 put a string there
    load = type(layer)._load_from_state_dict
    load(layer, state_dict, prefix, metadata, strict, missing_keys, *rest)
    for key in (prefix + name for name in weight_names(layer)):
        if f"{key}_int8" in missing_keys:
            missing_keys[missing_keys.index(f"{key}_int8")] = key
    _expose_weights(layer)


def _replicate(layer: Any) -> Any:
    _expose_weights(replica := replicate(layer))
    return replica


def _extra_repr(layer: Any) -> str:
    return f"{type(layer).extra_repr(layer)}, frozen, rotate={layer.rotate}".removeprefix(", ")
