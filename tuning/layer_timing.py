"""Times a matmul or a convolution as it runs in a model, so that the winner also wins there.

In a model, a layer's input was just written and is in L2, while its weights are not. Memory-bound
work also runs between the layers. Back-to-back matmuls would hold the GPU at a far lower clock,
where other tiles win.
"""

import ctypes
import functools
from collections.abc import Callable

import torch
from torch import Tensor

_MAX_WEIGHT_BYTES = 2**30
# On Hopper, writing one byte takes twice as long as this many multiply-adds.
_MULTIPLY_ADDS_PER_BYTE = 134


@functools.cache
def _scratch() -> Tensor:
    return torch.empty(2**28, dtype=torch.uint8, device="cuda")


def _memory_bound_work(multiply_adds: int) -> None:
    """Does memory-bound work in proportion to this many multiply-adds."""
    length = len(_scratch())
    for remaining in range(multiply_adds // _MULTIPLY_ADDS_PER_BYTE, 0, -length):
        _scratch()[: min(remaining, length)].zero_()


@functools.lru_cache(maxsize=1)
def _weight_buffers(w_q: Tensor, layers: int) -> list[Tensor]:
    """Returns buffers that all candidates share: placement changes a time by a few percent."""
    return [
        torch.empty_like(w_q) for _ in range(max(min(_MAX_WEIGHT_BYTES // w_q.nbytes, layers), 1))
    ]


def bind_as_layers(
    function: Callable[..., int],
    q: Tensor,
    w_q: Tensor,
    y: Tensor,
    describe: Callable[[Tensor], ctypes.Structure],
    siblings: int = 0,
) -> Callable[[], int]:
    """Returns a call that runs the kernel like consecutive layers, each with its own weights.

    `describe` returns the problem struct for one copy of the weights. The `siblings` layers after
    the first share its input, and may overlap it.
    """
    source = q.clone()
    weights = [buffer.copy_(w_q) for buffer in _weight_buffers(w_q, max(3, siblings + 2))]
    depth = w_q.shape[-1] if w_q.dim() == 3 else w_q[0].numel()  # experts have three dimensions

    def run() -> int:
        stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
        _memory_bound_work(len(weights) * y.numel() * depth)
        for index, weight in enumerate(weights):
            problem = describe(weight)
            if 0 < index <= siblings:
                problem.follows_sibling = True
            else:
                torch.add(source, 0, out=q)
            if status := function(ctypes.byref(problem), stream):
                return status
        return 0

    if status := run():
        return lambda: status
    # A CUDA graph keeps the host's time between the kernels out of the measurement.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        run()
        graph.capture_end()

    def replay(keep_alive: object = run) -> int:
        graph.replay()
        return 0

    return replay
