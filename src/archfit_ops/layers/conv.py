"""The forward and backward passes of converted and frozen `nn.Conv2d` layers."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from archfit_ops._compat.torch import (
    is_in_func_transform,
    padding_of_each_side,
    without_python_wrapper,
)
from archfit_ops.layers.forms import Form
from archfit_ops.layers.frozen import FrozenForm, int8_weight
from archfit_ops.layers.gradients import (
    needs_gradient,
    only_wanted,
    refuse_unsupported,
    wanted_gradients,
    with_gradient,
    without_gradient,
)
from archfit_ops.layers.linear import parameter
from archfit_ops.layers.quantize_inputs import (
    compute_dtype,
    dequantize_samples,
    dequantize_weight,
    quantize_samples,
    quantize_weight,
)
from archfit_ops.layers.scope import scope
from archfit_ops.operators.build import BUILD
from archfit_ops.operators.functional import int8_conv2d, is_channels_last
from archfit_ops.operators.registration import ops

Geometry = tuple[Any, Any, Any]  # stride, padding, dilation

_quantize_conv2d = without_python_wrapper(ops.quantize_conv2d.default)
_conv2d_layer = without_python_wrapper(ops._conv2d_layer.default)
_USES_OWN_QUANTIZER = BUILD["optimized_int"] or not BUILD["cuda"]


def _convolve(
    q: Tensor,
    scale: Tensor,
    weight: Tensor,
    w_scale: Tensor | None,
    bias: Tensor | None,
    geometry: Geometry,
    dtype: torch.dtype,
) -> Tensor:
    """Convolves an int8 input. The weight is quantized first, unless it comes with a scale."""
    w_q, w_scale = quantize_weight(weight) if w_scale is None else (weight, w_scale)
    return int8_conv2d(q, scale, w_q, w_scale, bias, *geometry, dtype)


class _Conv2d(torch.autograd.Function):
    """The convolution's autograd function for compiled code, frozen layers and unusual padding.

    Other calls use the one in autograd.cpp.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        w_scale: Tensor | None,
        geometry: Geometry,
        dtype: torch.dtype,
    ) -> Tensor:
        q, scale = quantize_samples(x)
        ctx.save_for_backward(weight, w_scale, *((q, scale) if weight.requires_grad else ()))
        ctx.geometry, ctx.shape = geometry, x.shape
        return _convolve(q, scale, weight, w_scale, bias, geometry, dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (weight, w_scale, *saved), wanted = ctx.saved_tensors, wanted_gradients(ctx, 3)
        if saved:
            x = dequantize_samples(saved[0], saved[1], grad.dtype)
        else:  # only the weight's gradient reads the input's values
            batch, channels, height, width = ctx.shape
            x = grad.new_empty((batch, height, width, channels)).permute(0, 3, 1, 2)
        if w_scale is not None:
            weight = dequantize_weight(weight, w_scale, grad.dtype)
        gradients = ops.conv2d_backward(grad, x, weight.to(grad.dtype), *ctx.geometry, wanted)
        return *only_wanted(gradients, wanted), None, None, None


class _PadFromEdges(torch.autograd.Function):
    """Pads by reflection or replication, and saves only the input's shape for the backward pass.

    torch's own padding saves the whole input.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, sides: list[int], mode: str) -> Tensor:
        ctx.shape, ctx.sides, ctx.mode = x.shape, sides, mode
        return functional.pad(x, sides, mode)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        arguments = grad.contiguous(), grad.new_empty(ctx.shape), ctx.sides
        if ctx.mode == "reflect":
            return torch.ops.aten.reflection_pad2d_backward(*arguments), None, None
        return torch.ops.aten.replication_pad2d_backward(*arguments), None, None


def padded(layer: nn.Conv2d, x: Tensor) -> tuple[Tensor, tuple[int, int]]:
    """Returns the input, and the padding that the kernel must still apply.

    The kernel pads only evenly and with zeros, so any other padding is applied here.
    """
    left, right, top, bottom = padding_of_each_side(layer)
    if layer.padding_mode == "zeros" and left == right and top == bottom:
        return x, (top, left)
    mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
    if mode in ("reflect", "replicate") and needs_gradient(x):
        return with_gradient(_PadFromEdges, x, [left, right, top, bottom], mode), (0, 0)
    return functional.pad(x, (left, right, top, bottom), mode), (0, 0)


def _prequantized_input(layer: nn.Conv2d, x: Tensor) -> tuple[Tensor | None, Tensor | None]:
    """Returns `x`'s integers and scales if a BatchNorm has just computed them, or two Nones."""
    handed = scope.prequantized
    if handed is None or handed.reader is not layer or handed.source is not x:
        return None, None
    scope.prequantized = None
    return handed.q, handed.scale


def _forward(layer: Any, input: Tensor, weight: Tensor, w_scale: Tensor | None) -> Tensor:
    if input.dim() != 4:
        if input.dim() == 3:
            return _forward(layer, input.unsqueeze(0), weight, w_scale).squeeze(0)
        raise ValueError(f"the input must be [N, C, H, W] or [C, H, W], not {list(input.shape)}")
    bias, dtype = parameter(layer, "bias"), compute_dtype(input)
    refuse_unsupported(input, weight, bias)
    x, padding = padded(layer, input)
    geometry = (layer.stride, padding, layer.dilation)
    # One operator call takes less host time than quantizing and convolving separately.
    in_one_call = _USES_OWN_QUANTIZER and not torch.compiler.is_compiling()
    if in_one_call and w_scale is None and x is input and not is_in_func_transform():
        y: Tensor = _conv2d_layer(x, *_prequantized_input(layer, x), weight, bias, *geometry, dtype)
        return y
    if needs_gradient(x, weight, bias):
        # torch 2.11's compiler fails if it learns a dynamic size only inside a Function.
        if x.shape[1] != weight.shape[1]:
            raise ValueError(f"the input has {x.shape[1]} channels, not {weight.shape[1]}")
        y = with_gradient(_Conv2d, x, weight, bias, w_scale, geometry, dtype)
    else:
        if in_one_call:
            y = _quantize_conv2d(x, None, weight, w_scale, bias, *geometry, dtype)[0]
        else:
            y = _convolve(*quantize_samples(x), weight, w_scale, bias, geometry, dtype)
        y = without_gradient(y, x, weight, bias)
    # The result gets the layout that torch would give it, which a later `.view` may rely on.
    channels_last = is_channels_last(input) or (
        is_channels_last(weight) if w_scale is None else layer.channels_last
    )
    return y if channels_last else y.contiguous()


def _int8_conv2d(layer: Any, input: Tensor) -> Tensor:
    return _forward(layer, input, parameter(layer, "weight"), None)


def _frozen_conv2d(layer: Any, input: Tensor) -> Tensor:
    w_q, w_scale = int8_weight(layer)
    return _forward(layer, input, w_q, w_scale.view(-1))


# A converted layer keeps its input as int8 if its weight needs a gradient. A frozen one keeps none.
INT8_CONV2D = Form("int8 Conv2d", {"forward": _int8_conv2d})
FROZEN_CONV2D = FrozenForm("frozen Conv2d", _frozen_conv2d)
