"""Reads the float tensors that a calibration's scales depend on.

The kernels would use a BatchNorm's changed values, but its results could then saturate.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.jit import ScriptModule

from archfit_ops._compat.torch import buffer_dict, child_dict, parameter_dict, real_tensors
from archfit_ops.models.selection import heads_in
from archfit_ops.operators.watched_weights import watched_values

MARKER = "static_graph"  # this buffer marks a module that was captured as one graph
# This buffer holds `WatchedWeights.values` as they were at calibration. Each captured module has
# one, and so does the whole model.
WEIGHTS = "static_weights"
_INT8_BUFFER_PREFIXES = ("static_", "weight_int8", "weight_scale", "weight_rotation")
TensorSlot = tuple[Mapping[str, Any], str]  # a module's parameter or buffer dict, and a key in it
Route = tuple[str, ...]  # the names that lead from a module to one inside it, or to a tensor


class WatchedWeights:
    """Locates the tensors to watch in a module. It is valid until a submodule is replaced."""

    def __init__(self, root: nn.Module) -> None:
        modules = {m: p for p, m in root.named_modules() if not isinstance(m, ScriptModule)}
        self._children = [child_dict(module) for module in modules]
        self._original_children = list(map(dict, self._children))
        self._vectors: list[TensorSlot] = []
        self._others: list[TensorSlot] = []  # other shapes, and slots that hold None
        self._routes: dict[int, Route] = {}  # by a tensor dict's id, the route to its module
        heads = set(heads_in(root))  # no scale depends on an output head
        # The scales depend on these modules' hooks too. The root's own hooks run outside its
        # `forward`, so they only change its input or its result.
        self.inner_modules = {m: p for p, m in root.named_modules() if p and m not in heads}
        captured = {m for each in modules if MARKER in buffer_dict(each) for m in each.modules()}
        for module, path in modules.items():
            if module not in heads:
                self._add(module, path, module in captured or isinstance(module, nn.Conv2d))
        # A tracer puts its own tensors into the module, so traced code must look them up by route.
        self.routes = tuple(
            tuple((*self._routes[id(table)], name) for table, name in places)
            for places in (self._vectors, self._others)
        )

    def _add(self, module: nn.Module, path: str, with_matrices: bool) -> None:
        """Watches a module's float vectors, and its other float tensors if `with_matrices`.

        That leaves out large weights that are outside the network, such as a language model's.
        """
        for table in (parameter_dict(module), buffer_dict(module)):
            self._routes[id(table)] = route_of(path)
            for name, tensor in sorted(table.items()):
                if name.startswith(_INT8_BUFFER_PREFIXES):
                    continue
                if tensor is None:
                    self._others.append((table, name))
                elif tensor.is_floating_point() and tensor.layout == torch.strided:
                    if tensor.dim() == 1:
                        self._vectors.append((table, name))
                    elif with_matrices:
                        self._others.append((table, name))

    def is_current(self) -> bool:
        return self._children == self._original_children

    def values(self, device: torch.device | str) -> Tensor:
        return watched_values(_tensors_at(self._vectors), _tensors_at(self._others), device)


@torch.inference_mode(False)
def store_weights(module: nn.Module) -> None:
    """Stores the module's current float values as the calibrated ones, unless it has those."""
    if WEIGHTS not in buffer_dict(module):
        values = WatchedWeights(module).values(next(module.buffers()).device).to(torch.bfloat16)
        module.register_buffer(WEIGHTS, values, persistent=len(values) > 0)


def _tensors_at(places: Sequence[TensorSlot]) -> list[Tensor]:
    return real_tensors([found for table, name in places if (found := table.get(name)) is not None])


def route_of(path: str) -> Route:
    return tuple(filter(None, path.split(".")))


def module_at(module: Any, route: Route) -> Any:
    for name in route:
        module = child_dict(module)[name]
    return module


def tensors_along(module: nn.Module, routes: Sequence[Route]) -> list[Tensor]:
    tensors = []
    for route in routes:
        owner, name = module_at(module, route[:-1]), route[-1]
        parameters = parameter_dict(owner)
        found = parameters[name] if name in parameters else buffer_dict(owner).get(name)
        if found is not None:
            tensors.append(found)
    return tensors
