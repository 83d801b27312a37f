"""Fuses a norm or an activation in an `nn.Sequential` with the next frozen Linear's quantizer."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from archfit_ops._compat.torch import child_dict
from archfit_ops.fusion.eager import children
from archfit_ops.fusion.eager.blocks import norm_rule_of
from archfit_ops.fusion.eager.chains import activate_and_multiply
from archfit_ops.fusion.eager.children import NO_OPS_IN_INFERENCE, fusable_activation
from archfit_ops.layers.bypassing import may_fuse
from archfit_ops.layers.forms import can_bypass, form_of, is_unpatched
from archfit_ops.layers.linear import FROZEN_LINEARS
from archfit_ops.operators.fakes import can_fuse_rows

_MAKE_NEW_TENSORS = (nn.Linear, nn.LayerNorm, nn.BatchNorm1d)


def is_plain_sequential(cls: Any) -> bool:
    is_inherited = cls.forward is nn.Sequential.forward and cls.__iter__ is nn.Sequential.__iter__
    return is_inherited and is_unpatched(nn.Sequential)


def _can_be_bypassed(layers: Sequence[Any], start: int, end: int) -> bool:
    """Returns whether the layers from `start` to `end` can be fused with no visible difference."""
    if end >= len(layers) or not children.is_frozen_linear(layers[end]):
        return False
    if not all(map(children.is_no_op, layers[start + 1 : end])):
        return False
    first, before = layers[start], layers[start - 1] if start else None
    if not fusable_activation(first):
        return bool(norm_rule_of(first)) and can_bypass(first)
    if not getattr(first, "inplace", False):
        return True
    # The fused kernel does not write to its input as an in-place activation would, so no other code
    # may hold that tensor.
    return type(before) in _MAKE_NEW_TENSORS and can_bypass(before) and is_unpatched(type(before))


def _obstacle(layers: Sequence[Any], start: int, end: int) -> str | None:
    if not _can_be_bypassed(layers, start, end):
        return f"one of its layers {start} to {end} {children.CANNOT_FUSE}"
    linear, rule = layers[end], norm_rule_of(layers[start])
    in_rows = children.row_obstacle(linear.float_dtype, linear.weight_int8.shape[1])
    problem = in_rows or (rule and rule.obstacle(layers[start]))
    return f"for its layer {start}, {problem}" if problem else None


def _fused(first: Any, linear: Any, x: Any) -> Tensor | None:
    """Runs a norm or an activation and its Linear, or returns None at once if `x` does not fit."""
    if rule := norm_rule_of(first):
        quantized = rule.quantized(first, linear, x)
        return quantized and children.multiply(linear, *quantized, x)
    if (act := fusable_activation(first)) and children.is_plain_tensor(x) and can_fuse_rows(x):
        return activate_and_multiply(linear, x, None, act)
    return None


@dataclass(frozen=True)
class SequenceRule:
    ends: Mapping[int, int]  # maps the index of a norm or an activation to that of its Linear
    first_linear: str | None

    description = "norms and activations that quantize"

    def obstacle(self, module: Any) -> str | None:
        """Returns why a call in inference would run unfused now, or None."""
        layers = list(child_dict(module).values())
        return children.first_obstacle(_obstacle(layers, *span) for span in self.ends.items())

    def __call__(self, module: Any, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        if len(args) != 1 or kwargs or not may_fuse():
            return original(module, *args, **kwargs)
        layers, x, place = list(child_dict(module).values()), args[0], 0
        if layers and children.is_frozen_linear(layers[0]) and children.is_plain_tensor(x):
            x, place = children.run_linear(layers[0], x), 1  # a norm may have quantized for it
        while place < len(layers):
            end = self.ends.get(place)
            is_fusable = end and _can_be_bypassed(layers, place, end)
            if end and is_fusable and (y := _fused(layers[place], layers[end], x)) is not None:
                x, place = y, end + 1
                del y  # or it would stay in memory through the later layers
            else:
                x, place = layers[place](x), place + 1
        return x


def sequence_rule(module: nn.Module) -> SequenceRule | None:
    """Returns the module's rule, or None. Its children must have been fused already."""
    if not is_plain_sequential(type(module)):
        return None
    layers = list(child_dict(module).values())
    active = [place for place, layer in enumerate(layers) if type(layer) not in NO_OPS_IN_INFERENCE]
    ends = {
        start: end
        for start, end in itertools.pairwise(active)
        if form_of(layers[end]) in FROZEN_LINEARS
        if fusable_activation(layers[start]) or norm_rule_of(layers[start])
    }
    if not ends:
        return None
    starts_frozen = form_of(layers[0]) in FROZEN_LINEARS
    return SequenceRule(ends, next(iter(child_dict(module))) if starts_frozen else None)
