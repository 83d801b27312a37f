"""Warns of inputs that lie far outside the calibration's, without waiting for the GPU."""

import math
import warnings
from typing import Any

import torch
from torch import Tensor

INPUT_RANGE = "static_range"  # a captured module's buffer: the largest magnitude in its inputs
_MOST, _LEAST = 2.0, 1 / 16  # of that; beyond them, values saturate or round to a few integers


class RangeMonitor:
    def __init__(self) -> None:
        self.worst: float | None = None  # the most distant peak so far, over the calibration's
        self._pending: tuple[Tensor, Any] | None = None

    def see(self, peaks: Tensor, calibrated: Tensor) -> None:
        """`peaks` has each sample's largest magnitude. On a GPU, a later call does the warning."""
        if peaks.numel() == 0 or not self.settle(wait=False):
            return
        ratios = (peaks / calibrated).to("cpu", non_blocking=True)
        arrived = torch.cuda.current_stream(peaks.device).record_event() if peaks.is_cuda else None
        self._pending = ratios, arrived
        if arrived is None:
            self.settle(wait=True)

    def settle(self, wait: bool) -> bool:
        """Judges the last input that was seen. Returns False if its peaks have not arrived yet."""
        if (pending := self._pending) is None:
            return True
        ratios, arrived = pending
        if arrived is not None and not arrived.query():
            if not wait:
                return False
            arrived.synchronize()
        self._pending = None
        ratio = max((r for r in ratios.tolist() if math.isfinite(r)), default=0.0)
        if ratio > _MOST or 0 < ratio < _LEAST:
            is_first = self.worst is None
            self.worst = max(ratio, self.worst or ratio, key=lambda r: abs(math.log(r)))
            if is_first:
                warnings.warn(
                    f"an input of a calibrated model has {ratio:.3g} times the range of the "
                    "calibration's, so its values saturate or round to nothing. Check the "
                    "preprocessing, or calibrate again on such inputs",
                    stacklevel=1,
                )
        return True
