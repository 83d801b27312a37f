"""Notices inputs that lie far outside the calibration's, without waiting for the GPU.

The record is a buffer, which compiled code, CUDA graphs and exported programs keep up as well.
"""

import warnings
import weakref
from typing import Any

import torch
from torch import Tensor, nn

from archfit_ops._compat.torch import buffer_dict, is_exporting, real_tensors, unsaved_buffer_names
from archfit_ops.fusion.static.streams import HostCopy, is_being_captured
from archfit_ops.operators.exported import keep_largest

INPUT_RANGE = "static_range"  # a captured module's buffer: the largest magnitude in its inputs
SEEN = "static_seen"  # another, not saved: the most that a peak has been over that, and under it
_MAX_OVER, _MAX_UNDER = 2.0, 16.0  # beyond them, values saturate or round to a few integers
_OWNER = "_archfit_record_owner"  # the id of the table of buffers that the record was started in
_before_export: weakref.WeakKeyDictionary[nn.Module, list[float]] = weakref.WeakKeyDictionary()


def has_measured_range(module: nn.Module) -> bool:
    return INPUT_RANGE in buffer_dict(module) and INPUT_RANGE not in unsaved_buffer_names(module)


@torch.inference_mode(False)
def start_record(module: nn.Module, first_scale: Tensor | None) -> None:
    """A module goes on with its record, as does a shallow copy, which shares it."""
    if INPUT_RANGE not in buffer_dict(module) and first_scale is not None:
        module.register_buffer(INPUT_RANGE, first_scale * 127, persistent=False)
    has_record = SEEN in buffer_dict(module) and vars(module).get(_OWNER) == id(buffer_dict(module))
    if INPUT_RANGE in buffer_dict(module) and not has_record:
        module.register_buffer(SEEN, module.get_buffer(INPUT_RANGE).new_zeros(2), persistent=False)
        vars(module)[_OWNER] = id(buffer_dict(module))
        _before_export.pop(module, None)


@torch.inference_mode(False)
def keep_record_writable(module: nn.Module) -> None:
    """A cast in inference mode gives a tensor that nothing may write to outside it."""
    if (seen := buffer_dict(module).get(SEEN)) is not None and seen.is_inference():
        buffer_dict(module)[SEEN] = seen.clone()


def move_record_to_host(module: nn.Module) -> None:
    """An exported program takes the buffer as it is, so the peaks so far move to the host."""
    if SEEN in buffer_dict(module):
        (seen,) = real_tensors([module.get_buffer(SEEN)])
        if not seen.is_meta:
            _before_export[module] = _peaks(module, seen)
            seen.data.zero_()


def record(module: Any, peaks: Tensor | None) -> None:
    """`peaks` has each sample's largest magnitude. One that is zero or not finite is ignored."""
    if peaks is not None and peaks.numel() and SEEN in buffer_dict(module):
        ratio = peaks.detach().nan_to_num(0, 0).amax() / buffer_dict(module)[INPUT_RANGE]
        both = torch.stack([ratio, ratio.reciprocal()]).nan_to_num(0, 0)
        if is_exporting():
            keep_largest(buffer_dict(module)[SEEN], both)
        else:
            buffer_dict(module)[SEEN].clamp_min_(both)


def _peaks(module: nn.Module, seen: Tensor) -> list[float]:
    now = [0.0, 0.0] if seen.is_meta else seen.tolist()
    return list(map(max, now, _before_export.get(module, now)))


def worst_ratio(module: nn.Module, seen: Tensor) -> float | None:
    """Returns the most distant peak so far over the calibration's, if it was too distant."""
    over, under = _peaks(module, seen)
    if under > _MAX_UNDER and under > over:
        return 1 / under
    return over if over > _MAX_OVER else None


class RangeMonitor:
    """Gives one warning for a module's record."""

    def __init__(self) -> None:
        self._has_warned = False
        self._pending: HostCopy | None = None

    def poll(self, module: nn.Module) -> None:
        """On a GPU, a later call does the warning."""
        seen = buffer_dict(module).get(SEEN)
        if self._has_warned or type(seen) is not Tensor or seen.is_meta or is_being_captured(seen):
            return
        if not seen.is_cuda:
            self.warn_if_out_of_range(module, seen)
        elif (earlier := self._pending) is None or earlier.has_arrived():
            self._pending = HostCopy(seen)
            if earlier is not None:
                self.warn_if_out_of_range(module, earlier.wait())

    def warn_if_out_of_range(self, module: nn.Module, seen: Tensor) -> None:
        if not self._has_warned and (ratio := worst_ratio(module, seen)):
            self._has_warned = True
            warnings.warn(
                f"an input of a calibrated model has {ratio:.3g} times the range of the "
                "calibration's, so its values saturate or round to nothing. Check the "
                "preprocessing, or calibrate again on such inputs",
                stacklevel=1,
            )
