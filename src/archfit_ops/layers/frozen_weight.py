"""Implements a frozen layer's `.weight`: a float tensor that can be read but not written.

The tensor subclasses here define `__tensor_flatten__`, so compiled code follows the same rules.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from archfit_ops._compat.torch import (
    NO_TORCH_FUNCTION,
    refuse_access_to_storage,
    schema_of,
    tensor_without_storage,
    tree_leaves,
    tree_map_only,
)
from archfit_ops._compat.transformers import mark_as_initialized
from archfit_ops.layers.quantize_inputs import dequantize_weight

_NO_VALUES = (
    "a frozen weight has no float values in memory to point to; use weight.clone(), "
    "or leave the layer in float with freeze(model, skip=...)"
)


def refuse_write() -> NoReturn:
    raise RuntimeError(
        "this weight is frozen: it exists as int8 only, so it cannot be changed or trained. "
        "Change the float model and freeze that, or leave the layer in float with `skip`. "
        "To merge an adapter, save it, load it onto the float model, call merge_and_unload() and "
        "then freeze; it also runs unmerged"
    )


# This is cached because some models pass a layer's weight to `functional.linear` in every call.
@functools.cache
def _written_arguments(operator: Any) -> list[tuple[int, str]]:
    """Returns the position and name of each argument that the operator writes to."""
    formals = enumerate(schema_of(operator).arguments)
    return [(n, each.name) for n, each in formals if each.alias_info and each.alias_info.is_write]


def _values_of(given: Any) -> Any:
    if isinstance(given, _ReadOnly):
        return given._read()
    return type(given)(map(_values_of, given)) if isinstance(given, list | tuple) else given


class _ReadOnly(Tensor):
    """A tensor without storage. Operations get its values from `_read`, and writes are refused."""

    __torch_function__ = NO_TORCH_FUNCTION

    def _read(self) -> Tensor:
        raise NotImplementedError

    @classmethod
    def _empty(cls: Any, shape: Sequence[int], **options: Any) -> Any:
        # torch cannot take a view of an ordinary tensor and get an inference tensor back.
        with torch.inference_mode(False):
            tensor = tensor_without_storage(cls, shape, **options)
        # `other.data = weight` takes the empty storage without a dispatch, and reading it would
        # crash.
        refuse_access_to_storage(tensor, _NO_VALUES)
        return tensor

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        for position, name in _written_arguments(func):
            given = args[position] if position < len(args) else kwargs.get(name)
            if any(isinstance(tensor, _ReadOnly) for tensor in tree_leaves(given)):
                refuse_write()
        args = _values_of(args)
        results = func(*args, **{name: _values_of(given) for name, given in kwargs.items()})
        if not func.is_view:
            return results
        # `weight.to(dtype)` counts as a view, but may return a copy.
        source = args[0].untyped_storage()

        def guarded(x: Tensor) -> Tensor:
            return _View(x) if x.untyped_storage() is source else x

        is_one = isinstance(results, Tensor)
        return guarded(results) if is_one else tree_map_only(Tensor, guarded, results)

    # The operations below never reach `__torch_dispatch__`.

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "data" or (name == "requires_grad" and value):
            refuse_write()
        super().__setattr__(name, value)

    def requires_grad_(self, mode: bool = True) -> Tensor:
        self.requires_grad = mode
        return self

    def data_ptr(self) -> int:
        raise RuntimeError(_NO_VALUES)

    def __dlpack__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(_NO_VALUES)

    def numpy(self, *, force: bool = False) -> Any:
        array = self._read().numpy(force=force)
        array.flags.writeable = False
        return array

    def tolist(self) -> Any:
        return self._read().tolist()

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"FrozenWeight(size={list(self.shape)}, dtype={self.dtype}, device={self.device})"


mark_as_initialized(_ReadOnly)


class _View(_ReadOnly):
    """A read-only view of a frozen weight's dequantized values, such as `weight.T`."""

    viewed: Tensor

    @staticmethod
    def __new__(cls: Any, values: Tensor) -> Any:
        view = cls._empty(
            values.shape, strides=values.stride(), dtype=values.dtype, device=values.device
        )
        view.viewed = values
        return view

    def _read(self) -> Tensor:
        return self.viewed

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["viewed"], None

    @staticmethod
    def __tensor_unflatten__(tensors: Mapping[str, Tensor], *_: Any) -> Any:
        return _View(tensors["viewed"])


class FrozenWeight(_ReadOnly):
    """A frozen layer's `.weight`, whose values are dequantized on each use.

    Reading its shape, dtype or device costs nothing. It holds the layer's dict of buffers, so it
    stays current when a buffer is replaced.
    """

    buffers: Mapping[str, Any]
    layout_of_integers: tuple[bool, bool]
    name_in_layer: str

    @staticmethod
    def __new__(
        cls: Any,
        buffers: Mapping[str, Any],
        dtype: torch.dtype,
        rotate: bool,
        transposed: bool,
        name: str = "weight",
    ) -> Any:
        w_q = buffers[f"{name}_int8"]
        shape = (*w_q.shape[:-2], w_q.shape[-1], w_q.shape[-2]) if transposed else w_q.shape
        # The storage's size is nominal, so that code which adds up a layer's bytes is not misled.
        weight = cls._empty(shape, dtype=dtype, device=w_q.device, storage_size=1)
        weight.buffers, weight.layout_of_integers = buffers, (rotate, transposed)
        weight.name_in_layer = name
        return weight

    @property
    def weight_int8(self) -> Tensor:
        w_q: Tensor = self.buffers[f"{self.name_in_layer}_int8"]
        return w_q

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        """The integers' current device, since accelerate and DataParallel move buffers directly."""
        return self.weight_int8.device

    @property
    def weight_scale(self) -> Tensor:
        w_scale: Tensor = self.buffers[f"{self.name_in_layer}_scale"]
        return w_scale

    def _read(self) -> Tensor:
        rotate, transposed = self.layout_of_integers
        values = dequantize_weight(self.weight_int8, self.weight_scale[..., 0], self.dtype, rotate)
        return (values.mT if transposed else values).contiguous()

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Any, ...]]:
        return ["weight_int8", "weight_scale"], (self.dtype, *self.layout_of_integers)

    @staticmethod
    def __tensor_unflatten__(tensors: Mapping[str, Tensor], settings: Any, *_: Any) -> Any:
        return FrozenWeight(tensors, *settings)
