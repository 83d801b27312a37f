"""Compares a module's float tensors with those that it was calibrated with.

torch does not count every write, such as one through `.data`, so each call compares the values.
"""

import contextlib
import functools
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from archfit_ops._compat.torch import (
    assert_on_device,
    buffer_dict,
    is_in_jit_trace,
    on_real_tensors,
    real_tensors,
    tree_leaves,
    tree_map_only,
)
from archfit_ops.fusion.static.hooks import HOOKS, hook_problem
from archfit_ops.fusion.static.runtime import with_nan_restored
from archfit_ops.fusion.static.streams import HostCopy, is_being_captured
from archfit_ops.fusion.static.weights import WEIGHTS, WatchedWeights, tensors_along
from archfit_ops.operators.exported import CHANGED, checked
from archfit_ops.operators.registration import ops
from archfit_ops.operators.watched_weights import are_close

_weights_match = ops.weights_match.default


class _Call(threading.local):
    checks: dict["WeightWatch", "WeightCheck"] | None = None


_call = _Call()
# A later calibration replaces a module's buffers, but a CUDA graph goes on using their memory.
_used_by_graphs: weakref.WeakKeyDictionary[nn.Module, set[Tensor]] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def sharing_checks() -> Iterator[None]:
    """Lets all the captured submodules in one call of a model share one check of the weights."""
    outer = _call.checks
    _call.checks = {} if outer is None else outer
    try:
        yield
    finally:
        _call.checks = outer


def invalidated_unless(match: Tensor | None, result: Any) -> Any:
    """Makes the result NaN, or fails an assertion, unless `match` is true on the device.

    This is for exported programs, traces and CUDA graphs, which cannot fall back to `forward`.
    """
    if match is None:
        return result
    are_floats = [y.is_floating_point() for y in tree_leaves(result) if isinstance(y, Tensor)]
    if not (are_floats and all(are_floats)):  # a label cannot be NaN
        if is_in_jit_trace():
            return tree_map_only(Tensor, lambda y: checked(y, match), result)
        assert_on_device(match, CHANGED)
        return result
    return with_nan_restored(result, [torch.where(match, 0.0, torch.nan).reshape(1)])


class WeightWatch:
    """Checks one module's weights, and remembers the outcome between calls.

    It refers to the module weakly, because the module owns it.
    """

    def __init__(self, module: nn.Module, key: str) -> None:
        self.key = key
        self._module, self._weights = weakref.ref(module), WatchedWeights(module)
        hooks = buffer_dict(module).get(HOOKS)
        self._hooks = 0 if hooks is None or hooks.is_meta else int(hooks)
        # These are the last values that were close enough. Testing for equality with them is
        # quicker than testing for closeness again.
        self.passed: Tensor | None = None
        self.has_failed = False  # whether the last check failed

    def check(self) -> "WeightCheck":
        checks = {} if _call.checks is None else _call.checks
        if self not in checks:
            with on_real_tensors():
                checks[self] = WeightCheck(self, *self._current_and_calibrated())
        return checks[self]

    def hook_problem(self) -> str | None:
        return hook_problem(self._weights.inner_modules, self._hooks)

    def traced_match(self, module: nn.Module) -> Tensor:
        """Adds the comparison to the graph that is being traced. Call `check` first."""
        vectors, others = self._weights.routes
        calibrated = buffer_dict(module)[WEIGHTS]
        match: Tensor = _weights_match(
            tensors_along(module, vectors), tensors_along(module, others), calibrated
        )
        return match

    def _current_and_calibrated(self) -> tuple[Tensor, Tensor]:
        module = self._module()
        assert module is not None
        if not self._weights.is_current():
            self._weights = WatchedWeights(module)
        (saved,) = real_tensors([module.get_buffer(WEIGHTS)])
        current = self._weights.values(saved.device)
        if is_being_captured(current):
            own = (tensor for key, tensor in module.named_buffers() if "static_" in key)
            _used_by_graphs.setdefault(module, set()).update(own)
        return current, saved


class WeightCheck:
    """One call's comparison. Creating it queues the work, and `problem` waits for the answer."""

    def __init__(self, watch: WeightWatch, current: Tensor, calibrated: Tensor) -> None:
        self._watch, self._current, self._calibrated = watch, current, calibrated
        self._passed = passed = watch.passed  # keeps the tensor alive while the GPU reads it
        self._is_equal: HostCopy | None = None
        self._is_decided, self._problem = True, CHANGED if watch.has_failed else None
        if current.is_meta:
            self._problem = "its weights are on the meta device, so they cannot be checked"
        elif current.shape != calibrated.shape:
            self._problem = CHANGED
        elif problem := watch.hook_problem():
            self._problem = problem
        elif not is_being_captured(current):
            self._is_decided = False
            if passed is not None and passed.device == current.device and not watch.has_failed:
                self._is_equal = HostCopy(current.eq(passed).all())

    def is_pending(self) -> bool:
        """Returns whether the check is queued on the GPU and likely to pass, as the last did."""
        return not self._is_decided and self._is_equal is not None and self._current.is_cuda

    def problem(self) -> str | None:
        if not self._is_decided:
            with on_real_tensors():
                is_equal = self._is_equal is not None and bool(self._is_equal.wait())
                is_close = is_equal or bool(self.match)
            if is_close and not is_equal:
                self._watch.passed = self._current
            self._watch.has_failed = not is_close
            self._is_decided, self._problem = True, None if is_close else CHANGED
        return self._problem

    @functools.cached_property
    def match(self) -> Tensor:
        return are_close(self._current, self._calibrated)
