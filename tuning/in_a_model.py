"""Runs a matmul or a convolution as a model does, so that what wins here also wins there.

A layer reads an input that was just written, and so is in L2, and weights that are not. It follows
other kernels with no pause, which keeps the GPU near its power limit.
"""

import ctypes
from collections.abc import Callable

import torch
from torch import Tensor

_MOST_LAYERS, _MOST_BYTES = 4, 2**30


def as_layers(
    function: Callable[..., int],
    q: Tensor,
    w_q: Tensor,
    describe: Callable[[Tensor], ctypes.Structure],
) -> Callable[[], int]:
    """`describe` gives the problem for a copy of the weights."""
    source = q.clone()
    weights = [w_q.clone() for _ in range(max(min(_MOST_BYTES // w_q.nbytes, _MOST_LAYERS), 1))]

    def run() -> int:
        stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
        for weight in weights:
            torch.add(source, 0, out=q)
            if status := function(ctypes.byref(describe(weight)), stream):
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
