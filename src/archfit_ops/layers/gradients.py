"""Decides which gradients a layer must compute, and refuses the kinds that int8 cannot give."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from archfit_ops._compat.torch import (
    is_differentiated,
    is_exporting,
    is_in_forward_mode,
    is_in_func_transform,
    is_in_jit_trace,
)
from archfit_ops.operators.checks import FLOAT_DTYPES
from archfit_ops.operators.exported import no_gradient

# While compiling, torch 2.4 takes an autograd.Function's result to need no gradient, so earlier
# layers would get none. 2.11 is the earliest release that was seen to get it right.
_COMPILER_DROPS_REQUIRES_GRAD = torch.__version__ < "2.11"


def _may_misjudge_gradients() -> bool:
    return _COMPILER_DROPS_REQUIRES_GRAD and torch.compiler.is_compiling()


def may_get_gradients_later() -> bool:
    """Whether a graph is being recorded that needs no gradient yet, but may when it runs."""
    is_misjudged = _may_misjudge_gradients() and torch.is_grad_enabled()
    return is_misjudged or is_exporting() or is_in_jit_trace()


def with_gradient(function: type[torch.autograd.Function], *arguments: Any) -> Tensor:
    """Applies `function`. Its result needs a gradient if one of the arguments does."""
    result: Tensor = function.apply(*arguments)
    if _may_misjudge_gradients():
        sources = [each for each in arguments if isinstance(each, Tensor) and each.requires_grad]
        if sources:  # an empty sum is zero, and the compiler does see that it needs a gradient
            result = result + sources[-1].unsqueeze(0)[:0].sum()
    return result


def _refuse_to_differentiate(*tensors: Tensor | None) -> None:
    """Raises if any of the tensors is differentiated inside a `torch.func` transform.

    There, `requires_grad` can be false although a gradient is wanted.
    """
    if any(is_differentiated(tensor) for tensor in tensors if tensor is not None):
        raise RuntimeError(
            "int8 layers have no gradient inside torch.func's grad, vjp, jacrev or vmap; use "
            "backward() outside them, torch.no_grad(), or leave the layers in float with skip=..."
        )


def needs_gradient(x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None) -> bool:
    """Whether a layer must run its autograd.Function on these tensors.

    It never does during an export, since an exported program would drop the backward pass.
    """
    if not torch.is_grad_enabled() or is_exporting():
        return False
    if is_in_func_transform():
        _refuse_to_differentiate(x, weight, bias)
    return (
        x.requires_grad
        or (weight is not None and weight.requires_grad)
        or (bias is not None and bias.requires_grad)
    )


def without_gradient(result: Tensor, *sources: Tensor | None) -> Tensor:
    """Returns `result`, marked so that a recorded graph raises if it later needs its gradient."""
    if may_get_gradients_later():
        result = no_gradient(result, [source for source in sources if source is not None])
    return result


def refuse_unsupported(*tensors: Tensor | None) -> None:
    """Raises for a DTensor or a forward-mode tangent.

    The int8 operators have no sharding rules, and would silently drop a tangent.
    """
    for tensor in tensors:
        if tensor is None:
            continue
        if type(tensor).__name__ == "DTensor":  # compared by name, as its module is slow to import
            raise RuntimeError(
                "int8 layers do not support tensor parallelism (DTensor operands); use FSDP or "
                "DDP, or leave the sharded layers in float with skip=..."
            )
        if is_in_forward_mode() and forward_ad.unpack_dual(tensor).tangent is not None:
            raise RuntimeError(
                "int8 layers have no forward-mode derivative (jvp, jacfwd); "
                "leave them in float with skip=..."
            )


def saves_input(layer: nn.Module, x: Tensor, *parameters: Tensor | None) -> bool:
    """Whether a norm or ReLU should save its input in compact form. `x` may have any dtype."""
    is_possible = layer.training and x.dtype in FLOAT_DTYPES and not is_in_func_transform()
    return is_possible and needs_gradient(x, *parameters)


def wanted_gradients(ctx: Any, count: int) -> list[bool]:
    """Returns which of the first `count` arguments (the input, then parameters) need a gradient.

    Raises if the backward pass is itself being differentiated.
    """
    if not torch.compiler.is_compiling() and torch.is_grad_enabled():
        raise RuntimeError(
            "int8 layers have no second derivative (create_graph=True); "
            "leave them in float with skip=..."
        )
    return [ctx.needs_input_grad[0] or _may_misjudge_gradients(), *ctx.needs_input_grad[1:count]]


def only_wanted(gradients: Sequence[Tensor], wanted: Sequence[bool]) -> list[Tensor | None]:
    return [gradients[i] if wanted[i] else None for i in range(len(gradients))]
