"""Compares a module's float tensors with those that it was calibrated with.

torch does not count every write, such as one through `.data`, so each call compares the values.
"""

import contextlib
import functools
import threading
import weakref
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from archfit_ops._torch import on_real_tensors, real_tensors
from archfit_ops.fusion.static.weights import MARKER, WEIGHTS, Weights

_RELATIVE, _ABSOLUTE = 0.02, 1e-6  # wide enough for casts to 16 bits
_CHANGED = "its weights or statistics have changed since it was calibrated; calibrate again"


class _Call(threading.local):
    checks: dict["WeightWatch", "WeightCheck"] | None = None


_call = _Call()


@contextlib.contextmanager
def sharing_checks() -> Iterator[None]:
    """Lets all the captured parts of a model use the check that the first of them makes."""
    outer = _call.checks
    _call.checks = {} if outer is None else outer
    try:
        yield
    finally:
        _call.checks = outer


def is_being_captured(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.is_cuda and torch.cuda.is_current_stream_capturing()


class WeightWatch:
    """It does not keep its module alive, since that holds it."""

    def __init__(self, module: nn.Module) -> None:
        self._module, self._weights = weakref.ref(module), Weights(module)
        self.passed: Tensor | None = None  # values that were close enough; equality is quicker
        self.has_failed = False  # when it was last checked
        self._first: Tensor | None = None  # stands in for `WEIGHTS`, which earlier releases lack

    def check(self) -> "WeightCheck":
        checks = {} if _call.checks is None else _call.checks
        if self not in checks:
            with on_real_tensors():
                checks[self] = WeightCheck(self, *self._now_and_then())
        return checks[self]

    def _now_and_then(self) -> tuple[Tensor, Tensor]:
        module = self._module()
        assert module is not None
        if not self._weights.is_current():
            self._weights = Weights(module)
        name = WEIGHTS if WEIGHTS in module._buffers else MARKER
        (saved,) = real_tensors([module.get_buffer(name)])
        now = self._weights.values(saved.device)
        if name == WEIGHTS:
            return now, saved
        if self._first is None and (now.is_meta or is_being_captured(now)):
            return now, now
        self._first = now if self._first is None else self._first.to(now.device)
        return now, self._first


class WeightCheck:
    """One call's comparison. Making it queues the work, and `problem` waits for the answer."""

    def __init__(self, watch: WeightWatch, now: Tensor, then: Tensor) -> None:
        self._watch, self._now, self._then = watch, now, then
        self._passed = passed = watch.passed  # held here while the GPU reads it
        self._is_equal: Tensor | None = None
        self._is_decided, self._problem = True, _CHANGED if watch.has_failed else None
        self.arrival: torch.cuda.Event | None = None  # of the answer from the GPU
        if now.is_meta:
            self._problem = "its weights have no values to check"
        elif now.shape != then.shape:
            self._problem = _CHANGED
        elif not is_being_captured(now):
            self._is_decided = False
            if passed is not None and passed.device == now.device and not watch.has_failed:
                self._is_equal = now.eq(passed).all().to("cpu", non_blocking=True)
                if now.is_cuda:
                    self.arrival = torch.cuda.current_stream(now.device).record_event()

    def problem(self) -> str | None:
        if not self._is_decided:
            if self.arrival is not None:
                self.arrival.synchronize()
            with on_real_tensors():
                is_close = bool(self._is_equal or self._is_close())
                if is_close and not self._is_equal:
                    self._watch.passed = self._now
            self._watch.has_failed = not is_close
            self._is_decided, self._problem = True, None if is_close else _CHANGED
            self.arrival = None
        return self._problem

    @functools.cached_property
    def nan_if_changed(self) -> Tensor:
        """Does not wait. It is for a CUDA graph, whose replays cannot take another route."""
        return torch.where(self._is_close(), 0.0, torch.nan).reshape(1)

    def _is_close(self) -> Tensor:
        return self._now.float().isclose(self._then.float(), _RELATIVE, _ABSOLUTE, True).all()
