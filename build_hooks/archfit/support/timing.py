"""Times functions on the host or a GPU, for the tuner and the benchmark runner.

Tuning workers import this module, so it may use only the standard library.
"""

import ctypes
import math
import random
import statistics
import time
from collections.abc import Callable, Sequence
from ctypes import byref, c_float, c_int, c_size_t, c_uint64, c_void_p
from typing import Protocol

Work = Callable[[], object]

_L2_SIZE_ATTRIBUTE = 38
_FLUSH_SIZE_IN_L2S = 5


class Clock(Protocol):
    def measure(self, works: Sequence[Work]) -> list[float]:
        """Runs each function once, in order, and returns their times in microseconds."""

    def synchronize(self) -> None: ...


class HostClock:
    def measure(self, works: Sequence[Work]) -> list[float]:
        samples = []
        for work in works:
            start = time.perf_counter_ns()
            work()
            samples.append((time.perf_counter_ns() - start) / 1000)
        return samples

    def synchronize(self) -> None:
        pass


class GpuClock:
    """Times work with CUDA events on one GPU's default stream, flushing L2 before each run."""

    def __init__(self, index: int = 0) -> None:
        self._driver = ctypes.CDLL("libcuda.so.1")
        device, context, l2_bytes = c_int(), c_void_p(), c_int()
        self._call("cuInit", 0)
        self._call("cuDeviceGet", byref(device), index)
        self._call("cuDevicePrimaryCtxRetain", byref(context), device)
        self._call("cuCtxSetCurrent", context)
        self._call("cuDeviceGetAttribute", byref(l2_bytes), _L2_SIZE_ATTRIBUTE, device)
        self._flush, self._flush_bytes = c_uint64(), l2_bytes.value * _FLUSH_SIZE_IN_L2S
        self._call("cuMemAlloc_v2", byref(self._flush), c_size_t(self._flush_bytes))
        self._events: list[c_void_p] = []

    def _call(self, function: str, *arguments: object) -> None:
        if status := getattr(self._driver, function)(*arguments):
            raise RuntimeError(f"{function} failed with CUDA error {status}")

    def measure(self, works: Sequence[Work]) -> list[float]:
        while len(self._events) < 2 * len(works):
            self._events.append(c_void_p())
            self._call("cuEventCreate", byref(self._events[-1]), 0)
        pairs = list(zip(works, self._events[::2], self._events[1::2], strict=False))
        for work, start, end in pairs:
            # The flush also keeps the GPU busy while the host enqueues the work behind it.
            self._call("cuMemsetD32Async", self._flush, 0, c_size_t(self._flush_bytes // 4), None)
            self._call("cuEventRecord", start, None)
            work()
            self._call("cuEventRecord", end, None)
        self.synchronize()
        samples, milliseconds = [], c_float()
        for _, start, end in pairs:
            self._call("cuEventElapsedTime", byref(milliseconds), start, end)
            samples.append(milliseconds.value * 1000)
        return samples

    def synchronize(self) -> None:
        self._call("cuCtxSynchronize")


def interleave(clock: Clock, works: Sequence[Work], repeats: int) -> list[list[float]]:
    """Returns `repeats` timings of each function.

    The functions take turns, so that any drift in the machine's speed affects them all alike.
    """
    # Each round is shuffled, since a GPU's clock speed depends on what ran just before.
    # The first round is a warm-up.
    count, shuffler = len(works), random.Random(0)
    order = [index for _ in range(repeats + 1) for index in shuffler.sample(range(count), count)]
    samples: list[list[float]] = [[] for _ in works]
    for index, sample in zip(order, clock.measure([works[i] for i in order]), strict=True):
        samples[index].append(sample)
    return [own[1:] for own in samples]


def median_and_error(samples: Sequence[float]) -> tuple[float, float]:
    """Returns the median, and its standard error estimated from the median absolute deviation."""
    median = statistics.median(samples)
    deviation = statistics.median(abs(sample - median) for sample in samples)
    return median, 1.86 * deviation / math.sqrt(len(samples))
