from typing import Any

import torch
from torch import Tensor, nn

from archfit_ops._operators import ops
from archfit_ops.functional import is_channels_last
from archfit_ops.layers.gradients import needs_gradient, wanted_gradients


class _ReLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Any:
        y, mask = ops.relu(x)
        ctx.save_for_backward(mask)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (wanted,) = wanted_gradients(ctx, 1)
        return ops.relu_backward(grad, ctx.saved_tensors[0]) if wanted else None


class BitReLU(nn.ReLU):
    """In training, keeps one bit an element for the backward pass."""

    def forward(self, input: Tensor) -> Tensor:
        if not (self.training and needs_gradient(input)):
            return super().forward(input)
        y: Tensor
        if is_channels_last(input):
            y = _ReLU.apply(input.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
        else:
            y = _ReLU.apply(input)
        return input.copy_(y) if self.inplace else y
