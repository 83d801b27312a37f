"""Compiles a copy of a `forward` that fuses activations with the frozen Linears around them."""

import functools
from collections.abc import Container
from copy import deepcopy
from dataclasses import dataclass
from types import BuiltinFunctionType, CodeType, FunctionType
from typing import Any

from torch import nn

from archfit_ops._compat.torch import CHILDREN_ATTRIBUTE, child_dict
from archfit_ops.fusion.eager import children, fused_calls
from archfit_ops.fusion.eager.expressions import ARGUMENT, FusableNames, Replacer
from archfit_ops.fusion.eager.sites import CONTAINERS, Site
from archfit_ops.layers.activations import activation_in_call
from archfit_ops.layers.forms import form_of
from archfit_ops.layers.linear import FROZEN_LINEARS
from archfit_ops.models.definitions import definition, edited_code

_READ_ALL_VARIABLES = {"locals", "vars"}


def _linears_in(child: Any) -> list[Any]:
    """Returns the frozen Linears in a container, or the child itself if it is one."""
    # While a pickle with a cycle is loading, a container may have no attributes yet.
    is_container = isinstance(child, CONTAINERS)
    layers = vars(child).get(CHILDREN_ATTRIBUTE, {}).values() if is_container else [child]
    return [layer for layer in layers if form_of(layer) in FROZEN_LINEARS]


@dataclass(frozen=True)
class RewrittenForward:
    original: CodeType
    code: CodeType
    sites: tuple[Site, ...]

    def instead_of(self, forward: Any) -> Any:
        """Returns the rewritten function, or `forward` itself if that has been patched since."""
        if getattr(forward, "__code__", None) is not self.original:
            return forward
        copy = FunctionType(
            self.code, forward.__globals__, None, forward.__defaults__, forward.__closure__
        )
        copy.__kwdefaults__ = {**(forward.__kwdefaults__ or {}), ARGUMENT: fused_calls}
        return copy


@functools.cache
def _rewritten(forward: Any, original: CodeType, fusable: FusableNames) -> RewrittenForward | None:
    found, replacer = definition(forward), Replacer(forward, fusable)
    if not found or hasattr(forward, "__wrapped__") or _READ_ALL_VARIABLES & {*original.co_names}:
        return None
    # A dry run finds out whether there is anything to replace, since compiling takes much longer.
    replacer.replace_in(deepcopy(found))
    code = replacer.sites and edited_code(forward, Replacer(forward, fusable).replace_in)
    return RewrittenForward(original, code, tuple(replacer.sites)) if code else None


def rewritten(module: nn.Module, siblings: Container[str]) -> RewrittenForward | None:
    """Returns the module's rewritten `forward`, or None if it has nothing to fuse.

    The Linears in `siblings` are left as they are: their results are computed in advance, and only
    their own calls collect them.
    """
    modules: dict[str, Any] = child_dict(module)
    layers = {name for name in modules if _linears_in(modules[name]) and name not in siblings}
    if not layers:
        return None
    containers = {name for name in layers if isinstance(modules[name], CONTAINERS)}
    activations = {name for name in modules if children.fusable_activation(modules[name])}
    activations |= {
        name
        for name, value in vars(module).items()
        if type(value) in (FunctionType, BuiltinFunctionType) and activation_in_call(value, {})
    }
    fusable = FusableNames(*map(frozenset, (layers - containers, containers, activations)))
    forward = type(module).forward
    return _rewritten(forward, forward.__code__, fusable)
