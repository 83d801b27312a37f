"""Decides which nodes of a graph share a kernel, and which values are needed as int8 or float."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import fx, nn

from archfit_ops.fusion.static import patterns
from archfit_ops.layers.frozen import INPUT_SCALE, RESIDUAL_SCALE


class ScaleBuffer(NamedTuple):
    """Names the buffer with an int8 value's scale, on the convolution that reads the value."""

    path: str
    name: str


HasScale = Callable[[ScaleBuffer], bool]


@dataclass(eq=False)
class FusionGroup:
    """A convolution or a BatchNorm, with the BatchNorm, addition and activation fused after it."""

    nodes: list[fx.Node]
    conv: str | None = None
    is_static: bool = False  # whether its input and its residual are int8 with static scales
    norm: str | None = None
    addition: fx.Node | None = None
    residual: fx.Node | None = None
    activation: str = "identity"

    @property
    def next(self) -> fx.Node | None:
        """Returns the only node that uses the group's result, or None."""
        users = list(self.nodes[-1].users)
        return users[0] if len(users) == 1 else None

    def int8_inputs(self) -> dict[ScaleBuffer, fx.Node]:
        """Returns the nodes that the group reads as int8, by the buffer that holds their scale."""
        if not self.is_static or self.conv is None:
            return {}
        inputs = {INPUT_SCALE: patterns.source(self.nodes[0]), RESIDUAL_SCALE: self.residual}
        return {
            ScaleBuffer(self.conv, name): node for name, node in inputs.items() if node is not None
        }


@dataclass
class Plan:
    """A graph's fusion groups, and which values are needed in float (`in_float`) or as int8."""

    groups: dict[fx.Node, FusionGroup]  # the group of each node that is in one
    in_float: set[fx.Node] = field(default_factory=set)
    # The keys are the values needed as int8. Values that must have the same scale share one set.
    scales: dict[fx.Node, set[ScaleBuffer]] = field(default_factory=dict)
    moves_int8: set[fx.Node] = field(default_factory=set)  # poolings and cats that run on int8

    def need_int8(self, node: fx.Node, scales: set[ScaleBuffer]) -> None:
        """Marks a value as needed in int8, and merges the sets of scales that must be equal."""
        joined = scales | self.scales.setdefault(node, scales)
        joined = joined.union(*(other for other in self.scales.values() if other & joined))
        self.scales |= {value: joined for value, other in self.scales.items() if other & joined}


def plan(graph: fx.Graph, root: nn.Module, has_scale: HasScale) -> Plan:
    result = Plan(
        {node: group for group in _fusion_groups(graph, root, has_scale) for node in group.nodes}
    )
    for node in reversed(graph.nodes):  # so that all of a value's users come before it
        if group := result.groups.get(node):
            if node is not group.nodes[-1]:
                continue
            for scale, value in group.int8_inputs().items():
                result.need_int8(value, {scale})
            if not group.is_static:
                inputs = patterns.source(group.nodes[0]), group.residual
                result.in_float.update(value for value in inputs if value is not None)
        elif node in result.scales and node not in result.in_float and _only_moves(node, root):
            result.moves_int8.add(node)
            for value in node.all_input_nodes:
                result.need_int8(value, result.scales[node])
        else:
            result.in_float.update(node.all_input_nodes)
    return result


def _only_moves(node: fx.Node, root: nn.Module) -> bool:
    """Returns whether the node only selects or copies values, and so commutes with quantizing."""
    return patterns.is_concatenation(node) or patterns.max_pool(node, root) is not None


def _fusion_groups(graph: fx.Graph, root: nn.Module, has_scale: HasScale) -> list[FusionGroup]:
    groups = [
        FusionGroup([node], node.target, has_scale(ScaleBuffer(node.target, INPUT_SCALE)))
        for node in graph.nodes
        if patterns.is_convolution(node, root)
    ]
    for group in groups:
        if (node := group.next) and (norm := patterns.norm(node, root)):
            group.norm = norm
            group.nodes.append(node)
    taken = {node for group in groups for node in group.nodes}
    # When two convolutions meet in an addition, an int8 one takes it, since that is cheaper.
    for group in sorted(groups, key=lambda group: not group.is_static):
        may_add = not group.is_static or has_scale(ScaleBuffer(str(group.conv), RESIDUAL_SCALE))
        if not may_add or (node := group.next) is None or node in taken:
            continue
        if residual := patterns.other_addend(node, group.nodes[-1], root):
            group.addition, group.residual = node, residual
            group.nodes.append(node)
            taken.add(node)
    for node in graph.nodes:
        if node not in taken and (norm := patterns.norm(node, root)):
            groups.append(FusionGroup([node], norm=norm))
    for group in groups:
        if (node := group.next) and (activation := patterns.activation(node, root)):
            group.activation = activation
            group.nodes.append(node)
    return groups
