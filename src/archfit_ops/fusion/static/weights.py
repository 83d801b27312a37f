"""Notices when the float tensors that a calibration's scales depend on get other values.

The kernels would follow a changed BatchNorm, but its results could then saturate. One captured
part feeds the next, so they all watch the same tensors.
"""

import functools
import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from archfit_ops._torch import on_real_tensors, real_tensor, version_of

WEIGHTS = "static_weights"  # a calibrated model's buffer: `summary` as it was when calibrating
WATCHED = "_archfit_watched"  # each captured module's `Watched`
_RELATIVE, _ABSOLUTE = 0.02, 1e-6  # wide enough for casts to 16 bits
_SMALL = 1024
_stamps: weakref.WeakSet["_Stamp"] = weakref.WeakSet()
Table = Mapping[str, Any]  # a module's parameters or its buffers


@dataclass(eq=False)
class Watched:
    """Pickled models name this class. It holds no module, so that it makes no cycle."""

    buffers: Table  # of the model that was calibrated, with `WEIGHTS` among them
    tables: list[Table]


def tables(model: nn.Module, captured: Sequence[nn.Module]) -> list[Table]:
    """Linears after the last convolution are a head, which no scale depends on."""
    modules, inside = list(model.modules()), {m for root in captured for m in root.modules()}
    last = max((i for i, m in enumerate(modules) if isinstance(m, nn.Conv2d)), default=0)
    return [
        table
        for index, module in enumerate(modules)
        if module in inside or isinstance(module, nn.Conv2d) or hasattr(module, "running_mean")
        if index <= last or not isinstance(module, nn.Linear)
        for table in (module._parameters, module._buffers)
        if isinstance(table, dict)  # TorchScript's cannot be copied
    ]


def _tensors_in(watched: Sequence[Table]) -> Iterator[Tensor]:
    for table in watched:
        for name, tensor in sorted(table.items()):
            is_ours = name.startswith(("static_", "weight_int8", "weight_scale", "weight_rotation"))
            if tensor is not None and tensor.layout == torch.strided and not is_ours:
                yield tensor


def summary(watched: Sequence[Table]) -> Tensor:
    """Returns the values of vectors and small tensors, and the length of each row of the others."""
    found = [real_tensor(t).detach() for t in _tensors_in(watched) if t.is_floating_point()]
    parts = [
        t.flatten().float()
        if t.dim() < 2 or t.numel() <= _SMALL
        else t.flatten(1).float().norm(2, 1)
        for t in found
    ]
    return torch.cat([torch.zeros(0, device="cpu"), *(part.cpu() for part in parts)])


class _Stamp:
    """Notes which tensors there are, where they are, and how often each was written."""

    def __init__(self, watched: Sequence[Table]) -> None:
        self._tables = [table for table in watched if table]
        self.identities = self._identities_now()
        plain = (t for t in _tensors_in(watched) if type(t) in (Tensor, nn.Parameter))
        self._tensors = [tensor for tensor in plain if not tensor.is_inference()]
        self._marks = self._marks_now()
        _watch_optimizers()
        _stamps.add(self)

    def _identities_now(self) -> list[int]:
        return [id(tensor) for table in self._tables for tensor in table.values()]

    def _marks_now(self) -> list[int]:
        return [*map(Tensor.data_ptr, self._tensors), *map(version_of, self._tensors)]

    def is_current(self) -> bool:
        return self._identities_now() == self.identities and self._marks_now() == self._marks


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_post_hook(_note_step)


def _note_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """A fused optimizer's writes are not counted, nor are those of one that uses `.data`."""
    if not torch.compiler.is_compiling() and _stamps:
        trained = {id(p) for group in optimizer.param_groups for p in group["params"]}
        for stamp in list(_stamps):
            if not trained.isdisjoint(stamp.identities):
                stamp.identities = []


class WeightWatch:
    """Comparing values waits for the GPU, so it does that only when there is a sign of a change."""

    def __init__(self) -> None:
        self._stamp: _Stamp | None = None
        self._problem: str | None = None

    def look_again(self) -> None:
        self._stamp = None

    def problem_of(self, root: nn.Module) -> str | None:
        if (stamp := self._stamp) is not None and stamp.is_current():
            return self._problem
        found: Watched | None = vars(root).get(WATCHED)
        if found is None or WEIGHTS not in found.buffers:  # an earlier release calibrated it
            return None
        with on_real_tensors():
            saved, watched = real_tensor(found.buffers[WEIGHTS]), found.tables
            if any(real_tensor(tensor).is_meta for tensor in (saved, *_tensors_in(watched))):
                return "its weights have no values to check"
            if saved.is_cuda and torch.cuda.is_current_stream_capturing():
                return "its weights cannot be checked while a CUDA graph is captured"
            stamp, now, then = _Stamp(watched), summary(watched), saved.float().cpu()
            are_same = len(now) == len(then) and now.allclose(then, _RELATIVE, _ABSOLUTE, True)
        changed = "its weights or statistics have changed since it was calibrated; calibrate again"
        self._problem, self._stamp = None if are_same else changed, stamp
        return self._problem
