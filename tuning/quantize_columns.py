"""Tuning functions for the transposing quantizer of the backward pass."""

import ctypes
import functools
from collections.abc import Callable

import torch
from torch import Tensor

from tuning.problems import DTYPE_CODES, ColumnsProblem, reference_ops


def inputs(rows: int, columns: int) -> dict[str, Tensor]:
    columns += columns % 2  # padded as the binding pads it
    length = rows + -rows % reference_ops.ROTATION_BLOCK
    return {
        "x": torch.randn(rows, columns, device="cuda", dtype=torch.bfloat16),
        "q": torch.full((columns, length), -128, device="cuda", dtype=torch.int8),
        "scale": torch.full((columns,), torch.nan, device="cuda"),
        "workspace": torch.empty(columns, dtype=torch.int32, device="cuda"),
    }


def reference(x: Tensor, **outputs: Tensor) -> dict[str, Tensor]:
    q, scale = reference_ops.quantize_columns(x, None)
    return {"q": q, "scale": scale}


def bind(
    function: Callable[..., int], x: Tensor, q: Tensor, scale: Tensor, workspace: Tensor
) -> Callable[[], int]:
    outputs = (tensor.data_ptr() for tensor in (q, scale, workspace))
    problem = ColumnsProblem(x.data_ptr(), None, *outputs, *x.shape, DTYPE_CODES[x.dtype])
    return functools.partial(function, ctypes.byref(problem), None)
