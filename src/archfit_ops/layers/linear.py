from typing import Any

import torch
from torch import Tensor, nn

from archfit_ops._fakes import MAX_DEPTH
from archfit_ops.functional import dequantize_int8, int8_linear, quantize_int8
from archfit_ops.layers import weights
from archfit_ops.layers.gradients import needs_gradient, refuse_forward_mode, wanted_gradients
from archfit_ops.layers.quantize_inputs import compute_dtype


def _int8_grad_input(grad: Tensor, weight: Tensor) -> Tensor:
    return int8_linear(
        *quantize_int8(grad, "row"), *quantize_int8(weight.T, "row"), None, grad.dtype
    )


def _int8_grad_weight(grad: Tensor, q: Tensor, scale: Tensor) -> Tensor:
    # The sum runs over rows, so their scales must go inside it, into the gradient.
    scaled, one = grad * scale.unsqueeze(-1), scale.new_ones(())
    parts = [
        int8_linear(*quantize_int8(g.T, "row"), x.T, one, None, torch.float32)
        for g, x in zip(scaled.split(MAX_DEPTH), q.split(MAX_DEPTH))  # noqa: B905
    ]
    return sum(parts[1:], parts[0])


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        dtype: torch.dtype,
        cached: bool,
        int8_backward: bool,
    ) -> Tensor:
        q, scale = quantize_int8(x, "row")
        ctx.save_for_backward(weight, *((q, scale) if weight.requires_grad else ()))
        ctx.int8_backward = int8_backward
        return weights.linear(cached, q, scale, weight, bias, dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight, *saved = ctx.saved_tensors
        rows, wanted = grad.reshape(-1, grad.shape[-1]), wanted_gradients(ctx, 3)
        grad_x = grad_weight = None
        if wanted[0]:
            in_int8 = ctx.int8_backward and weight.shape[0] <= MAX_DEPTH
            grad_x = _int8_grad_input(grad, weight) if in_int8 else grad @ weight.to(grad.dtype)
        if wanted[1]:
            weights.about_to_change(weight)
            q, scale = saved[0].reshape(-1, weight.shape[1]), saved[1].reshape(-1)
            if ctx.int8_backward:
                grad_weight = _int8_grad_weight(rows, q, scale)
            else:
                grad_weight = rows.T @ dequantize_int8(q, scale, grad.dtype)
        return (
            grad_x,
            grad_weight,
            rows.sum(0) if wanted[2] else None,
            None,
            None,
            None,
        )


class Int8Linear(weights.CachesWeight, nn.Linear):
    """Multiplies in int8, and keeps its input as int8 for the backward pass."""

    int8_backward = False

    def forward(self, input: Tensor) -> Tensor:
        weight, bias, dtype, cached = (
            self.weight,
            self.bias,
            compute_dtype(input),
            self._may_cache(),
        )
        refuse_forward_mode(input, weight, bias)
        if needs_gradient(input, weight, bias):
            y: Tensor = _Linear.apply(input, weight, bias, dtype, cached, self.int8_backward)
            return y
        return weights.linear(cached, *quantize_int8(input, "row"), weight, bias, dtype)
