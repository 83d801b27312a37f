"""Which nodes of a graph become one kernel, and which values are needed as int8, float or both."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import fx, nn

from archfit_ops.fusion.static import patterns
from archfit_ops.layers.frozen import INPUT_SCALE, RESIDUAL_SCALE


class Scale(NamedTuple):
    """A buffer of the frozen convolution that reads an int8 value."""

    path: str
    name: str


HasScale = Callable[[Scale], bool]


@dataclass(eq=False)
class Unit:
    """A convolution or a BatchNorm, and what follows it: BatchNorm, addition, activation."""

    nodes: list[fx.Node]
    conv: str | None = None
    is_static: bool = False  # its convolution reads int8, and so does its addition
    norm: str | None = None
    addition: fx.Node | None = None
    residual: fx.Node | None = None
    activation: str = "identity"

    @property
    def next(self) -> fx.Node | None:
        """The node that alone uses its result."""
        users = list(self.nodes[-1].users)
        return users[0] if len(users) == 1 else None

    def int8_inputs(self) -> dict[Scale, fx.Node]:
        if not self.is_static or self.conv is None:
            return {}
        inputs = {INPUT_SCALE: patterns.source(self.nodes[0]), RESIDUAL_SCALE: self.residual}
        return {Scale(self.conv, name): node for name, node in inputs.items() if node is not None}


@dataclass
class Plan:
    units: dict[fx.Node, Unit]  # for each of its nodes
    in_float: set[fx.Node] = field(default_factory=set)
    # The values that are needed as int8. Those that must have the same scale share one set.
    scales: dict[fx.Node, set[Scale]] = field(default_factory=dict)
    moves_int8: set[fx.Node] = field(default_factory=set)  # poolings and concatenations

    def need_int8(self, node: fx.Node, scales: set[Scale]) -> None:
        joined = scales | self.scales.setdefault(node, scales)
        joined = joined.union(*(other for other in self.scales.values() if other & joined))
        self.scales |= {value: joined for value, other in self.scales.items() if other & joined}


def plan(graph: fx.Graph, root: nn.Module, has_scale: HasScale) -> Plan:
    result = Plan({node: unit for unit in _units(graph, root, has_scale) for node in unit.nodes})
    for node in reversed(graph.nodes):  # so that all of a value's users come before it
        if unit := result.units.get(node):
            if node is not unit.nodes[-1]:
                continue
            for scale, value in unit.int8_inputs().items():
                result.need_int8(value, {scale})
            if not unit.is_static:
                inputs = patterns.source(unit.nodes[0]), unit.residual
                result.in_float.update(value for value in inputs if value is not None)
        elif node in result.scales and node not in result.in_float and _only_moves(node, root):
            result.moves_int8.add(node)
            for value in node.all_input_nodes:
                result.need_int8(value, result.scales[node])
        else:
            result.in_float.update(node.all_input_nodes)
    return result


def _only_moves(node: fx.Node, root: nn.Module) -> bool:
    """Whether quantizing before it gives what quantizing after it would."""
    return patterns.is_concatenation(node) or patterns.max_pool(node, root) is not None


def _units(graph: fx.Graph, root: nn.Module, has_scale: HasScale) -> list[Unit]:
    units = [
        Unit([node], node.target, has_scale(Scale(node.target, INPUT_SCALE)))
        for node in graph.nodes
        if patterns.is_convolution(node, root)
    ]
    for unit in units:
        if (node := unit.next) and (norm := patterns.norm(node, root)):
            unit.norm = norm
            unit.nodes.append(node)
    taken = {node for unit in units for node in unit.nodes}
    # Of two convolutions that meet in an addition, an int8 one adds for less.
    for unit in sorted(units, key=lambda unit: not unit.is_static):
        may_add = not unit.is_static or has_scale(Scale(str(unit.conv), RESIDUAL_SCALE))
        if not may_add or (node := unit.next) is None or node in taken:
            continue
        if residual := patterns.other_addend(node, unit.nodes[-1], root):
            unit.addition, unit.residual = node, residual
            unit.nodes.append(node)
            taken.add(node)
    for node in graph.nodes:
        if node not in taken and (norm := patterns.norm(node, root)):
            units.append(Unit([node], norm=norm))
    for unit in units:
        if (node := unit.next) and (activation := patterns.activation(node, root)):
            unit.activation = activation
            unit.nodes.append(node)
    return units
