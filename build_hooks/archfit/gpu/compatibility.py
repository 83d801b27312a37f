"""Decides which GPUs can run the code compiled for a target.

This is the only copy of the rule. `archfit/dispatch.h` and `_archfit.py` are given its results.
"""

import functools
from collections.abc import Iterable
from dataclasses import dataclass

from archfit.gpu.targets import Target
from archfit.support.versions import major_minor

_ANY_LATER_GPU = 999
# Tegra GPUs share no machine code with other GPUs, even within one major version.
TEGRA = frozenset({32, 53, 62, 72, 87, 101, 110})
_THOR = frozenset({101, 110})  # one chip, which CUDA 13 renamed
_ORIN, _FIRST_CUDA_THAT_UNIFIES_ORIN = 87, (13, 2)


@dataclass(frozen=True)
class Reach:
    """The compute capabilities that some code runs on, written as 90 for 9.0."""

    gpus: frozenset[int]

    def __contains__(self, capability: int) -> bool:
        return capability in self.gpus

    @property
    def first(self) -> int:
        return min(self.gpus)

    @property
    def last(self) -> int:
        return max(self.gpus)

    @property
    def skipped(self) -> list[int]:
        """The capabilities between the first and the last that are not in the set."""
        return sorted(set(range(self.first, self.last)) - self.gpus)

    @property
    def is_open_ended(self) -> bool:
        return _ANY_LATER_GPU in self.gpus


def _from(first: int, last: int = _ANY_LATER_GPU) -> frozenset[int]:
    return frozenset(range(first, last + 1))


@functools.cache
def reach_of(target: Target, cuda: str | None = None) -> Reach:
    """Returns the GPUs that can run a target's code, as CUDA release `cuda` compiles it.

    Without `cuda`, it returns only the GPUs that can run it whichever release compiled it.
    """
    number = target.number
    same_chip = _THOR if number in _THOR else frozenset({number})
    if target.ptx and not target.suffix:  # the driver compiles plain PTX for any later GPU
        return Reach(same_chip | _from(number))
    if target.suffix == "a" or number in TEGRA:
        return Reach(same_chip)
    is_unified = cuda is not None and major_minor(cuda) >= _FIRST_CUDA_THAT_UNIFIES_ORIN
    apart = TEGRA - {_ORIN} if is_unified else TEGRA
    return Reach(_from(number, target.major * 10 + 9) - apart)


def reach_of_any(targets: Iterable[Target], cuda: str | None = None) -> Reach:
    """Returns the GPUs that can run a binary with these targets: all GPUs, if it has none."""
    reaches = [reach_of(target, cuda).gpus for target in targets]
    return Reach(frozenset().union(*reaches) if reaches else _from(0))
