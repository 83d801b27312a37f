"""Tuning functions for the grouped matmul of a mixture of experts."""

from collections.abc import Callable

import torch
from torch import Tensor

from tuning.layer_timing import bind_as_layers
from tuning.problems import (
    GroupedProblem,
    LinearProblem,
    describe_output,
    random_int8,
    reference_ops,
    scaling_inputs,
)


def inputs(m: int, groups: int, n: int, k: int) -> dict[str, Tensor]:
    k = -(-k // 16) * 16  # padded as the binding pads it
    popularity = (torch.randn(groups, device="cuda") / 2).exp()  # routers favour some experts
    sizes = torch.multinomial(popularity, m, replacement=True).bincount(minlength=groups)
    terms = scaling_inputs(m, groups * n)
    return {
        "q": random_int8(m, k),
        "scale": terms["scale"],
        "w_q": random_int8(groups, n, k),
        "w_scale": terms["w_scale"].view(groups, n),
        "bias": terms["bias"].view(groups, n),
        "boundaries": sizes.cumsum(0)[:-1].int(),
        "y": torch.full((m, n), torch.nan, device="cuda", dtype=torch.bfloat16),
    }


def reference(y: Tensor, **operands: Tensor) -> dict[str, Tensor]:
    return {"y": reference_ops.grouped_linear(**operands, out_dtype=y.dtype)}


def bind(
    function: Callable[..., int],
    q: Tensor,
    w_q: Tensor,
    boundaries: Tensor,
    y: Tensor,
    **scaling: Tensor,
) -> Callable[[], int]:
    output = describe_output(y, rows_per_scale=1, **scaling)

    def describe(w: Tensor) -> GroupedProblem:
        product = LinearProblem(q.data_ptr(), w.data_ptr(), output, len(q), *w.shape[1:])
        return GroupedProblem(product, boundaries.data_ptr(), len(w))

    return bind_as_layers(function, q, w_q, y, describe)
