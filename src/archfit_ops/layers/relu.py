"""The converted `nn.ReLU`, which in training saves one bit an element for the backward pass."""

from typing import Any

import torch
from torch import Tensor

from archfit_ops._compat.torch import is_view
from archfit_ops.layers.forms import Form, own_forward
from archfit_ops.layers.gradients import saves_input, wanted_gradients, with_gradient
from archfit_ops.layers.scope import scope
from archfit_ops.operators.functional import is_channels_last
from archfit_ops.operators.registration import ops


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


def _may_overwrite(x: Tensor) -> bool:
    """Whether the in-place kernel may write to `x`.

    For a leaf or a view, autograd might refuse the write after the values are already gone.
    """
    return not (x.is_leaf or is_view(x)) and (x.is_contiguous() or is_channels_last(x))


def _memory_order(x: Tensor) -> list[int] | None:
    """Returns `x`'s dimensions in memory order, outermost first, or None if that is unknown.

    Permuting by it lets the result keep the layout that torch would give.
    """
    if x.is_contiguous():
        return list(range(x.dim()))
    if is_channels_last(x):
        return [0, 2, 3, 1]
    # Symbolic strides cannot be sorted, so compiled code uses torch's ReLU and chooses what to
    # save.
    return (
        None
        if torch.compiler.is_compiling()
        else sorted(range(x.dim()), key=x.stride, reverse=True)
    )


def _relu(layer: Any, input: Tensor) -> Tensor:
    is_eager = not torch.compiler.is_compiling()
    if is_eager and input is scope.rectified:
        scope.rectified = None
        return input
    saves = saves_input(layer, input)
    if saves and layer.inplace and is_eager and _may_overwrite(input):
        ops._relu_layer.default(input)
        return input
    if (order := _memory_order(input) if saves else None) is None:
        return own_forward(layer, input)
    y = with_gradient(_ReLU, input.permute(order))
    y = y.permute([order.index(dim) for dim in range(len(order))])
    return input.copy_(y) if layer.inplace else y


BIT_RELU = Form("one-bit ReLU", {"forward": _relu})
