"""Times all of a suite's functions on one case, interleaving their runs."""

import contextlib
import functools
import platform
import statistics
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from archfit.bench.suite import Case, Result, Setup, Suite, UnsupportedError
from archfit.probes.limits import probe_limits
from archfit.support.console import describe
from archfit.support.errors import ArchfitError
from archfit.support.timing import Clock, GpuClock, HostClock, interleave


@dataclass(frozen=True)
class Mode:
    backward: bool = False
    graph: bool = False

    def __str__(self) -> str:
        return ("forward+backward" if self.backward else "forward") + (
            " graph" if self.graph else ""
        )


def _cuda() -> Any:
    """Returns torch.cuda if the benchmark has imported torch and there is a GPU, or else None."""
    torch = sys.modules.get("torch")
    return torch.cuda if torch and torch.cuda.is_available() else None


def machine() -> tuple[str, str]:
    """Returns the device's name, and the version of torch, or of Python if torch is not in use."""
    cuda, torch = _cuda(), sys.modules.get("torch")
    software = f"torch {torch.__version__}" if torch else f"python {platform.python_version()}"
    return cuda.get_device_name() if cuda else probe_limits().cpu_model, software


@functools.cache
def _clock(kind: str) -> Clock:
    if kind == "host":
        return HostClock()
    try:
        return GpuClock(_cuda().current_device() if _cuda() else 0)
    except (OSError, RuntimeError) as error:
        raise ArchfitError(
            f"this benchmark needs a GPU: {error}", "run it on a machine with one"
        ) from error


def _with_backward(forward: Callable[[], Any]) -> Callable[[], Any]:
    y = forward()
    if not getattr(y, "requires_grad", False):
        raise UnsupportedError("it has no backward pass")
    grad = y.detach().clone().normal_()
    return lambda: forward().backward(grad)


def _as_graph(cuda: Any, prepare: Callable[[], Callable[[], Any]]) -> Callable[[], Any]:
    stream, graph = cuda.Stream(), cuda.CUDAGraph()
    # Autograd remembers the stream, and the default stream cannot be captured.
    with cuda.stream(stream):
        call = prepare()
        call()
    with cuda.graph(graph, stream=stream):
        call()
    return functools.partial(lambda keep_inputs_alive: graph.replay(), call)


def _warm_up(setup: Setup, case: Case, mode: Mode) -> tuple[Callable[[], Any], float | None]:
    """Warms up a function, and returns the call to time and its peak GPU allocation in MB."""
    cuda, peak_mb = _cuda(), None

    def prepare() -> Callable[[], Any]:
        nonlocal peak_mb
        call = _with_backward(setup(**case)) if mode.backward else setup(**case)
        call()  # compiles, picks algorithms, fills caches
        if cuda:
            cuda.reset_peak_memory_stats()
            before = cuda.memory_allocated()
            call()
            peak_mb = (cuda.max_memory_allocated() - before) / 1e6
        return call

    if mode.graph and not cuda:
        raise UnsupportedError("CUDA graphs need torch and a GPU")
    call = _as_graph(cuda, prepare) if mode.graph else prepare()
    return call, peak_mb


def _reason_to_skip(error: Exception) -> str | None:
    if isinstance(error, MemoryError) or "OutOfMemory" in type(error).__name__:
        return "out of memory"
    if isinstance(error, UnsupportedError | NotImplementedError):
        return f"unsupported: {error}".partition("\n")[0]
    return None


def gradients_for(mode: Mode) -> contextlib.AbstractContextManager[Any]:
    """Returns a context that turns autograd off unless the backward pass is timed."""
    torch = sys.modules.get("torch")
    return torch.set_grad_enabled(mode.backward) if torch else contextlib.nullcontext()


def measure_case(
    suite: Suite, case: Case, functions: Mapping[str, Setup], mode: Mode, repeats: int
) -> list[Result]:
    clock, results, calls = _clock(suite.clock), {}, {}
    for name, setup in functions.items():
        results[name] = Result(suite.name, str(mode), describe(dict(case)), name)
        try:
            calls[name], peak_mb = _warm_up(setup, case, mode)
            results[name] = replace(results[name], peak_mb=peak_mb)
        except Exception as error:
            if (reason := _reason_to_skip(error)) is None:
                raise
            results[name] = replace(results[name], skipped=reason)
    try:
        timings = interleave(clock, list(calls.values()), repeats)
    except Exception as error:  # each function fitted in memory alone, but not all together
        if (reason := _reason_to_skip(error)) is None:
            raise
        return [replace(result, skipped=result.skipped or reason) for result in results.values()]
    for name, samples in zip(calls, timings, strict=True):
        time = statistics.median(samples)
        throughput = suite.work(**case) / time / 1e6 if suite.work else None
        results[name] = replace(results[name], microseconds=time, throughput=throughput)
    return list(results.values())
