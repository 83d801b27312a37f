"""The expressions that a copy of a `forward` replaces, and what keeps each from fusing now."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn

from archfit_ops.fusion.eager import children
from archfit_ops.layers.forms import form_of
from archfit_ops.layers.linear import FROZEN_LINEARS

CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


class Layer(NamedTuple):
    """A Linear by its attribute, or one in a container. With no key, that may be any of them."""

    name: str
    key: int | str | None = None

    def candidates(self, modules: dict[str, Any]) -> dict[str, Any]:
        """By their paths."""
        held: Any = modules.get(self.name)
        if not isinstance(held, CONTAINERS):
            return {self.name: held}
        keys = list(held._modules)
        if self.key is None:
            keys = [key for key in keys if _holds_linear(held._modules[key])]
        elif isinstance(self.key, int) and -len(keys) <= self.key < len(keys):
            keys = [keys[self.key]]
        else:
            keys = [str(self.key)]
        found = {f"{self.name}.{key}": held._modules.get(key) for key in keys}
        return found or {self.name: None}


def _holds_linear(module: Any) -> bool:
    """An adapter wraps its Linear."""
    return module is not None and any(
        isinstance(each, nn.Linear) or form_of(each) in FROZEN_LINEARS for each in module.modules()
    )


class Site(NamedTuple):
    layers: tuple[Layer, ...]  # in running order
    activation: str | None  # if it is an attribute of the module

    def obstacles(self, modules: dict[str, Any]) -> Iterator[str | None]:
        """Yields one answer for each Linear that the expression may call last."""
        *earlier, last = (layer.candidates(modules) for layer in self.layers)
        blocked = [
            next(iter(each))
            for each in earlier
            if not any(map(children.is_frozen_linear, each.values()))
        ]
        if self.activation in modules and not children.fusable_activation(modules[self.activation]):
            blocked.append(self.activation)
        for path, layer in last.items():
            if blocked or not children.is_frozen_linear(layer):
                yield f"its {[*blocked, path][0]} {children.IN_THE_WAY}"
            else:
                width = layer.weight_int8.shape[1] if earlier else None
                yield children.obstacle_in_rows(layer.float_dtype, width)
