"""The operators' fake implementations, which check the arguments and return empty results.

They run during tracing, and before the CPU implementation. csrc/bindings makes the same checks for
CUDA tensors, where Python's would cost too much time.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from archfit_ops._reference import ACTIVATIONS, NORMS, ROTATION_BLOCK
from archfit_ops.operators.checks import (
    check_choice,
    check_device,
    check_float,
    check_int8,
    check_like,
    check_product,
    check_scale,
)

HALF_DTYPES = (torch.float16, torch.bfloat16)
MAX_FUSED_ROW = 32768


def can_fuse_width(columns: int) -> bool:
    return 0 < columns <= MAX_FUSED_ROW and columns % 32 == 0


def can_fuse_rows(x: Tensor) -> bool:
    """Whether `norm`, `norm_quantize` and `activation_quantize` take this input."""
    return x.dtype in HALF_DTYPES and x.dim() > 0 and can_fuse_width(x.shape[-1])


def check_half(x: Tensor) -> None:
    if x.dtype not in HALF_DTYPES:
        raise TypeError(f"x must be float16 or bfloat16, not {x.dtype}; use the separate operators")


def _check_width(shape: Sequence[int], name: str) -> None:
    if not (shape and can_fuse_width(shape[-1])):
        raise ValueError(
            f"{name} is {list(shape)}, but its rows must be multiples of 32 up to {MAX_FUSED_ROW}; "
            "use the separate operators"
        )


def _check_fused_rows(x: Tensor, other: Tensor | None = None, other_name: str = "") -> None:
    check_half(x)
    _check_width(x.shape, "x")
    check_like(other, other_name, x.shape, x.dtype, x)


def _check_broadcasts(tensor: Tensor, name: str, x: Tensor) -> None:
    check_like(tensor, name, tensor.shape, x.dtype, x)
    has_rows = 0 < tensor.dim() <= x.dim() and tensor.shape[-1] == x.shape[-1]
    pairs = zip(reversed(tensor.shape), reversed(x.shape), strict=False)
    if not (has_rows and all(own == wanted or own == 1 for own, wanted in pairs)):
        raise ValueError(
            f"{name} must have whole rows that broadcast to {list(x.shape)}, "
            f"not {list(tensor.shape)}"
        )


def _check_kind(kind: str, bias: Tensor | None) -> None:
    check_choice(kind, "kind", NORMS)
    if bias is not None and not kind.startswith("layer"):
        raise ValueError("only a layer norm takes a bias")


def quantize(x: Tensor, per_row: bool) -> tuple[Tensor, Tensor]:
    check_float(x.dtype, "x")
    if per_row and x.dim() == 0:
        raise ValueError("x needs a dimension to have rows")
    scale = x.new_empty(x.shape[:-1] if per_row else (), dtype=torch.float32)
    return x.new_empty(x.shape, dtype=torch.int8), scale


def dequantize(q: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    check_int8(q, "q")
    check_scale(scale, "scale", q.shape[:-1], q)
    check_float(dtype, "dtype")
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
        check_float(x.dtype, "x")
    else:
        check_int8(x, "x")
        check_like(row_scale, "row_scale", (rows,), torch.float32, x)
    length = (rows + ROTATION_BLOCK - 1) // ROTATION_BLOCK * ROTATION_BLOCK
    scale = x.new_empty(columns, dtype=torch.float32)
    return x.new_empty((columns, length), dtype=torch.int8), scale


def norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float, kind: str
) -> Tensor:
    _check_fused_rows(x, residual, "residual")
    check_like(weight, "weight", x.shape[-1:], x.dtype, x)
    check_like(bias, "bias", x.shape[-1:], x.dtype, x)
    _check_kind(kind, bias)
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


def add_norm_quantize(
    x: Tensor,
    branch: Tensor | None,
    gate: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    kind: str,
    rotate: bool,
    keep_sum: bool,
    keep: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    _check_fused_rows(x)
    for name, tensor in {"branch": branch, "gate": gate, "weight": weight, "bias": bias}.items():
        if tensor is not None:
            _check_broadcasts(tensor, name, x)
    if branch is None and gate is not None:
        raise ValueError("a gate needs a branch to multiply")
    _check_kind(kind, bias)
    total, y = (x.new_empty(x.shape if is_kept else 0) for is_kept in (keep_sum, keep))
    return total, y, *quantize(x, per_row=True)


def activation_quantize(
    x: Tensor,
    multiplier: Tensor | None,
    activation: str,
    rotate: bool,
    leading: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    _check_fused_rows(x, multiplier, "multiplier")
    check_choice(activation, "activation", ACTIVATIONS)
    if leading is not None:
        _check_width(leading.shape, "leading")
        check_like(leading, "leading", (*x.shape[:-1], leading.shape[-1]), x.dtype, x)
        x = x.new_empty((*x.shape[:-1], leading.shape[-1] + x.shape[-1]))
        _check_width(x.shape, "the result")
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
    check_product(q, w_q, w_scale, bias, out_dtype)
    check_scale(scale, "scale", q.shape[:-1], q)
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
    check_like(residual, "residual", y.shape, out_dtype, q)
    check_choice(activation, "activation", ACTIVATIONS)
    return y


def relu(x: Tensor) -> tuple[Tensor, Tensor]:
    check_float(x.dtype, "the input")
    return x.new_empty(x.shape), x.new_empty((x.numel() + 7) // 8, dtype=torch.uint8)


def relu_in_place(x: Tensor) -> Tensor:
    if not x.is_contiguous():
        raise ValueError("x must be contiguous; permute it so, or use relu")
    return relu(x)[1]


def relu_backward(grad: Tensor, mask: Tensor) -> Tensor:
    check_float(grad.dtype, "the input")
    check_device(mask, "mask", grad)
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
