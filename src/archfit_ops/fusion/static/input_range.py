"""Warns about inputs that lie far outside the calibration's range, without waiting for the GPU.

The extremes seen so far, called the record, are kept in a buffer, so that compiled code, CUDA
graphs and exported programs update them too.
"""

import warnings
import weakref
from typing import Any

import torch
from torch import Tensor, nn

from archfit_ops._compat.torch import buffer_dict, is_exporting, real_tensors, unsaved_buffer_names
from archfit_ops.fusion.static.streams import HostCopy, is_being_captured
from archfit_ops.operators.exported import keep_largest

# This buffer of a captured module holds the largest magnitude in its calibration inputs.
INPUT_RANGE = "static_range"
# This buffer is the record, and is not saved. It holds the largest factors by which a batch's peak
# has been over the calibrated range, and under it.
SEEN = "static_seen"
# Beyond these factors, values saturate or round to a few integers.
_MAX_OVER, _MAX_UNDER = 2.0, 16.0
_OWNER = "_archfit_record_owner"  # the id of the buffer dict that the record was started in
_before_export: weakref.WeakKeyDictionary[nn.Module, list[float]] = weakref.WeakKeyDictionary()


def has_measured_range(module: nn.Module) -> bool:
    """Returns whether the input range comes from calibration, and was not derived from a scale."""
    return INPUT_RANGE in buffer_dict(module) and INPUT_RANGE not in unsaved_buffer_names(module)


@torch.inference_mode(False)
def start_record(module: nn.Module, first_scale: Tensor | None) -> None:
    """Gives the module an empty record, unless it has one or shares one as a shallow copy.

    If no input range was stored, it is derived from `first_scale`.
    """
    if INPUT_RANGE not in buffer_dict(module) and first_scale is not None:
        module.register_buffer(INPUT_RANGE, first_scale * 127, persistent=False)
    has_record = SEEN in buffer_dict(module) and vars(module).get(_OWNER) == id(buffer_dict(module))
    if INPUT_RANGE in buffer_dict(module) and not has_record:
        module.register_buffer(SEEN, module.get_buffer(INPUT_RANGE).new_zeros(2), persistent=False)
        vars(module)[_OWNER] = id(buffer_dict(module))
        _before_export.pop(module, None)


@torch.inference_mode(False)
def keep_record_writable(module: nn.Module) -> None:
    """Clones a record that was cast in inference mode, which is read-only outside that mode."""
    if (seen := buffer_dict(module).get(SEEN)) is not None and seen.is_inference():
        buffer_dict(module)[SEEN] = seen.clone()


def move_record_to_host(module: nn.Module) -> None:
    """Moves the record's values to the host, so that an exported program starts with none."""
    if SEEN in buffer_dict(module):
        (seen,) = real_tensors([module.get_buffer(SEEN)])
        if not seen.is_meta:
            _before_export[module] = _peaks(module, seen)
            seen.data.zero_()


def record(module: Any, peaks: Tensor | None) -> None:
    """Updates the record from each sample's largest magnitude, unless zero or not finite."""
    if peaks is not None and peaks.numel() and SEEN in buffer_dict(module):
        ratio = peaks.detach().nan_to_num(0, 0).amax() / buffer_dict(module)[INPUT_RANGE]
        both = torch.stack([ratio, ratio.reciprocal()]).nan_to_num(0, 0)
        if is_exporting():
            keep_largest(buffer_dict(module)[SEEN], both)
        else:
            buffer_dict(module)[SEEN].clamp_min_(both)


def _peaks(module: nn.Module, seen: Tensor) -> list[float]:
    """Returns the record's two factors, including those from before an export."""
    now = [0.0, 0.0] if seen.is_meta else seen.tolist()
    return list(map(max, now, _before_export.get(module, now)))


def worst_ratio(module: nn.Module, seen: Tensor) -> float | None:
    """Returns the most extreme peak so far divided by the calibrated range, or None if in range."""
    over, under = _peaks(module, seen)
    if under > _MAX_UNDER and under > over:
        return 1 / under
    return over if over > _MAX_OVER else None


class RangeMonitor:
    """Warns once when a module's record shows an input that is out of range."""

    def __init__(self) -> None:
        self._has_warned = False
        self._pending: HostCopy | None = None

    def poll(self, module: nn.Module) -> None:
        """Checks the record. On a GPU it starts a copy to the host, which a later call checks."""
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
