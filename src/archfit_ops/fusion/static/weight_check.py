"""Compares a captured module's float tensors with those that it was calibrated with.

torch does not count every write, such as one through `.data`, so each call compares the values.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from archfit_ops._torch import on_real_tensors, real_tensors
from archfit_ops.fusion.static.weights import WATCHED, WEIGHTS, Watched

_RELATIVE, _ABSOLUTE = 0.02, 1e-6  # wide enough for casts to 16 bits
_CHANGED = "its weights or statistics have changed since it was calibrated; calibrate again"


def is_being_captured(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.is_cuda and torch.cuda.is_current_stream_capturing()


@dataclass
class Memory:
    passed: Tensor | None = None  # a summary that was close enough; equality is quicker to test


class WeightCheck:
    """One call's comparison. Making it queues the work, and `problem` waits for the answer."""

    def __init__(self, root: nn.Module, memory: Memory) -> None:
        self._memory, passed = memory, memory.passed
        self.arrival: torch.cuda.Event | None = None  # of the answer from the GPU
        self._is_equal: Tensor | None = None
        self._watched: Watched | None = vars(root).get(WATCHED)
        if self._watched is None or WEIGHTS not in self._watched.buffers:
            self._watched = None  # an earlier release calibrated it
            return
        with on_real_tensors():
            (self._saved,) = real_tensors([self._watched.buffers[WEIGHTS]])
            now = self._watched.summary(self._saved.device)
            self._now: Tensor = now
            self._is_decided = now.is_meta or is_being_captured(now)
            if self._is_decided or passed is None or self._watched.changed:
                return
            if passed.device == now.device and passed.shape == now.shape:
                self._is_equal = now.eq(passed).all().to("cpu", non_blocking=True)
                if now.is_cuda:
                    self.arrival = torch.cuda.current_stream(now.device).record_event()

    def problem(self) -> str | None:
        if (watched := self._watched) is None:
            return None
        if self._now.is_meta:
            return "its weights have no values to check"
        if not self._is_decided:
            if self.arrival is not None:
                self.arrival.synchronize()
            with on_real_tensors():
                if self._is_equal or self._is_close(watched):
                    watched.changed.discard(watched.start)
                    self._memory.passed = self._now
                else:
                    watched.changed.add(watched.start)
            self._is_decided = True
        return _CHANGED if watched.changed else None

    def nan_if_changed(self) -> Tensor | None:
        """Does not wait. It is for a CUDA graph, whose replays cannot take another route."""
        if self._watched is None:
            return None
        return torch.where(self._is_close(self._watched), 0.0, torch.nan).reshape(1)

    def _is_close(self, watched: Watched) -> Tensor:
        now, then = self._now, self._saved[watched.start : watched.start + len(self._now)]
        if len(then) != len(now):
            return now.new_zeros((), dtype=torch.bool)
        return now.float().isclose(then.float(), _RELATIVE, _ABSOLUTE, equal_nan=True).all()
