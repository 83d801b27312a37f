from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from archfit_ops._operators import ops
from archfit_ops.functional import is_channels_last
from archfit_ops.layers import weights
from archfit_ops.layers.gradients import (
    needs_gradient,
    only_wanted,
    refuse_forward_mode,
    wanted_gradients,
)
from archfit_ops.layers.quantize_inputs import compute_dtype, dequantize_samples, quantize_samples


class _Conv2d(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        geometry: tuple[Any, ...],
        dtype: torch.dtype,
        cached: bool,
    ) -> Tensor:
        q, scale = quantize_samples(x)
        ctx.save_for_backward(q, scale, weight)
        ctx.geometry = geometry
        return weights.conv2d(cached, q, scale, weight, bias, *geometry, dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, scale, weight = ctx.saved_tensors
        x, wanted = dequantize_samples(q, scale, grad.dtype), wanted_gradients(ctx, 3)
        if wanted[1]:
            weights.about_to_change(weight)
        gradients = ops.conv2d_backward(grad, x, weight.to(grad.dtype), *ctx.geometry, wanted)
        return *only_wanted(gradients, wanted), None, None, None


class Int8Conv2d(weights.CachesWeight, nn.Conv2d):
    """Convolves in int8, and keeps its input as int8 for the backward pass."""

    def forward(self, input: Tensor) -> Tensor:
        if input.dim() == 3:
            return self.forward(input.unsqueeze(0)).squeeze(0)
        if input.dim() != 4:
            raise ValueError(
                f"the input must be [N, C, H, W] or [C, H, W], not {list(input.shape)}"
            )
        weight, bias, dtype, cached = (
            self.weight,
            self.bias,
            compute_dtype(input),
            self._may_cache(),
        )
        refuse_forward_mode(input, weight, bias)
        x, padding = self._padded(input)
        geometry = (self.stride, padding, self.dilation)
        y: Tensor
        if needs_gradient(x, weight, bias):
            y = _Conv2d.apply(x, weight, bias, geometry, dtype, cached)
        else:
            y = weights.conv2d(cached, *quantize_samples(x), weight, bias, *geometry, dtype)
        # The layout that torch would give, which a later `.view` relies on.
        return y if is_channels_last(input) or is_channels_last(weight) else y.contiguous()

    def _padded(self, x: Tensor) -> tuple[Tensor, tuple[int, int]]:
        """The kernel pads evenly and with zeros; any other padding is applied here."""
        left, right, top, bottom = self._reversed_padding_repeated_twice
        if self.padding_mode == "zeros" and left == right and top == bottom:
            return x, (top, left)
        mode = "constant" if self.padding_mode == "zeros" else self.padding_mode
        return functional.pad(x, (left, right, top, bottom), mode), (0, 0)
