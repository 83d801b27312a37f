"""The shared memory and the instructions that each compute capability offers."""

from dataclasses import dataclass

from archfit.gpu.compatibility import Reach
from archfit.gpu.targets import Target

# The most shared memory that one block can opt in to, in bytes.
_SHARED_MEMORY = {
    70: 98_304,
    72: 98_304,
    75: 65_536,
    80: 166_912,
    86: 101_376,
    87: 166_912,
    88: 101_376,
    89: 101_376,
    90: 232_448,
    100: 232_448,
    101: 232_448,
    103: 232_448,
    110: 232_448,
    120: 101_376,
    121: 101_376,
}
_GUARANTEED_SHARED_MEMORY = 49_152
_LEAST_SHARED_MEMORY_SINCE_AMPERE = 101_376


@dataclass(frozen=True)
class Hardware:
    known: bool  # if false, the limits are cautious guesses
    max_shared_memory: int
    has_mma: bool
    has_async_copy: bool
    has_tma: bool
    has_wgmma: bool
    has_tcgen05: bool


def hardware_of(target: Target) -> Hardware:
    number = target.number
    cautious = _LEAST_SHARED_MEMORY_SINCE_AMPERE if number >= 80 else _GUARANTEED_SHARED_MEMORY
    return Hardware(
        known=number in _SHARED_MEMORY or number < 70,
        max_shared_memory=_SHARED_MEMORY.get(number, cautious),
        has_mma=number >= 70,
        has_async_copy=number >= 80,
        has_tma=number >= 90,
        has_wgmma=number == 90,
        has_tcgen05=number in (100, 101, 103, 110),
    )


def least_shared_memory(reach: Reach) -> int:
    """Returns the bytes of shared memory that a block can use on all of these known GPUs."""
    numbers = {reach.first, *(number for number in _SHARED_MEMORY if number in reach)}
    return min(hardware_of(Target(*divmod(number, 10))).max_shared_memory for number in numbers)
