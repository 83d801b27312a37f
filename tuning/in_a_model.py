"""Runs a matmul or a convolution as a model does, so that what wins here also wins there.

A layer reads an input that was just written, and so is in L2, and weights that are not. Between
layers, a model waits for memory. Products with no such pause would hold the GPU at a far lower
clock, where other tiles win.
"""

import ctypes
import functools
from collections.abc import Callable

import torch
from torch import Tensor

_MOST_BYTES = 2**30
# On Hopper, writing one byte for this many products takes twice as long as they do.
_PRODUCTS_PER_BYTE = 134


@functools.cache
def _scratch() -> Tensor:
    return torch.empty(2**28, dtype=torch.uint8, device="cuda")


def _pause(products: int) -> None:
    length = len(_scratch())
    for remaining in range(products // _PRODUCTS_PER_BYTE, 0, -length):
        _scratch()[: min(remaining, length)].zero_()


@functools.lru_cache(maxsize=1)
def _room_for_weights(w_q: Tensor, layers: int) -> list[Tensor]:
    """All candidates share it, since where weights lie changes a time by a few percent."""
    return [torch.empty_like(w_q) for _ in range(max(min(_MOST_BYTES // w_q.nbytes, layers), 1))]


def as_layers(
    function: Callable[..., int],
    q: Tensor,
    w_q: Tensor,
    y: Tensor,
    describe: Callable[[Tensor], ctypes.Structure],
    siblings: int = 0,
) -> Callable[[], int]:
    """`describe` gives the problem for a copy of the weights.

    That many `siblings` share the first layer's input, and may run beside it.
    """
    source = q.clone()
    weights = [room.copy_(w_q) for room in _room_for_weights(w_q, max(3, siblings + 2))]
    depth = w_q.shape[-1] if w_q.dim() == 3 else w_q[0].numel()  # experts have three dimensions

    def run() -> int:
        stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
        _pause(len(weights) * y.numel() * depth)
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
    # In a graph, the host's time between the kernels is not measured.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        run()
        graph.capture_end()

    def replay(keep_alive: object = run) -> int:
        graph.replay()
        return 0

    return replay
