"""A copy of a `forward` in which activations are fused with the frozen Linears around them."""

import functools
from collections.abc import Container
from copy import deepcopy
from dataclasses import dataclass
from types import BuiltinFunctionType, CodeType, FunctionType
from typing import Any

from torch import nn

from archfit_ops.fusion.eager import children, fused_calls
from archfit_ops.fusion.eager.expressions import ARGUMENT, Parts, Replacer, Site
from archfit_ops.layers.activations import activation_in_call
from archfit_ops.layers.forms import form_of
from archfit_ops.layers.linear import FROZEN_LINEARS
from archfit_ops.models.definitions import definition, edited_code

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
_READ_ALL_VARIABLES = {"locals", "vars"}


def _linears_in(child: Any) -> list[Any]:
    # While a pickle with a cycle loads, a container may still be empty of all attributes.
    layers = vars(child).get("_modules", {}).values() if isinstance(child, _CONTAINERS) else [child]
    return [layer for layer in layers if form_of(layer) in FROZEN_LINEARS]


def _is_narrow(layer: Any) -> bool:
    return bool(layer.weight_int8.shape[1] <= fused_calls.MOST_INPUTS)


def _obstacle_at(site: Site, module: nn.Module) -> str | None:
    found = {name: _linears_in(module._modules.get(name)) for name in site.layers}
    blocked = [name for name in found if not any(map(children.is_frozen_linear, found[name]))]
    if site.activation in module._modules:
        act = module._modules[site.activation]
        blocked += [] if children.fusable_activation(act) else [site.activation]
    if blocked:
        return f"its {blocked[0]} {children.IN_THE_WAY}"
    last = found[site.layers[-1]]  # of a container's, any may be the one that is called
    widths = [layer.weight_int8.shape[1] if len(site.layers) > 1 else None for layer in last]
    problems = [children.obstacle_in_rows(last[0].float_dtype, width) for width in widths]
    return problems[0] if all(problems) else None


@dataclass(frozen=True)
class Rewritten:
    original: CodeType
    code: CodeType
    sites: tuple[Site, ...]

    def obstacle(self, module: nn.Module) -> str | None:
        return next(filter(None, (_obstacle_at(site, module) for site in self.sites)), None)

    def instead_of(self, forward: Any) -> Any:
        """Returns `forward` itself if it has been patched since."""
        if getattr(forward, "__code__", None) is not self.original:
            return forward
        copy = FunctionType(
            self.code, forward.__globals__, None, forward.__defaults__, forward.__closure__
        )
        copy.__kwdefaults__ = {**(forward.__kwdefaults__ or {}), ARGUMENT: fused_calls}
        return copy


@functools.cache
def _rewritten(forward: Any, original: CodeType, parts: Parts) -> Rewritten | None:
    found, replacer = definition(forward), Replacer(forward, parts)
    if not found or hasattr(forward, "__wrapped__") or _READ_ALL_VARIABLES & {*original.co_names}:
        return None
    replacer.replace_in(deepcopy(found))  # a trial, since compiling takes much longer
    code = replacer.sites and edited_code(forward, Replacer(forward, parts).replace_in)
    return Rewritten(original, code, tuple(replacer.sites)) if code else None


def rewritten(module: nn.Module, siblings: Container[str]) -> Rewritten | None:
    """It leaves out `siblings`, whose results are computed ahead and must be collected."""
    modules: dict[str, Any] = module._modules
    layers = {name for name in modules if _linears_in(modules[name]) and name not in siblings}
    if not layers:
        return None
    containers = {name for name in layers if isinstance(modules[name], _CONTAINERS)}
    activations = {name for name in modules if children.fusable_activation(modules[name])}
    activations |= {
        name
        for name, value in vars(module).items()
        if type(value) in (FunctionType, BuiltinFunctionType) and activation_in_call(value, {})
    }
    narrow = {name for name in layers if any(map(_is_narrow, _linears_in(modules[name])))}
    parts = Parts(*map(frozenset, (layers - containers, containers, narrow, activations)))
    forward = type(module).forward
    return _rewritten(forward, forward.__code__, parts)
