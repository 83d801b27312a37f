"""The argument checks that the operators' fakes share."""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

FLOAT_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
# An int32 can hold a sum of this many int8 products.
MAX_DEPTH = (2**31 - 1) // (128 * 128)


def check_float(dtype: torch.dtype, name: str) -> None:
    if dtype not in FLOAT_DTYPES:
        raise TypeError(f"{name} must be float32, float16 or bfloat16, not {dtype}")


def check_int8(tensor: Tensor, name: str) -> None:
    if tensor.dtype != torch.int8:
        raise TypeError(f"{name} must be int8, not {tensor.dtype}; make it with quantize_int8")


def check_device(tensor: Tensor, name: str, first: Tensor) -> None:
    if tensor.device != first.device:
        raise ValueError(
            f"{name} is on {tensor.device} but the input is on {first.device}; "
            "move them to one device"
        )


def check_scale(scale: Tensor, name: str, shape: Sequence[int], first: Tensor) -> None:
    check_device(scale, name, first)
    if scale.dtype != torch.float32:
        raise TypeError(f"{name} must be float32, not {scale.dtype}")
    if scale.dim() and tuple(scale.shape) != tuple(shape):
        raise ValueError(f"{name} must have shape [] or {list(shape)}, not {list(scale.shape)}")


def check_like(
    tensor: Tensor | None, name: str, shape: Sequence[int], dtype: torch.dtype, first: Tensor
) -> None:
    if tensor is None:
        return
    check_device(tensor, name, first)
    if tensor.dtype != dtype:
        raise TypeError(f"{name} must be {dtype}, not {tensor.dtype}")
    if tuple(tensor.shape) != tuple(shape):
        raise ValueError(f"{name} must have shape {list(shape)}, not {list(tensor.shape)}")


def check_choice(value: str, name: str, choices: Iterable[str]) -> None:
    *others, last = choices
    if value not in choices:
        raise ValueError(f"{name} must be {', '.join(others)} or {last}, not {value}")


def check_product(
    q: Tensor, w_q: Tensor, w_scale: Tensor, bias: Tensor | None, out_dtype: torch.dtype
) -> None:
    """Checks the operands that a matmul and a convolution have in common."""
    check_int8(q, "q")
    check_int8(w_q, "w_q")
    check_device(w_q, "w_q", q)
    if (depth := math.prod(w_q.shape[1:])) > MAX_DEPTH:
        raise ValueError(
            f"a sum of {depth} products can overflow int32; "
            f"split it into parts of at most {MAX_DEPTH} and add the results"
        )
    check_float(out_dtype, "out_dtype")
    as_stored = (w_q.shape[0], 1)  # a frozen layer stores its scales as [N, 1]
    check_scale(w_scale, "w_scale", as_stored if w_scale.dim() == 2 else as_stored[:1], q)
    if bias is not None:
        check_device(bias, "bias", q)
        check_float(bias.dtype, "bias")
        if bias.shape != w_q.shape[:1]:
            raise ValueError(f"bias must have shape [{w_q.shape[0]}], not {list(bias.shape)}")
