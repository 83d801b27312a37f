"""The public int8 functions. They carry no gradient; for that, see `convert` and `freeze`."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from archfit_ops.operators.build import BUILD
from archfit_ops.operators.registration import ops

_quantize: Callable[[Tensor, bool], tuple[Tensor, Tensor]] = (
    ops.quantize_plain if BUILD["cuda"] and not BUILD["optimized_int"] else ops.quantize
).default
_dequantize: Callable[..., Tensor] = ops.dequantize.default
_quantize_rotated: Callable[[Tensor], tuple[Tensor, Tensor]] = ops.quantize_rotated.default
_dequantize_rotated: Callable[..., Tensor] = ops.dequantize_rotated.default
_linear: Callable[..., Tensor] = ops.linear.default
_conv2d: Callable[..., Tensor] = ops.conv2d.default


def is_channels_last(x: Tensor) -> bool:
    return (
        x.dim() == 4
        and not x.is_contiguous()
        and x.is_contiguous(memory_format=torch.channels_last)
    )


def quantize_int8(x: Tensor, per: str = "tensor", *, rotate: bool = False) -> tuple[Tensor, Tensor]:
    """Quantizes a float tensor to symmetric int8.

    `scale = absmax / 127` and `q = round(x * (127 / absmax))`. If absmax is below 2**-120, both are
    0. If it is not finite, `q` is 0 and `scale` is NaN.

    Args:
        x: A float32, float16 or bfloat16 tensor.
        per: "tensor" for one scale, or "row" for one scale for each row along the last dimension.
        rotate: Whether to apply a block Hadamard rotation to each row first, which spreads
            outliers. It needs `per="row"`. Rotating both operands of a product leaves the product
            unchanged.

    Returns:
        `(q, scale)`. `q` is int8 with the shape of `x`. `scale` is float32, with the shape `[]`, or
        `x.shape[:-1]` for rows.
    """
    if per == "row":
        return _quantize_rotated(x) if rotate else _quantize(x, True)
    if per != "tensor":
        raise ValueError(f"per must be 'tensor' or 'row', not {per!r}")
    if rotate:
        raise ValueError("rotate=True works on rows; add per='row'")
    if not is_channels_last(x):
        return _quantize(x, False)
    q, scale = _quantize(x.permute(0, 2, 3, 1), False)
    return q.permute(0, 3, 1, 2), scale


def dequantize_int8(
    q: Tensor, scale: Tensor, dtype: torch.dtype = torch.float32, *, rotate: bool = False
) -> Tensor:
    """Returns `q * scale`, computed in float32 and rounded once to `dtype`.

    Args:
        q: An int8 tensor.
        scale: A float32 tensor with the shape `[]` or `q.shape[:-1]`.
        dtype: The result's dtype: float32, float16 or bfloat16.
        rotate: Whether to undo the rotation of `quantize_int8(x, "row", rotate=True)` too.
    """
    if rotate:
        return _dequantize_rotated(q, scale, dtype)
    if is_channels_last(q) and scale.dim() == 0:
        return _dequantize(q.permute(0, 2, 3, 1), scale, dtype).permute(0, 3, 1, 2)
    return _dequantize(q, scale, dtype)


def int8_linear(
    q: Tensor,
    scale: Tensor,
    w_q: Tensor,
    w_scale: Tensor,
    bias: Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
) -> Tensor:
    """Computes `(float(q @ w_q.T) * scale) * w_scale + bias`, with an exact int32 sum.

    Args:
        q: The int8 input, `[..., K]`. K is at most 131,071.
        scale: The input's float32 scale, `[]` or `[...]`.
        w_q: The int8 weight, `[N, K]`.
        w_scale: The weight's float32 scale, `[]` or `[N]`.
        bias: A float tensor `[N]`, or None.
        out_dtype: The result's dtype: float32, float16 or bfloat16.

    Returns:
        A tensor `[..., N]`, which carries no gradient.
    """
    return _linear(q, scale, w_q, w_scale, bias, out_dtype)


def int8_conv2d(
    q: Tensor,
    scale: Tensor,
    w_q: Tensor,
    w_scale: Tensor,
    bias: Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    out_dtype: torch.dtype = torch.bfloat16,
) -> Tensor:
    """Convolves an int8 input with int8 filters, and scales the sums as `int8_linear` does.

    Operands are copied unless they are channels-last, with C a multiple of 16.

    Args:
        q: The int8 input, `[N, C, H, W]`.
        scale: The input's float32 scale, `[]`, `[1]` or `[N]`.
        w_q: The int8 filters, `[K, C, R, S]`. C * R * S is at most 131,071.
        w_scale: The filters' float32 scale, `[]` or `[K]`.
        bias: A float tensor `[K]`, or None.
        stride: One integer, or one each for the height and the width.
        padding: The zeros added on each side, given as for `stride`.
        dilation: The spacing of the filter's taps, given as for `stride`.
        out_dtype: The result's dtype: float32, float16 or bfloat16.

    Returns:
        A channels-last tensor `[N, K, H_out, W_out]`, which carries no gradient.
    """
    geometry = _pair(stride, "stride"), _pair(padding, "padding"), _pair(dilation, "dilation")
    return _conv2d(q, scale, w_q, w_scale, bias, *geometry, out_dtype)


def _pair(value: int | Sequence[int], name: str) -> Sequence[int]:
    if isinstance(value, str):
        raise ValueError(f"{name} must be one integer or two, not {value!r}")
    return value if isinstance(value, (tuple, list)) else (value, value)
