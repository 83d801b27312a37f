"""The fake implementations of the image operators, whose results are channels-last. See `fakes`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from archfit_ops._reference import GROUP_NORM_ACTIVATIONS, IMAGE_ACTIVATIONS
from archfit_ops.operators.checks import (
    check_choice,
    check_float,
    check_int8,
    check_like,
    check_product,
    check_scale,
)
from archfit_ops.operators.fakes import check_half

BATCH_NORM_CHANNELS = 8  # `batch_norm` needs the number of channels to be a multiple of this


def _image(like: Tensor, shape: Sequence[int], dtype: torch.dtype, wanted: bool = True) -> Tensor:
    """Returns an empty channels-last tensor, or one with no elements if it is not `wanted`."""
    if not wanted:
        return like.new_empty(0, dtype=dtype)
    return torch.empty(shape, dtype=dtype, device=like.device, memory_format=torch.channels_last)


def _check_image(x: Tensor, name: str) -> None:
    if x.dim() != 4:
        raise ValueError(f"{name} must be [N, C, H, W], not {list(x.shape)}")


def _check_pairs(*pairs: Sequence[int]) -> None:
    if any(len(pair) != 2 for pair in pairs):
        raise ValueError("stride, padding and dilation must each be one integer or two")


def _output_size(
    size: int, taps: int, stride: int, padding: int, dilation: int, rounds_up: bool = False
) -> int:
    if stride < 1 or dilation < 1 or padding < 0:
        raise ValueError("stride and dilation must be positive, and padding not negative")
    span = dilation * (taps - 1) + 1
    room = size + 2 * padding - span + (stride - 1 if rounds_up else 0)
    if size == 0 or taps < 1 or room < 0:
        raise ValueError(
            f"a filter spanning {span} does not fit an input of {size} with padding {padding}"
        )
    starts_late = rounds_up and room // stride * stride >= size + padding
    return room // stride + (0 if starts_late else 1)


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
    _check_pairs(stride, padding, dilation)
    check_product(q, w_q, w_scale, bias, out_dtype)
    check_scale(scale, "scale", (1,) if scale.numel() == 1 else q.shape[:1], q)
    sizes = map(_output_size, q.shape[2:], w_q.shape[2:], stride, padding, dilation)
    return _image(q, (q.shape[0], w_q.shape[0], *sizes), out_dtype)


def _quantize_samples(x: Tensor, name: str) -> tuple[Tensor, Tensor]:
    _check_image(x, name)
    check_float(x.dtype, "x")
    return _image(x, x.shape, torch.int8), x.new_empty(x.shape[0], dtype=torch.float32)


def dequantize_samples(q: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    _check_image(q, "q")
    check_int8(q, "q")
    check_scale(scale, "scale", q.shape[:1], q)
    check_float(dtype, "dtype")
    return _image(q, q.shape, dtype)


def quantize_conv2d(
    x: Tensor,
    scale: Tensor | None,
    weight: Tensor,
    w_scale: Tensor | None,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    out_dtype: torch.dtype,
) -> tuple[Tensor, Tensor, Tensor]:
    left = _quantize_samples(x, "x") if scale is None else (x, scale)
    right = _quantize_samples(weight, "weight") if w_scale is None else (weight, w_scale)
    y = conv2d(*left, *right, bias, stride, padding, dilation, out_dtype)
    return (y, *left) if scale is None else (y, x.new_empty(0), scale.new_empty(0))


def _check_finish(
    y: Tensor,
    norm: Sequence[Tensor],
    residual: Tensor | None,
    residual_scale: Tensor | None,
    activation: str,
    out_scale: Tensor | None,
) -> None:
    """Checks the arguments of the steps after a convolution: norm, residual and activation."""
    if len(norm) not in (0, 2, 4):
        raise ValueError("norm must be [], [mean, variance] or [mean, variance, weight, bias]")
    for vector in norm:
        check_like(vector, "each tensor of norm", y.shape[1:2], norm[0].dtype, y)
        check_float(vector.dtype, "norm")
    if (residual_scale is not None) != (residual is not None and residual.dtype == torch.int8):
        raise ValueError("residual_scale must be given with an int8 residual, and only then")
    check_like(residual, "residual", y.shape, y.dtype if residual_scale is None else torch.int8, y)
    check_like(residual_scale, "residual_scale", (), torch.float32, y)
    check_like(out_scale, "out_scale", (), torch.float32, y)
    check_choice(activation, "activation", IMAGE_ACTIVATIONS)


def static_conv2d(
    q: Tensor,
    scale: Tensor,
    w_q: Tensor,
    w_scale: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    norm: Sequence[Tensor],
    eps: float,
    residual: Tensor | None,
    residual_scale: Tensor | None,
    activation: str,
    out_scale: Tensor,
) -> Tensor:
    check_like(scale, "scale", (), torch.float32, q)
    shape = conv2d(q, scale, w_q, w_scale, bias, stride, padding, dilation, torch.float32).shape
    y = _image(q, shape, torch.int8)
    _check_finish(y, norm, residual, residual_scale, activation, out_scale)
    return y


def finish_image(
    x: Tensor,
    bias: Tensor | None,
    norm: Sequence[Tensor],
    eps: float,
    residual: Tensor | None,
    residual_scale: Tensor | None,
    activation: str,
    out_scale: Tensor | None,
    keep: bool,
) -> tuple[Tensor, Tensor]:
    _check_image(x, "x")
    check_float(x.dtype, "x")
    if bias is not None:
        check_float(bias.dtype, "bias")
        check_like(bias, "bias", x.shape[1:2], bias.dtype, x)
    _check_finish(x, norm, residual, residual_scale, activation, out_scale)
    return _image(x, x.shape, x.dtype, keep), _image(x, x.shape, torch.int8, out_scale is not None)


def can_fuse_group_norm(x: Tensor, groups: int) -> bool:
    samples, channels, height, width = x.shape
    is_even = groups > 0 and channels % groups == 0 and channels % BATCH_NORM_CHANNELS == 0
    return is_even and channels * height * width > 0 and samples * channels <= 2**23


def group_norm_quantize(
    x: Tensor,
    shift: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    groups: int,
    eps: float,
    activation: str,
) -> tuple[Tensor, Tensor]:
    _check_image(x, "x")
    check_half(x)
    if not can_fuse_group_norm(x, groups):
        raise ValueError(
            f"x is {list(x.shape)}, but it needs pixels, and channels in multiples of "
            f"{BATCH_NORM_CHANNELS} and of its {groups} groups, at most 2^23 in all its samples; "
            "use torch's group_norm"
        )
    check_choice(activation, "activation", GROUP_NORM_ACTIVATIONS)
    check_like(shift, "shift", x.shape[:2], x.dtype, x)
    check_like(weight, "weight", x.shape[1:2], x.dtype, x)
    check_like(bias, "bias", x.shape[1:2], x.dtype, x)
    return _image(x, x.shape, torch.int8), x.new_empty(x.shape[:1], dtype=torch.float32)


def max_pool(
    x: Tensor,
    size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    ceil_mode: bool,
) -> Tensor:
    _check_image(x, "x")
    if x.dtype != torch.int8:
        check_float(x.dtype, "x, unless int8,")
    _check_pairs(size, stride, padding, dilation)
    if any(padding[i] > size[i] // 2 for i in (0, 1)):
        raise ValueError("padding must be at most half the window's size")
    sizes = map(_output_size, x.shape[2:], size, stride, padding, dilation, [ceil_mode] * 2)
    return _image(x, (*x.shape[:2], *sizes), x.dtype)


def _check_batch(x: Tensor, name: str) -> None:
    _check_image(x, name)
    if x.shape[1] % BATCH_NORM_CHANNELS or x.numel() <= x.shape[1]:
        raise ValueError(
            f"{name} is {list(x.shape)}, but its channels must be a multiple of "
            f"{BATCH_NORM_CHANNELS}, with more than one value in each; use torch's batch_norm"
        )
    check_float(x.dtype, name)


def batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float,
    eps: float,
    relu: bool,
    quantize: bool,
) -> tuple[Tensor, ...]:
    _check_batch(x, "x")
    if (weight is None) != (bias is None) or (running_mean is None) != (running_var is None):
        raise ValueError("weight and bias come together, as do running_mean and running_var")
    dtype = next(tensor.dtype for tensor in (weight, running_mean, x) if tensor is not None)
    names = ("weight", "bias", "running_mean", "running_var")
    for name, vector in zip(names, (weight, bias, running_mean, running_var), strict=True):
        check_like(vector, name, x.shape[1:2], dtype, x)
        if vector is not None and not vector.is_contiguous():
            raise ValueError(f"{name} must be contiguous")
    check_float(dtype, "the parameters")
    return (
        _image(x, x.shape, x.dtype),
        _image(x, x.shape, torch.int8),
        x.new_empty((2, x.shape[1]), dtype=torch.float32),
        x.new_empty(x.numel() // 8 if relu else 0, dtype=torch.uint8),
        _image(x, x.shape, torch.int8, quantize),
        x.new_empty(x.shape[0] if quantize else 0, dtype=torch.float32),
    )


def batch_norm_gradients(
    grad: Tensor,
    normalized: Tensor,
    saved: Tensor,
    mask: Tensor | None,
    parameter_dtype: torch.dtype,
    input_wanted: bool,
) -> tuple[Tensor, ...]:
    _check_batch(grad, "grad")
    check_like(normalized, "normalized", grad.shape, torch.int8, grad)
    check_like(saved, "saved", (2, grad.shape[1]), torch.float32, grad)
    check_like(mask, "mask", (grad.numel() // 8,), torch.uint8, grad)
    check_float(parameter_dtype, "parameter_dtype")
    vectors = (grad.new_empty(grad.shape[1], dtype=parameter_dtype) for _ in range(2))
    return _image(grad, grad.shape, grad.dtype, input_wanted), *vectors
