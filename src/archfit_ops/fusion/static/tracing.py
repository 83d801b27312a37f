"""Traces a module's `forward` into a torch.fx graph, in evaluation mode and for one image."""

import zlib
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx, nn

from archfit_ops._compat.torch import tree_leaves
from archfit_ops.fusion.static.symbolic_run import SymbolicModel, is_torch_layer
from archfit_ops.fusion.static.symbols import Step, StepResult, UncapturableError
from archfit_ops.layers.forms import can_bypass

_NO_OPS = (nn.Identity, nn.Dropout, nn.Dropout2d)


@dataclass
class Traced:
    """A traced module's graph, and the recording that it was built from."""

    graph: fx.Graph
    steps: list[Step]
    opaque: dict[str, str]  # for each child that could not be traced, its path and the reason


def trace(module: nn.Module) -> Traced:
    """Traces a module without changing it. A child that cannot be traced becomes one call."""
    opaque: dict[str, str] = {}
    while True:
        symbolic = SymbolicModel(module, set(opaque))
        try:
            steps = symbolic.record_steps(find_type_calls=True)
            graph = _graph_of(steps)
        except UncapturableError as error:
            if not error.path:
                raise
            opaque[error.path] = str(error)
            continue
        called = {target for op, target, _, _ in steps if op == "call_module"}
        opaque |= dict.fromkeys(symbolic.hooked & called, "it has a hook, or a replaced forward")
        _simplify(graph, module)
        return Traced(graph, steps, opaque)


def _graph_of(steps: list[Step]) -> fx.Graph:
    """Builds the fx graph of the recorded steps."""
    graph, nodes = fx.Graph(), dict[int, fx.Node]()

    def node_of(value: Any) -> Any:
        return nodes[value.index] if isinstance(value, StepResult) else value

    for index, (op, target, args, kwargs) in enumerate(steps):
        if op not in ("enter", "called"):
            arguments = fx.node.map_aggregate((args, kwargs), node_of)
            nodes[index] = graph.create_node(op, target, *arguments)
    # A symbol cannot intercept a test such as `x.dtype is torch.half`, which shows only as an
    # attribute that is read and never used. An unused read is harmless if another read of that
    # attribute is used, as with one for an assertion's message.
    reads = [node for node in graph.nodes if node.target is getattr]
    used = {node.args for node in reads if node.users}
    if unused := [node.args[1] for node in reads if node.args not in used]:
        raise UncapturableError(f"its control flow may depend on a tensor's {unused[0]}")
    return graph


def fingerprint(graph: fx.Graph) -> int:
    """Returns a positive int32 checksum of the graph's operations and their operands.

    It leaves out the names of nodes and keywords, and boolean flags, which may differ between
    releases of a library. Saved calibrations hold it, so a given graph's value must not change.
    """
    places = {node: f"%{index}" for index, node in enumerate(graph.nodes)}

    def describe(node: fx.Node) -> object:
        operands = tree_leaves(fx.map_arg((node.args, node.kwargs), places.__getitem__))
        kept = [each for each in operands if type(each) in (int, float, str, slice)]
        return getattr(node.target, "__name__", node.target), kept

    return zlib.crc32(repr(list(map(describe, graph.nodes))).encode()) // 2 or 1


def _writes_to_input(node: fx.Node, root: nn.Module) -> bool:
    if node.op == "call_module":
        layer = root.get_submodule(str(node.target))
        return is_torch_layer(layer) and getattr(layer, "inplace", False)
    name = node.target if node.op == "call_method" else getattr(node.target, "__name__", "")
    is_from_torch = node.op == "call_method" or "torch" in str(
        getattr(node.target, "__module__", "")
    )
    in_name = str(name).endswith("_") and not str(name).endswith("__")
    return is_from_torch and (in_name or node.kwargs.get("inplace") is True)


def _names_a_dtype(node: fx.Node) -> bool:
    return any(isinstance(value, torch.dtype) for value in (*node.args, *node.kwargs.values()))


def _simplify(graph: fx.Graph, root: nn.Module) -> None:
    """Removes no-ops and turns `view` into `reshape`, so that no node relies on a memory layout.

    Nodes that come after an in-place operation are made to read its result instead of its input, so
    that each node stands for one value.
    """
    position = {node: index for index, node in enumerate(graph.nodes)}
    for node in position:
        source = node.args[0] if node.args and isinstance(node.args[0], fx.Node) else None
        if source is None or node.op == "output":
            continue
        layer = root.get_submodule(node.target) if node.op == "call_module" else None
        if type(layer) in _NO_OPS and can_bypass(layer):
            node.replace_all_uses_with(source)
            graph.erase_node(node)
        elif _writes_to_input(node, root):
            for user in [user for user in source.users if position[user] > position[node]]:
                user.replace_input_with(source, node)
        elif node.target in ("view", "view_as") and layer is None and not _names_a_dtype(node):
            node.target = node.target.replace("view", "reshape")
