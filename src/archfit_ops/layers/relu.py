from typing import Any

import torch
from torch import Tensor, nn

from archfit_ops._operators import ops
from archfit_ops.functional import is_channels_last
from archfit_ops.layers.gradients import saves_input, wanted_gradients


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


def _memory_order(x: Tensor) -> list[int] | None:
    """The dimensions, outermost first, so that the result keeps the layout that torch gives it."""
    if x.is_contiguous():
        return list(range(x.dim()))
    if is_channels_last(x):
        return [0, 2, 3, 1]
    # Symbolic strides cannot be sorted; there the compiler picks what to keep.
    return (
        None
        if torch.compiler.is_compiling()
        else sorted(range(x.dim()), key=x.stride, reverse=True)
    )


class BitReLU(nn.ReLU):
    """In training, keeps one bit an element for the backward pass."""

    def forward(self, input: Tensor) -> Tensor:
        order = _memory_order(input) if saves_input(self, input) else None
        if order is None:
            return super().forward(input)
        y: Tensor = _ReLU.apply(input.permute(order))
        y = y.permute([order.index(dim) for dim in range(len(order))])
        return input.copy_(y) if self.inplace else y
