"""Which code runs on which GPU.

This is the only copy of the rule. `archfit/dispatch.h` and `_archfit.py` are given its results.
"""

from dataclasses import dataclass

from archfit.gpu.targets import Target

_ANY_LATER_GPU = 999


@dataclass(frozen=True)
class Reach:
    """A range of compute capabilities, written as 90 for 9.0. It includes both ends."""

    first: int = 0
    last: int = _ANY_LATER_GPU

    def __contains__(self, capability: int) -> bool:
        return self.first <= capability <= self.last

    @property
    def is_open_ended(self) -> bool:
        return self.last == _ANY_LATER_GPU


def reach_of(target: Target) -> Reach:
    """The GPUs that can run what was compiled for this target."""
    if target.suffix == "a":
        return Reach(target.number, target.number)
    if target.ptx and not target.suffix:  # the driver compiles plain PTX for any later GPU
        return Reach(target.number)
    return Reach(target.number, target.major * 10 + 9)
