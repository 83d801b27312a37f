"""Fuses modules whose children can share a quantization. They run their `forward`, or a copy.

Nothing is cached by a tensor's version counter, which misses writes through `.data` and in
inference mode. A quantization is reused only where the source shows that nothing could write in
between.
"""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from archfit_ops._compat.torch import child_dict, forward_pre_hooks
from archfit_ops.fusion.eager import children
from archfit_ops.fusion.eager.norms import NormRule, torch_norm_rule
from archfit_ops.fusion.eager.rewriting import RewrittenForward, rewritten
from archfit_ops.fusion.eager.source import Call, CallSequence
from archfit_ops.layers.bypassing import may_fuse
from archfit_ops.layers.forms import can_bypass, form_of, runs_form
from archfit_ops.layers.linear import FROZEN_LINEARS, unfused_linear
from archfit_ops.layers.scope import Step, scope

RULE = "_archfit_rule"


def rule_of(module: Any) -> Any:
    """Returns the rule that runs in place of the module's `forward`, or None if it is not fused."""
    return None if module is None else module.__dict__.get(RULE)


def norm_rule_of(module: Any) -> NormRule | None:
    rule = rule_of(module)
    return rule if isinstance(rule, NormRule) else None


def _cannot_write(module: Any) -> bool:
    """Returns whether the module's `forward` is known not to write to any existing tensor."""
    if rule := norm_rule_of(module) or torch_norm_rule(type(module)):
        return not rule.switched_on(module)
    return form_of(module) in FROZEN_LINEARS or type(module) is nn.Identity


@dataclass(frozen=True)
class Siblings:
    """Frozen Linears that take the same input. The first one's call computes all their results."""

    names: tuple[str, ...]
    in_between: tuple[str, ...]  # other children that run between the first and the last
    is_first: bool  # whether nothing else in `forward` runs before them

    @property
    def shares(self) -> bool:
        return len(self.names) > 1

    def steps(self, modules: dict[str, Any]) -> dict[nn.Module, Step]:
        """Returns a function to run in place of each Linear, or {} if they cannot be fused now."""
        # Plain loops are faster than generators, and on small models this is much of the host time.
        layers: list[Any] = list(map(modules.get, self.names))
        all_children = list(modules.values())
        for layer in layers:
            is_fusable = children.is_frozen_linear(layer) and all_children.count(layer) == 1
            if not is_fusable or layer.rotate != layers[0].rotate:
                return {}
        for other in map(modules.get, self.in_between):
            if not (_cannot_write(other) and can_bypass(other)):
                return {}
        ready: dict[nn.Module, tuple[Tensor, Tensor]] = {}

        def first(x: Tensor) -> Tensor:
            q, scale = children.quantized(x, layers[0])
            y, *rest = children.multiply_all(layers, q, scale, x)
            ready.update((layer, (x, y)) for layer, y in zip(layers[1:], rest, strict=True))
            return y

        def later(layer: Any, x: Tensor) -> Tensor:
            source, y = ready.pop(layer, (None, x))
            return y if source is x else unfused_linear(layer, x)

        steps: dict[nn.Module, Step] = {layers[0]: first}
        for layer in layers[1:]:
            steps[layer] = functools.partial(later, layer)
        return steps

    def obstacles(self, modules: dict[str, Any]) -> Iterator[str | None]:
        blocked = f"one of its {', '.join(self.names)} {children.CANNOT_FUSE}"
        yield None if self.steps(modules) else blocked


@dataclass(frozen=True)
class QuantizingNorm:
    """A norm that quantizes its result for `reader`, the next child, which starts with a Linear."""

    norm: str
    reader: str

    def linear(self, modules: dict[str, Any]) -> Any:
        """Returns the Linear that the norm may quantize for now, or None."""
        norm, reader = modules.get(self.norm), modules.get(self.reader)
        linear = _first_linear(reader)
        is_fusable = (
            norm_rule_of(norm)
            and can_bypass(norm)
            and children.is_frozen_linear(linear)
            and _starts_unobserved(reader)
        )
        return linear if is_fusable else None

    def obstacles(self, modules: dict[str, Any]) -> Iterator[str | None]:
        if self.linear(modules) is None:
            yield f"its {self.norm} or {self.reader} {children.CANNOT_FUSE}"
        else:
            yield rule_of(modules[self.norm]).obstacle(modules[self.norm])


def _starts_unobserved(module: Any) -> bool:
    """Returns whether a call reaches the module's fused `forward` with no hook running first."""
    return runs_form(module) and not forward_pre_hooks(module)


def _first_linear(module: Any) -> Any:
    """Returns the frozen Linear that a fused module runs before anything else, or None."""
    name = getattr(rule_of(module), "first_linear", None)
    calls_forward = type(module).__call__ is nn.Module.__call__
    return child_dict(module).get(name) if name and calls_forward else None


@dataclass(frozen=True)
class BlockRule:
    siblings: tuple[Siblings, ...]
    quantizing_norms: tuple[QuantizingNorm, ...]
    rewritten: RewrittenForward | None

    @property
    def first_linear(self) -> str | None:
        return next((group.names[0] for group in self.siblings if group.is_first), None)

    @property
    def shares(self) -> bool:
        return any(group.shares for group in self.siblings)

    @property
    def description(self) -> str:
        parts = {
            "layers that share a quantization": self.shares,
            "a norm that quantizes": self.quantizing_norms,
            "activations fused with their matmuls": self.rewritten,
        }
        fused = " and ".join(text for text, has in parts.items() if has)
        return fused or "an input that the norm before it quantizes"

    def obstacle(self, module: Any) -> str | None:
        """Returns why a call in inference would run unfused now, or None."""
        # A group of one Linear exists only to take a norm's quantized result. It is reported only
        # if the rule has nothing else.
        groups = [group for group in self.siblings if group.shares]
        parts: list[Any] = [
            *groups,
            *self.quantizing_norms,
            *(self.rewritten.sites if self.rewritten else ()),
        ]
        return children.first_obstacle(
            problem
            for part in parts or self.siblings
            for problem in part.obstacles(child_dict(module))
        )

    def __call__(self, module: Any, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not may_fuse():
            return original(module, *args, **kwargs)
        modules = child_dict(module)
        readers: dict[Any, Any] = {}
        steps: dict[nn.Module, Step] = {}
        for group in self.siblings:
            steps |= group.steps(modules)
        for pair in self.quantizing_norms:
            readers[modules.get(pair.norm)] = pair.linear(modules)
        if self.rewritten:
            original = self.rewritten.instead_of(original)
        outer = scope.steps, scope.quantizing_for
        scope.steps, scope.quantizing_for = steps, readers
        try:
            return original(module, *args, **kwargs)
        finally:
            (scope.steps, scope.quantizing_for), scope.prequantized = outer, None


def _siblings_in(sequence: CallSequence, modules: dict[str, Any]) -> Iterator[Siblings]:
    """Yields the groups of Linears that share an input, and a Linear that starts the `forward`."""

    def cannot_write(call: Call) -> bool:
        return _cannot_write(modules.get(call.child))

    is_first = sequence.is_first
    for is_safe, grouped in itertools.groupby(sequence.calls, cannot_write):
        calls, groups = list(grouped), dict[object, list[str]]()
        for call in calls:
            if is_safe and form_of(modules[call.child]) in FROZEN_LINEARS:
                groups.setdefault(call.argument, []).append(call.child)
        order = [call.child for call in calls]
        for names in groups.values():
            leads = is_first and names[0] == order[0]
            if len(names) > 1 or leads:
                span = order[order.index(names[0]) : order.index(names[-1])]
                yield Siblings(tuple(names), tuple(n for n in span if n not in names), leads)
        is_first = False


def block_rule(module: nn.Module, sequences: list[CallSequence]) -> BlockRule | None:
    """Returns the module's rule, or None. Its children must have been fused already."""
    modules = child_dict(module)
    siblings = tuple(group for sequence in sequences for group in _siblings_in(sequence, modules))
    quantizing_norms = tuple(
        QuantizingNorm(before.child, after.child)
        for sequence in sequences
        for before, after in itertools.pairwise(sequence.calls)
        if norm_rule_of(modules.get(before.child)) and _first_linear(modules.get(after.child))
    )
    sharing = {name for group in siblings if group.shares for name in group.names}
    copy = rewritten(module, sharing)
    return (
        BlockRule(siblings, quantizing_norms, copy)
        if siblings or quantizing_norms or copy
        else None
    )
