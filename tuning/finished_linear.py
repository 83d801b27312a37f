"""Tuning functions for the matmul with a fused activation and residual.

The activation is ReLU because, unlike the others, it must match the reference bit for bit.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from tuning import linear
from tuning.layer_timing import bind_as_layers
from tuning.problems import CONSTANTS, Finish, LinearProblem, describe_output, reference_ops


def inputs(m: int, n: int, k: int) -> dict[str, Tensor]:
    operands = linear.inputs(m, n + -n % 8, k)  # other widths are not fused
    return {**operands, "residual": torch.randn_like(operands["y"])}


def reference(y: Tensor, **operands: Tensor) -> dict[str, Tensor]:
    return {"y": reference_ops.finished_linear(**operands, out_dtype=y.dtype, activation="relu")}


def bind(
    function: Callable[..., int],
    q: Tensor,
    w_q: Tensor,
    y: Tensor,
    residual: Tensor,
    **scaling: Tensor,
) -> Callable[[], int]:
    output = describe_output(y, rows_per_scale=1, **scaling)
    output.finish = Finish(residual.data_ptr(), activation=CONSTANTS["Activation::kRelu"])
    return bind_as_layers(
        function,
        q,
        w_q,
        y,
        lambda w: LinearProblem(q.data_ptr(), w.data_ptr(), output, len(q), *w.shape),
    )
