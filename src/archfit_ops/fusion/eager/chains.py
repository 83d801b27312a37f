"""Fuses modules whose `forward` is one chain of children, such as an MLP.

The fused chain runs the operators directly, and calls none of the children.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from archfit_ops._compat.torch import buffer_dict, child_dict
from archfit_ops.fusion.eager import children
from archfit_ops.fusion.eager.children import multiply, multiply_all, quantized, run_linear
from archfit_ops.layers.bypassing import may_fuse
from archfit_ops.layers.forms import can_bypass, form_of, is_unpatched
from archfit_ops.layers.linear import FROZEN_LINEARS, operands, parameter
from archfit_ops.operators.fakes import HALF_DTYPES, can_fuse_width
from archfit_ops.operators.registration import ops

_activation_quantize: Callable[..., tuple[Tensor, Tensor]] = ops.activation_quantize.default
_finished_linear = ops.finished_linear.default
_norm = ops.norm.default

# A chain function returns None, before doing any work, if it cannot take its arguments.
Chain = Callable[..., Tensor | None]


def activate_and_multiply(down: Any, x: Tensor, multiplier: Tensor | None, act: str) -> Tensor:
    """Returns `down(act(x) * multiplier)`, activating and quantizing in one kernel."""
    return multiply(down, *_activation_quantize(x, multiplier, act, down.rotate), x)


def _width(layer: Any) -> int:
    width: int = buffer_dict(layer)["weight_int8"].shape[0]
    return width


def _fits(down: Any) -> bool:
    """Returns whether the fused activation supports this Linear's input width."""
    return can_fuse_width(buffer_dict(down)["weight_int8"].shape[1])


def gated_mlp(x: Tensor, first: Any, up: Any, act: str, down: Any) -> Tensor | None:
    if not _fits(down) or first.rotate != up.rotate or _width(first) != _width(up):
        return None
    gates, values = multiply_all([first, up], *quantized(x, first), x)
    return activate_and_multiply(down, gates, values, act)


def _packed_gated_mlp(x: Tensor, first: Any, act: str, down: Any) -> Tensor | None:
    """Runs a gated MLP whose first Linear gives the gates and the values as two halves."""
    if not _fits(down):
        return None
    gates, values = run_linear(first, x).chunk(2, dim=-1)
    return activate_and_multiply(down, gates, values, act)


def plain_mlp(x: Tensor, first: Any, act: str, down: Any) -> Tensor | None:
    if not _fits(down):
        return None
    return activate_and_multiply(down, run_linear(first, x), None, act)


def activated(x: Tensor, first: Any, act: str) -> Tensor:
    """Returns `act(first(x))`, from a matmul that applies the activation."""
    q, scale = quantized(x, first)
    y: Tensor = _finished_linear(q, scale, *operands(first), x.dtype, act, None)
    return y


def _added_and_normalized(x: Tensor, other: Tensor, first: Any, norm: Any) -> Tensor | None:
    """Returns `norm(first(x) + other)`, from a norm that adds the residual."""
    weight, bias = parameter(norm, "weight"), parameter(norm, "bias")
    is_like_product = other.dtype == x.dtype and other.shape == (*x.shape[:-1], _width(first))
    if not (is_like_product and children.fits_norm(other, weight, bias)):
        return None
    product = run_linear(first, x)
    y: Tensor = _norm(product, other, weight, bias, norm.eps, "layer")
    return y


_CHAINS: dict[str, Chain] = {
    "DOWN(ACT(FIRST(x)) * UP(x))": gated_mlp,
    "DOWN(UP(x) * ACT(FIRST(x)))": gated_mlp,
    "DOWN(FIRST(x).chunk(2, dim=-1)[1] * ACT(FIRST(x).chunk(2, dim=-1)[0]))": _packed_gated_mlp,
    "DOWN(ACT(FIRST(x)))": plain_mlp,
    "ACT(FIRST(x))": activated,
    "NORM(FIRST(x) + other)": _added_and_normalized,
    "NORM(other + FIRST(x))": _added_and_normalized,
}
_DESCRIPTIONS: dict[Chain, str] = {
    gated_mlp: "an MLP whose activation quantizes",
    _packed_gated_mlp: "an MLP whose activation quantizes",
    plain_mlp: "an MLP whose activation quantizes",
    activated: "a matmul that applies its activation",
    _added_and_normalized: "a norm that adds the residual",
}


def _in_role(role: str, child: Any) -> Any:
    """Returns the chain function's argument for this child, or None if it cannot be fused now."""
    if role == "act":
        return children.fusable_activation(child)
    if role == "norm":
        is_plain = type(child) is nn.LayerNorm and is_unpatched(nn.LayerNorm)
        is_fusable = is_plain and can_bypass(child) and not children.is_excluded(child)
        return child if is_fusable else None
    return child if children.is_frozen_linear(child) else None


@dataclass(frozen=True)
class ChainRule:
    chain: Chain
    inputs: int
    roles: tuple[tuple[str, str], ...]  # pairs of a chain function's parameter and a child's name
    no_ops: frozenset[str]  # children that the chain leaves out, such as dropout

    @property
    def description(self) -> str:
        return _DESCRIPTIONS[self.chain]

    def obstacle(self, module: Any) -> str | None:
        """Returns why a call in inference would run unfused now, or None."""
        modules = child_dict(module)
        blocked = [name for role, name in self.roles if _in_role(role, modules.get(name)) is None]
        blocked += [name for name in self.no_ops if not children.is_no_op(modules.get(name))]
        if blocked:
            return f"its {blocked[0]} {children.CANNOT_FUSE}"
        first, down = modules[self.first_linear], modules.get(dict(self.roles).get("down", ""))
        width = _width(first) if down is None else down.weight_int8.shape[1]
        return children.row_obstacle(first.float_dtype, None if self.chain is activated else width)

    @property
    def first_linear(self) -> str:
        return dict(self.roles)["first"]

    def __call__(self, module: Any, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        y = self._fused(child_dict(module), args) if not kwargs and may_fuse() else None
        return original(module, *args, **kwargs) if y is None else y

    def _fused(self, modules: dict[str, Any], args: tuple[Any, ...]) -> Tensor | None:
        # Plain loops are faster than generators, and on small models this is much of the host time.
        if len(args) != self.inputs:
            return None
        for x in args:
            if not children.is_plain_tensor(x) or x.dtype not in HALF_DTYPES:
                return None
        for name in self.no_ops:
            if not children.is_no_op(modules.get(name)):
                return None
        parts = {}
        for role, name in self.roles:
            if (part := _in_role(role, modules.get(name))) is None:
                return None
            parts[role] = part
        return self.chain(*args, **parts)


def _names_by_role(template: str, formula: str) -> dict[str, str] | None:
    """Matches a formula against a key of `_CHAINS`, and returns each role's child, or None."""
    roles = [role.lower() for role in re.findall("[A-Z]+", template)]
    found = re.fullmatch(re.sub("[A-Z]+", r"self\\.(\\w+)", re.escape(template)), formula)
    pairs = set(zip(roles, found.groups(), strict=True)) if found else set()
    # Roles and children must match one to one. A result with two roles could be changed by an
    # in-place activation.
    is_one_to_one = len(pairs) == len(set(roles)) == len({name for _, name in pairs})
    return dict(sorted(pairs)) if is_one_to_one else None


def chain_rule(module: nn.Module, formula: str | None, no_ops: frozenset[str]) -> ChainRule | None:
    for template, chain in _CHAINS.items():
        names = _names_by_role(template, formula or "")
        if names and form_of(child_dict(module).get(names["first"])) in FROZEN_LINEARS:
            act = child_dict(module).get(names.get("act", ""))
            if "act" not in names or children.fusable_activation(act):
                return ChainRule(chain, 1 + ("other" in template), tuple(names.items()), no_ops)
    return None
