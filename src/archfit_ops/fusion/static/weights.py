"""Notices when the float tensors that a calibration's scales depend on get other values.

The kernels would follow a changed BatchNorm, but its results could then saturate. torch does not
count every write, such as one through `.data`, so each call compares the values themselves.
"""

import itertools
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from archfit_ops._torch import on_real_tensors, real_tensors

WEIGHTS = "static_weights"  # a calibrated model's buffer: each captured module's summary, in turn
WATCHED = "_archfit_watched"  # each captured module's `Watched`
_RELATIVE, _ABSOLUTE = 0.02, 1e-6  # wide enough for casts to 16 bits
_SMALL = 1024
_OURS = ("static_", "weight_int8", "weight_scale", "weight_rotation")
_CHANGED = "its weights or statistics have changed since it was calibrated; calibrate again"
Place = tuple[Mapping[str, Any], str]  # a module's parameters or buffers, and a name among them


@dataclass(eq=False)
class Watched:
    """Pickled models name this class. It holds no module, so that it makes no cycle."""

    buffers: Mapping[str, Any]  # of the model that was calibrated, with `WEIGHTS` among them
    places: list[Place]
    start: int  # of its summary in `WEIGHTS`
    changed: set[int]  # the starts that last differed; the parts share it, as one feeds the next


def _places(model: nn.Module, captured: Sequence[nn.Module]) -> list[list[Place]]:
    """Gives each captured module its own tensors, and those of the layers between the modules.

    Linears after the last convolution are a head, which no scale depends on.
    """
    modules, insides = list(model.modules()), [set(root.modules()) for root in captured]
    last = max((i for i, m in enumerate(modules) if isinstance(m, nn.Conv2d)), default=0)
    modules[last:] = (m for m in modules[last:] if not isinstance(m, nn.Linear))
    between = {m for m in modules if isinstance(m, nn.Conv2d) or hasattr(m, "running_mean")}
    between = between.difference(*insides)
    return [
        [
            (table, name)
            for module in modules
            if module in inside or module in between
            for table in (module._parameters, module._buffers)
            if isinstance(table, dict)  # TorchScript's cannot be copied
            for name, tensor in sorted(table.items())
            if not name.startswith(_OURS)
            if tensor is None or (tensor.is_floating_point() and tensor.layout == torch.strided)
        ]
        for inside in insides
    ]


def _tensors_at(places: Sequence[Place]) -> list[Tensor]:
    return [tensor for table, name in places if (tensor := table.get(name)) is not None]


def _shortened(tensor: Tensor) -> Tensor:
    if tensor.numel() <= _SMALL:
        return tensor.flatten()
    lengths: Tensor = torch.linalg.vector_norm(tensor, dim=tuple(range(1, tensor.dim())))
    return lengths


@torch.no_grad()
def _summary(tensors: Sequence[Tensor], device: torch.device | str) -> Tensor:
    """Returns the values of vectors and small tensors, and the length of each row of the others."""
    vectors = [tensor if tensor.dim() == 1 else _shortened(tensor) for tensor in tensors]
    # Tensors of one kind are joined by one kernel, and mixed ones by a kernel each.
    runs = itertools.groupby(vectors, operator.attrgetter("dtype", "device"))
    joined = [torch.cat(list(run)).to(device, torch.float32) for _, run in runs]
    return torch.cat(joined) if joined else torch.zeros(0, device=device)


def summaries(model: nn.Module, captured: Sequence[nn.Module]) -> Tensor:
    return torch.cat([_summary(_tensors_at(own), "cpu") for own in _places(model, captured)])


def watch(model: nn.Module, captured: Sequence[nn.Module]) -> None:
    start, changed = 0, set[int]()
    for root, places in zip(captured, _places(model, captured), strict=True):
        vars(root).setdefault(WATCHED, Watched(model._buffers, places, start, changed))
        start += len(_summary(_tensors_at(places), "meta"))


def is_being_captured(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def _watched_of(root: nn.Module) -> Watched | None:
    """An earlier release's calibration has no summary."""
    found: Watched | None = vars(root).get(WATCHED)
    return found if found is not None and WEIGHTS in found.buffers else None


def _are_close(now: Tensor, saved: Tensor, start: int) -> Tensor:
    then = saved[start : start + len(now)].float()
    if len(then) != len(now):
        return now.new_zeros((), dtype=torch.bool)
    return now.isclose(then, _RELATIVE, _ABSOLUTE, equal_nan=True).all()


def nan_if_changed(root: nn.Module) -> Tensor | None:
    """Compares without waiting, for a CUDA graph, whose replays cannot take another route."""
    if (watched := _watched_of(root)) is None:
        return None
    saved = watched.buffers[WEIGHTS]
    now = _summary(_tensors_at(watched.places), saved.device)
    return torch.where(_are_close(now, saved, watched.start), 0.0, torch.nan).reshape(1)


class WeightWatch:
    def __init__(self) -> None:
        self._passed: Tensor | None = None  # the last summary that was close enough

    def problem_of(self, root: nn.Module) -> str | None:
        """Waits for the work that is queued on the GPU, since that may write to the tensors."""
        if (watched := _watched_of(root)) is None:
            return None
        with on_real_tensors():
            saved, *tensors = real_tensors([watched.buffers[WEIGHTS], *_tensors_at(watched.places)])
            if any(tensor.is_meta for tensor in (saved, *tensors)):
                return "its weights have no values to check"
            if not is_being_captured(saved):
                self._compare(_summary(tensors, saved.device), saved, watched)
        return _CHANGED if watched.changed else None

    def _compare(self, now: Tensor, saved: Tensor, watched: Watched) -> None:
        passed = self._passed
        is_known = passed is not None and passed.device == now.device and passed.equal(now)
        if is_known or _are_close(now, saved, watched.start):
            watched.changed.discard(watched.start)
            self._passed = now
        else:
            watched.changed.add(watched.start)
