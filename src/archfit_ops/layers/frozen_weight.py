"""What `.weight` gives on a frozen layer: a float tensor that can be read but not written."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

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


def _guard_storage(weight: Tensor) -> None:
    """`other.data = weight` takes the empty storage unseen, and reading that would crash."""
    if guard := getattr(torch._C, "_set_storage_data_ptr_access_error_msg", None):
        guard(weight.untyped_storage()._cdata, _NO_VALUES)


class FrozenWeight(Tensor):
    """Its shape, dtype and device cost nothing. An operation that needs its values dequantizes
    them, and one that would write to it, or to a view of it, is refused.
    """

    _read: Callable[[], Tensor]
    source: Tensor | None  # the int8 tensor, unless this is a view
    _is_hf_initialized = True  # or transformers would give it random values after loading

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(
        cls: Any,
        read: Callable[[], Tensor],
        shape: Sequence[int],
        dtype: torch.dtype,
        device: torch.device,
        strides: Sequence[int] | None = None,
        source: Tensor | None = None,
    ) -> Any:
        # torch cannot take a view of an ordinary tensor and get an inference tensor back.
        with torch.inference_mode(False):
            weight = cls._make_wrapper_subclass(cls, shape, strides, dtype=dtype, device=device)
        _guard_storage(weight)
        weight._read, weight.source = read, source
        return weight

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        for position, formal in enumerate(func._schema.arguments):
            if formal.alias_info is not None and formal.alias_info.is_write:
                given = args[position] if position < len(args) else kwargs.get(formal.name)
                if any(isinstance(tensor, cls) for tensor in tree_leaves(given)):
                    refuse_write()

        storages = []

        def read(weight: FrozenWeight) -> Tensor:
            values = weight._read()
            storages.append(values.untyped_storage())
            return values

        def protect_view(result: Tensor) -> Tensor:
            if result.layout != torch.strided or result.untyped_storage() not in storages:
                return result
            layout = result.shape, result.dtype, result.device, result.stride()
            view: Tensor = cls(lambda: result, *layout)
            return view

        args, kwargs = tree_map_only(cls, read, (args, kwargs))
        return tree_map_only(Tensor, protect_view, func(*args, **kwargs))

    # The rest never reaches __torch_dispatch__.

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
        return f"FrozenWeight({self._read()!r})"
