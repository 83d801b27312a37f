"""Quantizes layers' inputs and weights, and dequantizes them for the backward pass."""

from collections.abc import Callable

import torch
from torch import Tensor

from archfit_ops.operators.functional import dequantize_int8, quantize_int8
from archfit_ops.operators.registration import ops

_dequantize_samples: Callable[..., Tensor] = ops.dequantize_samples.default


def compute_dtype(x: Tensor, usual: torch.dtype | None = None) -> torch.dtype:
    """Returns the dtype of a layer's result: autocast's if it is on, or else `usual` or `x`'s.

    For an int8 `x`, pass the float dtype that it represents as `usual`.
    """
    device = "cuda" if x.is_cuda else x.device.type
    autocasts = device in ("cpu", "cuda") and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if autocasts else usual or x.dtype


def quantize_samples(x: Tensor, channels_last: bool = True) -> tuple[Tensor, Tensor]:
    """Quantizes a 4-D tensor with one scale for each `x[i]`."""
    stored = x.permute(0, 2, 3, 1) if channels_last else x
    q, scale = quantize_int8(stored.flatten(1), "row")
    q = q.view(stored.shape)
    return q.permute(0, 3, 1, 2) if channels_last else q, scale


def dequantize_samples(
    q: Tensor, scale: Tensor, dtype: torch.dtype, channels_last: bool = True
) -> Tensor:
    if channels_last:
        return _dequantize_samples(q, scale, dtype)
    return dequantize_int8(q.flatten(1), scale, dtype).view(q.shape)


def quantize_weight(weight: Tensor, rotate: bool = False) -> tuple[Tensor, Tensor]:
    """Quantizes a weight with one scale for each output. A convolution's is never rotated."""
    if weight.dim() == 4:
        return quantize_samples(weight)
    # Experts are quantized one at a time, since all at once would need large temporary copies.
    if weight.dim() == 3 and not weight.is_meta:
        q, scales = zip(*(quantize_weight(expert, rotate) for expert in weight), strict=True)
        return torch.stack(q), torch.stack(scales)
    return quantize_int8(weight, "row", rotate=rotate)


def dequantize_weight(q: Tensor, scale: Tensor, dtype: torch.dtype, rotate: bool = False) -> Tensor:
    if q.dim() == 4:
        return dequantize_samples(q, scale, dtype)
    return dequantize_int8(q, scale, dtype, rotate=rotate)
