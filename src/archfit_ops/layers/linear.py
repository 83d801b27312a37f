"""The forward and backward passes of converted and frozen `nn.Linear` and `Conv1D` layers."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from archfit_ops._compat.torch import is_eager_inference, parameter_dict, without_python_wrapper
from archfit_ops._reference import ROTATION_BLOCK
from archfit_ops.layers.forms import Form
from archfit_ops.layers.frozen import FrozenForm, int8_weight
from archfit_ops.layers.gradients import (
    needs_gradient,
    refuse_unsupported,
    wanted_gradients,
    with_gradient,
    without_gradient,
)
from archfit_ops.layers.quantize_inputs import compute_dtype, quantize_weight
from archfit_ops.layers.scope import scope
from archfit_ops.operators.checks import MAX_DEPTH
from archfit_ops.operators.functional import dequantize_int8, int8_linear, quantize_int8
from archfit_ops.operators.registration import ops

_quantize_columns: Callable[..., tuple[Tensor, Tensor]] = ops.quantize_columns.default
_quantize_linear = without_python_wrapper(ops.quantize_linear.default)
_MOST_ROWS = MAX_DEPTH // ROTATION_BLOCK * ROTATION_BLOCK
_TORCH_LAYERS = (nn.Linear, nn.Conv2d, nn.LayerNorm, nn.BatchNorm2d)


# Gradients have large outliers, so both backward products rotate the dimension that they sum over.
def _rotated_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """Pads, rotates and quantizes the rows of `x`, as `quantize_columns` would for `x.T`."""
    padding = -x.shape[-1] % ROTATION_BLOCK
    return quantize_int8(functional.pad(x, (0, padding)) if padding else x, "row", rotate=True)


def _int8_grad_input(grad: Tensor, weight: Tensor) -> Tensor:
    is_transposed = weight.T.is_contiguous()
    w_q, w_scale = _rotated_rows(weight.T) if is_transposed else _quantize_columns(weight, None)
    return int8_linear(*_rotated_rows(grad), w_q, w_scale, None, grad.dtype)


def _quantized_columns(x: Tensor) -> list[Tensor]:
    """Returns `q` and `scale` for each run of rows that one int32 sum can hold."""
    rows = x.reshape(-1, x.shape[-1])
    runs = rows.split(_MOST_ROWS) if len(rows) > _MOST_ROWS else [rows]
    return [tensor for run in runs for tensor in _quantize_columns(run, None)]


def _int8_grad_weight(grad: Tensor, saved: list[Tensor], dtype: torch.dtype) -> Tensor:
    left = _quantized_columns(grad)
    if len(left) == 2:
        return int8_linear(left[0], left[1], saved[0], saved[1], None, dtype)
    runs = zip(left[::2], left[1::2], saved[::2], saved[1::2], strict=True)
    return torch.stack([int8_linear(*run, None, torch.float32) for run in runs]).sum(0)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        dtype: torch.dtype,
        rotate: bool,
        int8_backward: bool,
    ) -> Tensor:
        q, scale = quantize_int8(x, "row", rotate=rotate)
        saved = []
        if weight.requires_grad:
            saved = _quantized_columns(x) if int8_backward else [q, scale]
        ctx.save_for_backward(weight, *saved)
        ctx.rotate, ctx.int8_backward = rotate, int8_backward
        return int8_linear(q, scale, *quantize_weight(weight, rotate), bias, dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight, *saved = ctx.saved_tensors
        rows, wanted = grad.reshape(-1, grad.shape[-1]), wanted_gradients(ctx, 3)
        grad_x = grad_weight = None
        if wanted[0]:
            in_int8 = ctx.int8_backward and weight.shape[0] <= _MOST_ROWS
            grad_x = _int8_grad_input(grad, weight) if in_int8 else grad @ weight.to(grad.dtype)
        if wanted[1] and ctx.int8_backward:
            grad_weight = _int8_grad_weight(rows, saved, weight.dtype)
        elif wanted[1]:
            q, scale = saved[0].reshape(-1, weight.shape[1]), saved[1].reshape(-1)
            grad_weight = rows.T @ dequantize_int8(q, scale, grad.dtype, rotate=ctx.rotate)
        return grad_x, grad_weight, rows.sum(0) if wanted[2] else None, None, None, None


def converted_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, rotate: bool, int8_backward: bool
) -> Tensor:
    """Computes a converted Linear's output from its float weight.

    The weight is quantized on every call, since a cache could not notice every change to it.
    """
    refuse_unsupported(x, weight, bias)
    dtype = compute_dtype(x)
    if needs_gradient(x, weight, bias):
        return with_gradient(_Linear, x, weight, bias, dtype, rotate, int8_backward)
    operands = *quantize_int8(x, "row", rotate=rotate), *quantize_weight(weight, rotate)
    return without_gradient(int8_linear(*operands, bias, dtype), x, weight, bias)


def _int8_linear(layer: Any, input: Tensor) -> Tensor:
    return converted_linear(input, layer.weight, layer.bias, layer.rotate, layer.int8_backward)


def _int8_conv1d(layer: Any, x: Tensor) -> Tensor:
    return converted_linear(x, layer.weight.T, layer.bias, layer.rotate, layer.int8_backward)


class _FrozenLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        bias: Tensor | None,
        w_q: Tensor,
        w_scale: Tensor,
        dtype: torch.dtype,
        rotate: bool,
    ) -> Tensor:
        ctx.save_for_backward(w_q, w_scale)
        ctx.rotate = rotate
        return int8_linear(*quantize_int8(x, "row", rotate=rotate), w_q, w_scale, bias, dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (w_q, w_scale), wanted = ctx.saved_tensors, wanted_gradients(ctx, 2)
        grad_x = grad_bias = None
        if wanted[0]:
            grad_x = grad @ dequantize_int8(w_q, w_scale, grad.dtype, rotate=ctx.rotate)
        if wanted[1]:
            grad_bias = grad.reshape(-1, grad.shape[-1]).sum(0)
        return grad_x, grad_bias, None, None, None, None


def parameter(module: nn.Module, name: str) -> Any:
    """Returns `getattr(module, name)`, a microsecond faster for torch's own layers.

    Other classes take the usual route, since they may compute the attribute.
    """
    parameters = parameter_dict(module) if type(module) in _TORCH_LAYERS else {}
    return parameters[name] if name in parameters else getattr(module, name)


def operands(layer: Any) -> tuple[Tensor, Tensor, Tensor | None]:
    """Returns a frozen layer's int8 weight, scale and bias."""
    w_q, w_scale = int8_weight(layer)
    return w_q, w_scale, parameter(layer, "bias")


def unfused_linear(layer: Any, x: Tensor) -> Tensor:
    """Quantizes and multiplies in one operator call, to keep host time down."""
    y: Tensor = _quantize_linear(x, *operands(layer), layer.rotate)
    return y


def _frozen_product(layer: Any, x: Tensor) -> Tensor:
    if is_eager_inference() and type(x) is Tensor:
        step = scope.steps.get(layer)
        return step(x) if step else unfused_linear(layer, x)
    w_q, w_scale, bias = operands(layer)
    refuse_unsupported(x, bias)
    dtype = compute_dtype(x)
    if needs_gradient(x, bias):
        return with_gradient(_FrozenLinear, x, bias, w_q, w_scale.view(-1), dtype, layer.rotate)
    y = int8_linear(*quantize_int8(x, "row", rotate=layer.rotate), w_q, w_scale, bias, dtype)
    return without_gradient(y, x, bias)


def _frozen_linear(layer: Any, input: Tensor) -> Tensor:
    return _frozen_product(layer, input)


# A converted layer keeps its input as int8 for the backward pass, and a frozen one keeps none.
# transformers' `Conv1D`, which GPT-2 uses, is a Linear whose weight is `[K, N]`.
INT8_LINEAR = Form("int8 Linear", {"forward": _int8_linear})
INT8_CONV1D = Form("int8 Conv1D", {"forward": _int8_conv1d})
FROZEN_LINEAR = FrozenForm("frozen Linear", _frozen_linear)
FROZEN_CONV1D = FrozenForm("frozen Conv1D", _frozen_product, transposed=True)
FROZEN_LINEARS = (FROZEN_LINEAR, FROZEN_CONV1D)
