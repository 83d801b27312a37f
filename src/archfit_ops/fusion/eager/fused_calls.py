"""Defines the functions that a rewritten `forward` calls.

Each one fuses if it can, and otherwise makes the calls that it replaced.
"""

from typing import Any

from torch import nn

from archfit_ops.fusion.eager import chains, children
from archfit_ops.layers.bypassing import may_fuse
from archfit_ops.operators.fakes import HALF_DTYPES


def activation_for(act: Any, first: Any, x: Any, /, *others: Any, **options: Any) -> str | None:
    """Returns the activation's name if it can be fused with these Linears on `x`, or else None."""
    if not (children.is_plain_tensor(x) and x.dtype in HALF_DTYPES and x.dim() > 0):
        return None
    for layer in first, *others:
        if not (isinstance(layer, nn.Module) and children.is_frozen_linear(layer)):
            return None
    return children.fusable_activation(act, options) if may_fuse() else None


def activated(act: Any, first: Any, x: Any, /, **options: Any) -> Any:
    if kind := activation_for(act, first, x, **options):
        return chains.activated(x, first, kind)
    return act(first(x), **options)


def mlp(down: Any, act: Any, first: Any, x: Any, /, **options: Any) -> Any:
    kind = activation_for(act, first, x, down, **options)
    y = chains.plain_mlp(x, first, kind, down) if kind else None
    return down(act(first(x), **options)) if y is None else y


def gated_mlp(down: Any, up: Any, act: Any, first: Any, x: Any, /, **options: Any) -> Any:
    kind = activation_for(act, first, x, up, down, **options)
    y = chains.gated_mlp(x, first, up, kind, down) if kind else None
    return down(act(first(x), **options) * up(x)) if y is None else y
