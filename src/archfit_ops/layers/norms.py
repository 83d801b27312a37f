"""Converted norms, which compute in floating point but save their input as int8 in training.

LayerNorm and RMSNorm rotate each row before they quantize it. Otherwise, an outlier channel would
leave the other channels too few integer steps.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from archfit_ops._compat.torch import buffer_dict
from archfit_ops.layers.forms import Form, own_forward
from archfit_ops.layers.fused_batch_norm import fused_batch_norm, suits_fused_kernels
from archfit_ops.layers.gradients import only_wanted, saves_input, wanted_gradients, with_gradient
from archfit_ops.layers.linear import parameter
from archfit_ops.layers.quantize_inputs import dequantize_samples, quantize_samples
from archfit_ops.operators.functional import dequantize_int8, is_channels_last, quantize_int8
from archfit_ops.operators.registration import ops

Gradients = tuple[Tensor | None, ...]

# Early torch releases take RMSNorm's default eps from the input's dtype, and later ones from
# float32.
_small = torch.tensor([0.01], dtype=torch.bfloat16, device="cpu")
_DEFAULT_EPS_FOLLOWS_DTYPE = functional.rms_norm(_small, [1]).item() < 0.5


def rms_norm_eps(eps: float | None, x: Tensor) -> float:
    default = torch.finfo(x.dtype if _DEFAULT_EPS_FOLLOWS_DTYPE else torch.float32).eps
    return default if eps is None else eps


def _in_forward_dtype(parameter: Tensor | None, grad: Tensor) -> Tensor | None:
    """Returns the parameter as the forward pass used it, which under autocast may be in float32."""
    return parameter.float() if parameter is not None and grad.dtype == torch.float32 else parameter


class _LayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, shape: Any, eps: float
    ) -> Tensor:
        y, mean, rstd = torch.native_layer_norm(x, shape, weight, bias, eps)
        # A large mean would use up the int8 range, so it is subtracted before quantizing. The part
        # of it that rounding to `x.dtype` leaves in the input is saved as the new mean.
        removed = mean.to(x.dtype)
        saved = quantize_int8((x - removed).flatten(-len(shape)), "row", rotate=True)
        ctx.save_for_backward(*saved, mean - removed, rstd, weight, bias)
        ctx.shape = shape
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        q, scale, mean, rstd, weight, bias = ctx.saved_tensors
        x, wanted = (
            dequantize_int8(q, scale, grad.dtype, rotate=True).view(grad.shape),
            wanted_gradients(ctx, 3),
        )
        parameters = _in_forward_dtype(weight, grad), _in_forward_dtype(bias, grad)
        gradients = ops.layer_norm_backward(grad, x, ctx.shape, mean, rstd, *parameters, wanted)
        return *only_wanted(gradients, wanted), None, None


def _layer_norm(layer: Any, input: Tensor) -> Tensor:
    if not saves_input(layer, input, layer.weight, layer.bias):
        return own_forward(layer, input)
    return with_gradient(
        _LayerNorm, input, layer.weight, layer.bias, layer.normalized_shape, layer.eps
    )


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, shape: Any, eps: float) -> Tensor:
        rows = x.flatten(-len(shape))
        length = torch.linalg.vector_norm(rows, dim=-1, dtype=torch.float32)
        rstd = (length.square() / math.prod(shape) + eps).rsqrt()
        ctx.save_for_backward(*quantize_int8(rows, "row", rotate=True), rstd, weight)
        ctx.shape = shape
        return functional.rms_norm(x, shape, weight, eps)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        q, scale, rstd, weight = ctx.saved_tensors
        x, wanted = (
            dequantize_int8(q, scale, grad.dtype, rotate=True).view(grad.shape),
            wanted_gradients(ctx, 2),
        )
        gradients = ops.rms_norm_backward(grad, x, ctx.shape, rstd, weight, wanted)
        return *only_wanted(gradients, wanted), None, None


def _rms_norm(layer: Any, x: Tensor) -> Tensor:
    if not saves_input(layer, x, layer.weight):
        return own_forward(layer, x)
    eps = rms_norm_eps(layer.eps, x)
    return with_gradient(_RMSNorm, x, layer.weight, layer.normalized_shape, eps)


class _BatchNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        momentum: float,
        eps: float,
    ) -> Tensor:
        y, mean, rstd = torch.native_batch_norm(
            x, weight, bias, running_mean, running_var, True, momentum, eps
        )
        ctx.channels_last, ctx.eps = is_channels_last(x), eps
        # The input is saved normalized, because its channels may differ too much to share a scale.
        normalized = torch.addcmul((-mean.float() * rstd)[:, None, None], x, rstd[:, None, None])
        ctx.save_for_backward(*quantize_samples(normalized, ctx.channels_last), rstd, weight)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        q, scale, rstd, weight = ctx.saved_tensors
        x = dequantize_samples(q, scale, grad.dtype, ctx.channels_last)
        wanted = wanted_gradients(ctx, 3)
        # The saved x has mean 0 and variance 1, so the factor `rstd` moves into the weight.
        statistics = torch.zeros_like(rstd), torch.ones_like(rstd)
        gain = rstd if weight is None else rstd * weight
        gradients = ops.batch_norm_backward(grad, x, *statistics, gain, ctx.eps, wanted)
        return *only_wanted(gradients, wanted), None, None, None, None


def _batch_norm(layer: Any, input: Tensor) -> Tensor:
    weight, bias = parameter(layer, "weight"), parameter(layer, "bias")
    # An input that is empty, too small or not 4-D gets torch's own answer or error.
    is_regular = input.dim() == 4 and input.numel() > input.shape[1]
    if not (is_regular and saves_input(layer, input, weight, bias)):
        return own_forward(layer, input)
    momentum, buffers = layer.momentum, buffer_dict(layer)
    statistics = buffers["running_mean"], buffers["running_var"]
    if not layer.track_running_stats:
        statistics = (None, None)
    elif (batches := buffers["num_batches_tracked"]) is not None:
        batches.add_(1)
        momentum = 1 / float(batches) if momentum is None else momentum
    settings = *statistics, momentum or 0.0, layer.eps
    if suits_fused_kernels(input, weight, bias, *statistics):
        return fused_batch_norm(layer, input, weight, bias, *settings)
    return with_gradient(_BatchNorm, input, weight, bias, *settings)


INT8_LAYER_NORM = Form("int8 LayerNorm", {"forward": _layer_norm})
INT8_RMS_NORM = Form("int8 RMSNorm", {"forward": _rms_norm})
INT8_BATCH_NORM = Form("int8 BatchNorm2d", {"forward": _batch_norm})
