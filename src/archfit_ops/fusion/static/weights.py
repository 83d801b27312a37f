"""Sums up the float tensors that a calibration's scales depend on.

The kernels would follow a changed BatchNorm, but its results could then saturate.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from archfit_ops._torch import real_tensors

WEIGHTS = "static_weights"  # a calibrated model's buffer: each captured module's summary, in turn
WATCHED = "_archfit_watched"  # each captured module's `Watched`
_SMALL = 1024
_OURS = ("static_", "weight_int8", "weight_scale", "weight_rotation")
Place = tuple[Mapping[str, Any], str]  # a module's parameters or buffers, and a name among them


@dataclass(eq=False)
class Watched:
    """Pickled models name this class. It holds no module, so that it makes no cycle."""

    buffers: Mapping[str, Any]  # of the model that was calibrated, with `WEIGHTS` among them
    vectors: list[Place]
    others: list[Place]  # with those that hold None
    start: int  # of its summary in `WEIGHTS`
    changed: set[int]  # the starts that last differed; the parts share it, as one feeds the next

    @torch.no_grad()
    def summary(self, device: torch.device | str) -> Tensor:
        """Returns the values of vectors and small tensors, and the lengths of the others' rows."""
        vectors = _joined(_tensors_at(self.vectors), device)
        others = _joined(list(map(_shortened, _tensors_at(self.others))), device)
        return _joined([vectors, others], device)


def _tensors_at(places: Sequence[Place]) -> list[Tensor]:
    return real_tensors([found for table, name in places if (found := table.get(name)) is not None])


def _shortened(tensor: Tensor) -> Tensor:
    if tensor.dim() < 2 or tensor.numel() <= _SMALL:
        return tensor.flatten()
    lengths: Tensor = torch.linalg.vector_norm(tensor, dim=tuple(range(1, tensor.dim())))
    return lengths


def _joined(vectors: list[Tensor], device: torch.device | str) -> Tensor:
    """The result is a meta tensor if one of them is."""
    if not vectors:
        return torch.zeros(0, device=device)
    try:
        joined = torch.cat(vectors)
    except RuntimeError:  # they are on several devices, which takes too long to ask on every call
        common = "meta" if any(vector.is_meta for vector in vectors) else device
        joined = torch.cat([vector.flatten().to(common) for vector in vectors])
    return joined if joined.is_meta else joined.to(device)


def watched_of(model: nn.Module, captured: Sequence[nn.Module]) -> list[Watched]:
    """Gives each captured module its own tensors, and those of the layers between the modules.

    Linears after the last convolution are a head, which no scale depends on.
    """
    modules, insides = list(model.modules()), [set(root.modules()) for root in captured]
    last = max((i for i, m in enumerate(modules) if isinstance(m, nn.Conv2d)), default=0)
    modules[last:] = (m for m in modules[last:] if not isinstance(m, nn.Linear))
    between = {m for m in modules if isinstance(m, nn.Conv2d) or hasattr(m, "running_mean")}
    between = between.difference(*insides)
    found, start, changed = [], 0, set[int]()
    for inside in insides:
        watched = Watched(model._buffers, [], [], start, changed)
        for module in modules:
            if module in inside or module in between:
                _add_places(module, watched)
        found.append(watched)
        start += len(watched.summary("meta"))
    return found


def _add_places(module: nn.Module, watched: Watched) -> None:
    for table in (module._parameters, module._buffers):
        if not isinstance(table, dict):  # TorchScript's cannot be copied
            continue
        for name, tensor in sorted(table.items()):
            if name.startswith(_OURS):
                continue
            if tensor is None:
                watched.others.append((table, name))
            elif tensor.is_floating_point() and tensor.layout == torch.strided:
                (watched.vectors if tensor.dim() == 1 else watched.others).append((table, name))
