"""Tuning functions for the quantizer, and for optimized_int."""

import ctypes
import functools
from collections.abc import Callable

import torch
from torch import Tensor

from tuning.problems import CONSTANTS, DTYPE_CODES, QuantizeProblem, reference_ops

_WORKSPACE_WORDS = CONSTANTS["kQuantizeWorkspace"]


def _inputs(x: Tensor) -> dict[str, Tensor]:
    rows = len(x)
    return {
        "x": x,
        "q": torch.full_like(x, -128, dtype=torch.int8),  # no quantizer writes -128
        "scale": torch.full((rows,), torch.nan, device="cuda"),
        "workspace": torch.empty(rows + _WORKSPACE_WORDS, dtype=torch.int32, device="cuda"),
    }


def inputs(rows: int, columns: int) -> dict[str, Tensor]:
    return _inputs(torch.randn(rows, columns, device="cuda", dtype=torch.bfloat16))


def activation_inputs(batch: int) -> dict[str, Tensor]:
    """Returns the inputs for quantizing a float32 [batch, 64, 56, 56] tensor with one scale."""
    return _inputs(torch.randn(batch, 64, 56, 56, device="cuda").view(1, -1))


def reference(x: Tensor, **outputs: Tensor) -> dict[str, Tensor]:
    """Quantizes in plain torch. This is also optimized_int's `optimized = false` candidate."""
    q, scale = reference_ops.quantize(x, per_row=len(x) > 1)
    return {"q": q, "scale": scale.reshape(-1)}


def bind(
    function: Callable[..., int], x: Tensor, q: Tensor, scale: Tensor, workspace: Tensor
) -> Callable[[], int]:
    pointers = (tensor.data_ptr() for tensor in (x, q, scale, workspace))
    problem = QuantizeProblem(*pointers, *x.shape, DTYPE_CODES[x.dtype])
    return functools.partial(function, ctypes.byref(problem), None)
