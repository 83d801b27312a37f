"""Defines the functions that a rewritten graph calls.

They read the layers' tensors on each call, and keep none.
"""

from typing import Any

import torch
from torch import Tensor

from archfit_ops._compat.torch import buffer_dict, conv_forward, tree_map_only
from archfit_ops.layers.conv import padded
from archfit_ops.layers.linear import operands, parameter
from archfit_ops.layers.quantize_inputs import compute_dtype
from archfit_ops.operators.checks import FLOAT_DTYPES
from archfit_ops.operators.functional import is_channels_last
from archfit_ops.operators.registration import ops

_static_conv2d = ops.static_conv2d.default
_conv2d = ops.conv2d.default
_finish_image = ops.finish_image.default
_max_pool = ops.max_pool.default


def call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    return module(*args, **kwargs)


def buffer(module: Any, name: str) -> Any:
    return buffer_dict(module)[name]


def _norm_arguments(norm: Any) -> tuple[list[Tensor], float]:
    if norm is None:
        return [], 0.0
    tensors = [buffer_dict(norm)["running_mean"], buffer_dict(norm)["running_var"]]
    if (weight := parameter(norm, "weight")) is not None:
        tensors += [weight, parameter(norm, "bias")]
    return tensors, norm.eps


def _output_shape(conv: Any, q: Tensor, padding: tuple[int, int]) -> tuple[int, ...]:
    height, width = (
        (q.shape[2 + i] + 2 * padding[i] - conv.dilation[i] * (conv.kernel_size[i] - 1) - 1)
        // conv.stride[i]
        for i in (0, 1)
    )
    return q.shape[0], conv.out_channels, height + 1, width + 1


def conv_to_int8(
    conv: Any,
    q: Tensor,
    scale: Tensor,
    norm: Any,
    residual: Tensor | None,
    residual_scale: Tensor | None,
    activation: str,
    out_scale: Tensor,
) -> Any:
    """Runs a convolution with its BatchNorm, residual and activation, from int8 to int8."""
    image, padding = padded(conv, q)
    after = residual, residual_scale, activation, out_scale
    # An addition may broadcast at this size although it did not at the calibration's.
    if residual is not None and residual.shape != _output_shape(conv, image, padding):
        return finish(conv_to_float(conv, q, scale), None, norm, *after, keep=False)[1]
    geometry = conv.stride, padding, conv.dilation
    return _static_conv2d(image, scale, *operands(conv), *geometry, *_norm_arguments(norm), *after)


def conv_to_float(conv: Any, q: Tensor, scale: Tensor) -> Any:
    q, padding = padded(conv, q)
    dtype = compute_dtype(q, conv.float_dtype)
    return _conv2d(q, scale, *operands(conv), conv.stride, padding, conv.dilation, dtype)


def conv_without_bias(conv: Any, x: Tensor) -> Any:
    """Runs a float convolution without its bias, which torch would add in a separate pass."""
    return conv_forward(conv, x.contiguous(memory_format=torch.channels_last), conv.weight, None)


def finish(
    x: Tensor,
    bias: Tensor | None,
    norm: Any,
    residual: Any,
    residual_scale: Tensor | None,
    activation: str,
    out_scale: Tensor | None,
    keep: bool,
) -> Any:
    """Applies a bias, BatchNorm, residual and activation to a float image.

    Returns the float result, which is valid if `keep` is set, and the int8 result, which is valid
    if `out_scale` is given.
    """
    if residual_scale is not None and residual.shape != x.shape:
        residual, residual_scale = (residual * residual_scale).to(x.dtype), None
    if residual is not None and residual_scale is None and not _is_like(residual, x):
        x = finish(x, bias, norm, None, None, "identity", None, keep=True)[0] + residual
        bias = norm = residual = None
    arguments = *_norm_arguments(norm), residual, residual_scale, activation, out_scale
    return _finish_image(x, bias, *arguments, keep)


def _is_like(value: Any, x: Tensor) -> bool:
    return isinstance(value, Tensor) and value.shape == x.shape and value.dtype == x.dtype


def quantize(x: Tensor, scale: Tensor) -> Any:
    x = x if x.is_floating_point() else x.float()  # x may be a mask that is joined to an image
    return _finish_image(x, None, [], 0.0, None, None, "identity", scale, False)[1]


def max_pool(x: Tensor, *window: Any) -> Any:
    if (x.dtype == torch.int8 and x.dim() == 4) or (
        x.dtype in FLOAT_DTYPES and is_channels_last(x)
    ):
        return _max_pool(x, *window)
    return torch.max_pool2d(x, *window)


def usual_layout_is_channels_last(x: Tensor, conv: Any) -> bool:
    return bool(conv.channels_last) or is_channels_last(x)


def in_usual_layout(values: Any, channels_last: bool) -> Any:
    """Returns the values in the layout that torch would give, which a later `.view` relies on."""
    if channels_last:
        return values
    return tree_map_only(Tensor, lambda x: x.contiguous() if is_channels_last(x) else x, values)


def peaks_of(x: Any) -> Tensor | None:
    """Returns each sample's largest magnitude, which is not finite if one of its values is not."""
    if not (isinstance(x, Tensor) and x.is_floating_point()):
        return None
    if x.dim() < 2:
        return x.abs().reshape(-1)
    peaks: Tensor = torch.linalg.vector_norm(x, torch.inf, dim=tuple(range(1, x.dim())))
    return peaks


def with_nan_restored(values: Any, peaks: list[Tensor | None]) -> Any:
    """Sets a sample's results to NaN if one of its peaks, taken before int8, is not finite.

    If a result and the peaks differ in their first dimension, the sample's part of the result is
    unknown, so all of it becomes NaN.
    """

    def restored(y: Tensor) -> Tensor:
        if not y.is_floating_point():
            return y
        marks = None
        for each in peaks:
            if each is not None:
                is_by_sample = y.dim() > 0 and y.shape[0] == each.shape[0]
                mark = each - each  # torch 2.11's Inductor would fold `each * 0` to zeros
                mark = mark.reshape([-1] + [1] * (y.dim() - 1)) if is_by_sample else mark.sum()
                marks = mark if marks is None else marks + mark
        return y if marks is None else y + marks.to(y.dtype)

    return (
        restored(values) if isinstance(values, Tensor) else tree_map_only(Tensor, restored, values)
    )
