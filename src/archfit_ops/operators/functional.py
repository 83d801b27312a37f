"""The public operators. They carry no gradient; for that, see `convert` and `freeze`."""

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
    """Returns `q, scale`, with `scale = absmax / 127` and `q = round(x * (127 / absmax))`.

    `per="row"` takes the maximum over the last dimension, and gives a scale of `x.shape[:-1]`.
    Where it is below 2**-120, `q` and `scale` are 0; where it is not finite, `scale` is NaN.

    `rotate=True` first applies a block Hadamard rotation to each row, which spreads outliers.
    The product of two rotated operands approximates that of the originals.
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
    """`q * scale`, computed in float32 and rounded once to `dtype`.

    `rotate=True` also undoes the rotation of `quantize_int8(x, "row", rotate=True)`.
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
    """`(float(q @ w_q.T) * scale) * w_scale + bias`, with an exact int32 sum.

    `q` is `[..., K]` and `w_q` is `[N, K]`. Each scale is 0-dimensional or has one value a row.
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
    """The convolution of `[N, C, H, W]` with `[K, C, R, S]`, scaled as `int8_linear` is.

    `scale` is one value or one a sample; `w_scale` is one value or one an output channel.
    The result is channels-last, and channels-last operands are used without a copy.
    """
    geometry = _pair(stride, "stride"), _pair(padding, "padding"), _pair(dilation, "dilation")
    return _conv2d(q, scale, w_q, w_scale, bias, *geometry, out_dtype)


def _pair(value: int | Sequence[int], name: str) -> Sequence[int]:
    if isinstance(value, str):
        raise ValueError(f"{name} must be one integer or two, not {value!r}")
    return value if isinstance(value, (tuple, list)) else (value, value)
