"""Notices inputs that lie far outside the calibration's, without waiting for the GPU.

The record is a buffer, which compiled code, CUDA graphs and exported programs keep up as well.
"""

import warnings
from typing import Any

import torch
from torch import Tensor, nn

from archfit_ops.fusion.static.streams import HostCopy, is_being_captured

INPUT_RANGE = "static_range"  # a captured module's buffer: the largest magnitude in its inputs
SEEN = "static_seen"  # another, not saved: the most that a peak has been over that, and under it
_MOST_OVER, _MOST_UNDER = 2.0, 16.0  # beyond them, values saturate or round to a few integers


@torch.inference_mode(False)
def start_record(module: nn.Module) -> None:
    if (calibrated := module._buffers.get(INPUT_RANGE)) is not None:
        module.register_buffer(SEEN, calibrated.new_zeros(2), persistent=False)


def record(module: Any, peaks: Tensor | None) -> None:
    """`peaks` has each sample's largest magnitude. One that is zero or not finite is ignored."""
    if peaks is not None and peaks.numel() and SEEN in module._buffers:
        ratio = peaks.detach().nan_to_num(0, 0).amax() / module._buffers[INPUT_RANGE]
        both = torch.stack([ratio, ratio.reciprocal()]).nan_to_num(0, 0)
        module._buffers[SEEN].clamp_min_(both)


def worst_ratio(seen: Tensor) -> float | None:
    """Returns the most distant peak so far over the calibration's, if it was too distant."""
    over, under = (0.0, 0.0) if seen.is_meta else seen.tolist()
    if under > _MOST_UNDER and under > over:
        return 1 / under
    return over if over > _MOST_OVER else None


class RangeMonitor:
    """Gives one warning for a module's record."""

    def __init__(self) -> None:
        self._has_warned = False
        self._pending: HostCopy | None = None

    def poll(self, module: nn.Module) -> None:
        """On a GPU, a later call does the warning."""
        seen = module._buffers.get(SEEN)
        if self._has_warned or type(seen) is not Tensor or seen.is_meta or is_being_captured(seen):
            return
        if not seen.is_cuda:
            self.judge(seen)
        elif (earlier := self._pending) is None or earlier.has_arrived():
            self._pending = HostCopy(seen)
            if earlier is not None:
                self.judge(earlier.wait())

    def judge(self, seen: Tensor) -> None:
        if not self._has_warned and (ratio := worst_ratio(seen)):
            self._has_warned = True
            warnings.warn(
                f"an input of a calibrated model has {ratio:.3g} times the range of the "
                "calibration's, so its values saturate or round to nothing. Check the "
                "preprocessing, or calibrate again on such inputs",
                stacklevel=1,
            )
