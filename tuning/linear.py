"""Tuning functions for the int8 matmul."""

from collections.abc import Callable

import torch
from torch import Tensor

from tuning.layer_timing import bind_as_layers
from tuning.problems import (
    LinearProblem,
    describe_output,
    random_int8,
    reference_ops,
    scaling_inputs,
)

_FEW_ROWS = 64


def inputs(m: int, n: int, k: int) -> dict[str, Tensor]:
    k = -(-k // 16) * 16  # padded as the binding pads it
    y = torch.full((m, n), torch.nan, device="cuda", dtype=torch.bfloat16)
    return {"q": random_int8(m, k), "w_q": random_int8(n, k), "y": y, **scaling_inputs(m, n)}


def reference(y: Tensor, **operands: Tensor) -> dict[str, Tensor]:
    return {"y": reference_ops.linear(**operands, out_dtype=y.dtype)}


def bind(
    function: Callable[..., int], q: Tensor, w_q: Tensor, y: Tensor, **scaling: Tensor
) -> Callable[[], int]:
    output = describe_output(y, rows_per_scale=1, **scaling)
    return bind_as_layers(
        function,
        q,
        w_q,
        y,
        lambda w: LinearProblem(q.data_ptr(), w.data_ptr(), output, len(q), *w.shape),
        # With few rows, the q, k and v projections all overlap, if each leaves enough of the GPU.
        siblings=2 if len(q) <= _FEW_ROWS else 1,
    )
