"""Describes the expressions that a rewritten `forward` fuses, so that the report can check them."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn

from archfit_ops._compat.torch import child_dict
from archfit_ops.fusion.eager import children
from archfit_ops.layers.forms import form_of
from archfit_ops.layers.linear import FROZEN_LINEARS

CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


class LinearReference(NamedTuple):
    """Names a Linear by its attribute, or those that a key or a slice picks in a container."""

    name: str
    key: int | str | slice = slice(None)

    def candidates(self, modules: dict[str, Any]) -> dict[str, Any]:
        """Returns the layers that this may refer to, by their paths."""
        held: Any = modules.get(self.name)
        if not isinstance(held, CONTAINERS):
            return {self.name: held}
        keys = list(child_dict(held))
        if isinstance(self.key, str):
            keys = [self.key]
        else:
            keys = keys[self.key] if isinstance(self.key, slice) else keys[self.key :][:1]
        picked = {f"{self.name}.{key}": child_dict(held).get(key) for key in keys}
        return {path: module for path, module in picked.items() if _is_linear(module)}


def _is_linear(module: Any) -> bool:
    inner = getattr(module, "base_layer", module)  # a peft adapter wraps its Linear
    return isinstance(inner, nn.Linear) or form_of(inner) in FROZEN_LINEARS


class Site(NamedTuple):
    """One fused expression in a `forward`."""

    layers: tuple[LinearReference, ...]  # in running order
    activation: str | None  # the activation's name, if it is an attribute of the module

    def obstacles(self, modules: dict[str, Any]) -> Iterator[str | None]:
        """Yields each reason why the expression does not fuse, and None if some Linears do."""
        if self.activation in modules and not children.fusable_activation(modules[self.activation]):
            yield f"its {self.activation} {children.CANNOT_FUSE}"
            return
        candidates = [layer.candidates(modules) for layer in self.layers]
        for found in candidates:
            blocked = [path for path in found if not children.is_frozen_linear(found[path])]
            yield from (f"its {path} {children.CANNOT_FUSE}" for path in blocked)
            if len(blocked) == len(found):
                return
        for last in filter(children.is_frozen_linear, candidates[-1].values()):
            width = last.weight_int8.shape[1] if len(self.layers) > 1 else None
            yield children.row_obstacle(last.float_dtype, width)
