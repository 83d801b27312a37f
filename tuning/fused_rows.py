"""Tuning functions for the fused row kernel. Each run does a layer norm, then a gated SiLU."""

import ctypes
from collections.abc import Callable

import torch
from torch import Tensor

from tuning.problems import CONSTANTS, DTYPE_CODES, FusedRowsProblem, RowOperand, reference_ops

_EPS = 1e-5
# The gain makes the scales large, so that the int8 values' tolerance of 1 hides no error in them.
_GAIN = 2.0**16


def inputs(rows: int, columns: int) -> dict[str, Tensor]:
    columns += -columns % CONSTANTS["kFusedRowMultiple"]  # other widths are not fused

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, device="cuda", dtype=torch.bfloat16)

    return {
        "x": normal(rows, columns),
        "other": normal(rows, columns) * _GAIN,
        "weight": normal(columns) * _GAIN,
        "q": torch.full((2, rows, columns), -128, device="cuda", dtype=torch.int8),
        "scale": torch.full((2, rows), torch.nan, device="cuda"),
    }


def reference(x: Tensor, other: Tensor, weight: Tensor, **outputs: Tensor) -> dict[str, Tensor]:
    _, *normalized = reference_ops.norm_quantize(x, other, weight, None, _EPS, "layer", True, False)
    activated = reference_ops.activation_quantize(x, other, "silu", True)
    q, scale = map(torch.stack, zip(normalized, activated, strict=True))
    return {"q": q, "scale": scale}


def bind(
    function: Callable[..., int], x: Tensor, other: Tensor, weight: Tensor, q: Tensor, scale: Tensor
) -> Callable[[], int]:
    rows, columns = x.shape

    def problem(index: int, **fields: float) -> FusedRowsProblem:
        return FusedRowsProblem(
            x=RowOperand(x.data_ptr(), columns // 8),
            other=RowOperand(other.data_ptr(), columns // 8),
            weight=RowOperand(weight.data_ptr()),
            q=q[index].data_ptr(),
            scale=scale[index].data_ptr(),
            rows=rows,
            rows_per_sample=1,
            columns=columns,
            rotate=True,
            dtype=DTYPE_CODES[x.dtype],
            **fields,
        )

    first = ctypes.byref(problem(0, norm=CONSTANTS["Norm::kLayer"], eps=_EPS))
    second = ctypes.byref(problem(1, activation=CONSTANTS["Activation::kSilu"]))
    return lambda: function(first, None) or function(second, None)
