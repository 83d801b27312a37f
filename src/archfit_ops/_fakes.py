"""Checks each operator's arguments and makes empty results, for tracing and ahead of the CPU code.

csrc/bindings makes the same checks for CUDA tensors, where Python's would cost too much time.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

FLOAT_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
MAX_DEPTH = (2**31 - 1) // (128 * 128)


def _check_float(dtype: torch.dtype, name: str) -> None:
    if dtype not in FLOAT_DTYPES:
        raise TypeError(f"{name} must be float32, float16 or bfloat16, not {dtype}")


def _check_int8(tensor: Tensor, name: str) -> None:
    if tensor.dtype != torch.int8:
        raise TypeError(f"{name} must be int8, not {tensor.dtype}; make it with quantize_int8")


def _check_device(tensor: Tensor, name: str, first: Tensor) -> None:
    if tensor.device != first.device:
        raise ValueError(
            f"{name} is on {tensor.device} but the input is on {first.device}; "
            "move them to one device"
        )


def _check_scale(scale: Tensor, name: str, shape: Sequence[int], first: Tensor) -> None:
    _check_device(scale, name, first)
    if scale.dtype != torch.float32:
        raise TypeError(f"{name} must be float32, not {scale.dtype}")
    if scale.dim() and tuple(scale.shape) != tuple(shape):
        raise ValueError(f"{name} must have shape [] or {list(shape)}, not {list(scale.shape)}")


def _check_product(
    q: Tensor, w_q: Tensor, w_scale: Tensor, bias: Tensor | None, out_dtype: torch.dtype
) -> None:
    _check_int8(q, "q")
    _check_int8(w_q, "w_q")
    _check_device(w_q, "w_q", q)
    if (depth := math.prod(w_q.shape[1:])) > MAX_DEPTH:
        raise ValueError(
            f"a sum of {depth} products can overflow int32; "
            f"split it into parts of at most {MAX_DEPTH} and add the results"
        )
    _check_float(out_dtype, "out_dtype")
    _check_scale(w_scale, "w_scale", w_q.shape[:1], q)
    if bias is not None:
        _check_device(bias, "bias", q)
        _check_float(bias.dtype, "bias")
        if bias.shape != w_q.shape[:1]:
            raise ValueError(f"bias must have shape [{w_q.shape[0]}], not {list(bias.shape)}")


def quantize(x: Tensor, per_row: bool) -> tuple[Tensor, Tensor]:
    _check_float(x.dtype, "x")
    if per_row and x.dim() == 0:
        raise ValueError("x needs a dimension to have rows")
    scale = x.new_empty(x.shape[:-1] if per_row else (), dtype=torch.float32)
    return x.new_empty(x.shape, dtype=torch.int8), scale


def dequantize(q: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    _check_int8(q, "q")
    _check_scale(scale, "scale", q.shape[:-1], q)
    _check_float(dtype, "dtype")
    return q.new_empty(q.shape, dtype=dtype)


def quantize_rotated(x: Tensor) -> tuple[Tensor, Tensor]:
    return quantize(x, per_row=True)


def dequantize_rotated(q: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    if q.dim() == 0:
        raise ValueError("q needs a dimension to have rows")
    return dequantize(q, scale, dtype)


def linear(
    q: Tensor,
    scale: Tensor,
    w_q: Tensor,
    w_scale: Tensor,
    bias: Tensor | None,
    out_dtype: torch.dtype,
) -> Tensor:
    if q.dim() == 0 or w_q.dim() != 2 or q.shape[-1] != w_q.shape[1]:
        raise ValueError(
            f"q must be [..., K] and w_q [N, K], not {list(q.shape)} and {list(w_q.shape)}"
        )
    _check_product(q, w_q, w_scale, bias, out_dtype)
    _check_scale(scale, "scale", q.shape[:-1], q)
    return q.new_empty((*q.shape[:-1], w_q.shape[0]), dtype=out_dtype)


def _output_size(size: int, taps: int, stride: int, padding: int, dilation: int) -> int:
    if stride < 1 or dilation < 1 or padding < 0:
        raise ValueError("stride and dilation must be positive, and padding not negative")
    span = dilation * (taps - 1) + 1
    if size == 0 or taps == 0 or span > size + 2 * padding:
        raise ValueError(
            f"a filter spanning {span} does not fit an input of {size} with padding {padding}"
        )
    return (size + 2 * padding - span) // stride + 1


def conv2d(
    q: Tensor,
    scale: Tensor,
    w_q: Tensor,
    w_scale: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    out_dtype: torch.dtype,
) -> Tensor:
    if q.dim() != 4 or w_q.dim() != 4 or q.shape[1] != w_q.shape[1] or q.shape[1] == 0:
        raise ValueError(
            f"q must be [N, C, H, W] and w_q [K, C, R, S], "
            f"not {list(q.shape)} and {list(w_q.shape)}"
        )
    if not len(stride) == len(padding) == len(dilation) == 2:
        raise ValueError("stride, padding and dilation must each be one integer or two")
    _check_product(q, w_q, w_scale, bias, out_dtype)
    _check_scale(scale, "scale", (1,) if scale.numel() == 1 else q.shape[:1], q)
    sizes = map(_output_size, q.shape[2:], w_q.shape[2:], stride, padding, dilation)
    shape = (q.shape[0], w_q.shape[0], *sizes)
    return torch.empty(shape, dtype=out_dtype, device=q.device, memory_format=torch.channels_last)


def relu(x: Tensor) -> tuple[Tensor, Tensor]:
    _check_float(x.dtype, "the input")
    return x.new_empty(x.shape), x.new_empty((x.numel() + 7) // 8, dtype=torch.uint8)


def relu_backward(grad: Tensor, mask: Tensor) -> Tensor:
    _check_float(grad.dtype, "the input")
    _check_device(mask, "mask", grad)
    if mask.dtype != torch.uint8 or mask.shape != ((grad.numel() + 7) // 8,):
        raise ValueError("mask must be the one that relu returned for a tensor of grad's size")
    return grad.new_empty(grad.shape)


def _gradients(wanted: Sequence[bool], *tensors: Tensor | None) -> tuple[Tensor, ...]:
    first = tensors[0]
    assert first is not None
    return tuple(
        torch.empty_like(tensor) if want and tensor is not None else first.new_empty(0)
        for want, tensor in zip(wanted, tensors, strict=True)
    )


def conv2d_backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    wanted: Sequence[bool],
) -> tuple[Tensor, ...]:
    return _gradients(wanted, x, weight, weight.new_empty(weight.shape[0]))


def layer_norm_backward(
    grad: Tensor,
    x: Tensor,
    shape: Sequence[int],
    mean: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    wanted: Sequence[bool],
) -> tuple[Tensor, ...]:
    return _gradients(wanted, x, weight, bias)


def batch_norm_backward(
    grad: Tensor,
    x: Tensor,
    mean: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
    eps: float,
    wanted: Sequence[bool],
) -> tuple[Tensor, ...]:
    return _gradients(wanted, x, weight, weight)


def rms_norm_backward(
    grad: Tensor,
    x: Tensor,
    shape: Sequence[int],
    rstd: Tensor,
    weight: Tensor | None,
    wanted: Sequence[bool],
) -> tuple[Tensor, ...]:
    return _gradients(wanted, x, weight)
