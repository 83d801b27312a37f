"""Checks each operator's arguments and makes empty results, for tracing and ahead of the CPU code.

csrc/bindings makes the same checks for CUDA tensors, where Python's would cost too much time.
"""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from archfit_ops._reference import ACTIVATIONS, NORMS, ROTATION_BLOCK

FLOAT_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
HALF_DTYPES = (torch.float16, torch.bfloat16)
MAX_FUSED_ROW = 32768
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


def _check_like(
    tensor: Tensor | None, name: str, shape: Sequence[int], dtype: torch.dtype, first: Tensor
) -> None:
    if tensor is None:
        return
    _check_device(tensor, name, first)
    if tensor.dtype != dtype:
        raise TypeError(f"{name} must be {dtype}, not {tensor.dtype}")
    if tuple(tensor.shape) != tuple(shape):
        raise ValueError(f"{name} must have shape {list(shape)}, not {list(tensor.shape)}")


def _check_choice(value: str, name: str, choices: Iterable[str]) -> None:
    *others, last = choices
    if value not in choices:
        raise ValueError(f"{name} must be {', '.join(others)} or {last}, not {value}")


def can_fuse_width(columns: int) -> bool:
    return 0 < columns <= MAX_FUSED_ROW and columns % 32 == 0


def can_fuse_rows(x: Tensor) -> bool:
    """Whether `norm`, `norm_quantize` and `activation_quantize` take this input."""
    return x.dtype in HALF_DTYPES and x.dim() > 0 and can_fuse_width(x.shape[-1])


def _check_fused_rows(x: Tensor, other: Tensor | None, other_name: str) -> None:
    if x.dtype not in HALF_DTYPES:
        raise TypeError(f"x must be float16 or bfloat16, not {x.dtype}; use the separate operators")
    if not can_fuse_rows(x):
        raise ValueError(
            f"x is {list(x.shape)}, but its rows must be multiples of 32 up to {MAX_FUSED_ROW}; "
            "use the separate operators"
        )
    _check_like(other, other_name, x.shape, x.dtype, x)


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
    as_stored = (w_q.shape[0], 1)  # by a frozen layer
    _check_scale(w_scale, "w_scale", as_stored if w_scale.dim() == 2 else as_stored[:1], q)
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


def quantize_columns(x: Tensor, row_scale: Tensor | None) -> tuple[Tensor, Tensor]:
    if x.dim() != 2:
        raise ValueError(f"x must be a matrix, not {list(x.shape)}")
    rows, columns = x.shape
    if row_scale is None:
        _check_float(x.dtype, "x")
    else:
        _check_int8(x, "x")
        _check_like(row_scale, "row_scale", (rows,), torch.float32, x)
    length = (rows + ROTATION_BLOCK - 1) // ROTATION_BLOCK * ROTATION_BLOCK
    scale = x.new_empty(columns, dtype=torch.float32)
    return x.new_empty((columns, length), dtype=torch.int8), scale


def norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float, kind: str
) -> Tensor:
    _check_fused_rows(x, residual, "residual")
    _check_like(weight, "weight", x.shape[-1:], x.dtype, x)
    _check_like(bias, "bias", x.shape[-1:], x.dtype, x)
    _check_choice(kind, "kind", NORMS)
    if bias is not None and kind != "layer":
        raise ValueError("only a layer norm takes a bias")
    return x.new_empty(x.shape)


def norm_quantize(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    eps: float,
    kind: str,
    rotate: bool,
    keep: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    y = norm(x, residual, weight, bias, eps, kind)
    return y if keep else y.new_empty(0), *quantize(y, per_row=True)


def activation_quantize(
    x: Tensor, multiplier: Tensor | None, activation: str, rotate: bool
) -> tuple[Tensor, Tensor]:
    _check_fused_rows(x, multiplier, "multiplier")
    _check_choice(activation, "activation", ACTIVATIONS)
    return quantize(x, per_row=True)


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


def quantize_linear(
    x: Tensor, w_q: Tensor, w_scale: Tensor, bias: Tensor | None, rotate: bool
) -> Tensor:
    return linear(*quantize(x, per_row=True), w_q, w_scale, bias, x.dtype)


def sibling_linears(
    q: Tensor,
    scale: Tensor,
    w_qs: Sequence[Tensor],
    w_scales: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    out_dtype: torch.dtype,
) -> list[Tensor]:
    if not len(w_qs) == len(w_scales) == len(biases):
        raise ValueError("w_qs, w_scales and biases must have one entry for each layer")
    layers = zip(w_qs, w_scales, biases, strict=True)
    return [linear(q, scale, *layer, out_dtype) for layer in layers]


def finished_linear(
    q: Tensor,
    scale: Tensor,
    w_q: Tensor,
    w_scale: Tensor,
    bias: Tensor | None,
    out_dtype: torch.dtype,
    activation: str,
    residual: Tensor | None,
) -> Tensor:
    y = linear(q, scale, w_q, w_scale, bias, out_dtype)
    _check_like(residual, "residual", y.shape, out_dtype, q)
    _check_choice(activation, "activation", ACTIVATIONS)
    return y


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
