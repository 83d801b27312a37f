"""Reads the float tensors that a calibration's scales depend on.

The kernels would follow a changed BatchNorm, but its results could then saturate.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from archfit_ops._torch import real_tensors
from archfit_ops.models.selection import heads_in

MARKER = "static_graph"  # the buffer of a module that was calibrated as a whole
WEIGHTS = "static_weights"  # of those and of the calibrated model: their `Weights.values` then
_MOST_VALUES = 65536
_OURS = ("static_", "weight_int8", "weight_scale", "weight_rotation")
Place = tuple[Mapping[str, Any], str]  # a module's parameters or buffers, and a name among them


class Weights:
    """Knows where a module's tensors are, for as long as it keeps the same modules inside it."""

    def __init__(self, root: nn.Module) -> None:
        modules = [m for m in root.modules() if not isinstance(m, torch.jit.ScriptModule)]
        self._children = [module._modules for module in modules]
        self._children_then = list(map(dict, self._children))
        self._vectors: list[Place] = []
        self._others: list[Place] = []  # with those that hold None
        heads = set(heads_in(root))  # no scale depends on these
        captured = {m for each in modules if MARKER in each._buffers for m in each.modules()}
        for module in modules:
            if module not in heads:
                self._add(module, module in captured or isinstance(module, nn.Conv2d))

    def _add(self, module: nn.Module, with_matrices: bool) -> None:
        """Other matrices, such as a language model's beside the network, are left out."""
        for table in (module._parameters, module._buffers):
            for name, tensor in sorted(table.items()):
                if name.startswith(_OURS):
                    continue
                if tensor is None:
                    self._others.append((table, name))
                elif tensor.is_floating_point() and tensor.layout == torch.strided:
                    if tensor.dim() == 1:
                        self._vectors.append((table, name))
                    elif with_matrices:
                        self._others.append((table, name))

    def is_current(self) -> bool:
        return self._children == self._children_then

    @torch.no_grad()
    def values(self, device: torch.device | str) -> Tensor:
        """Returns one vector, which is a meta tensor if one of the tensors is."""
        vectors = _joined(_tensors_at(self._vectors), device)
        others = _tensors_at(self._others)
        return _joined([vectors, *map(_sample, others)], device) if others else vectors


def _tensors_at(places: Sequence[Place]) -> list[Tensor]:
    return real_tensors([found for table, name in places if (found := table.get(name)) is not None])


def _sample(tensor: Tensor) -> Tensor:
    step = tensor.numel() // _MOST_VALUES | 1  # odd, so that it does not keep to a few channels
    return tensor.flatten() if step == 1 else tensor.flatten()[::step]


def _joined(vectors: list[Tensor], device: torch.device | str) -> Tensor:
    if not vectors:
        return torch.zeros(0, device=device)
    try:
        joined = torch.cat(vectors)
    except RuntimeError:  # they are on several devices, which takes too long to ask on every call
        common = "meta" if any(vector.is_meta for vector in vectors) else device
        joined = torch.cat([vector.flatten().to(common) for vector in vectors])
    return joined if joined.is_meta else joined.to(device)
