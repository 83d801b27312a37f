"""Provides helpers that read and edit an Inductor graph."""

import operator
from typing import Any

import torch
from torch.fx import Node, map_arg
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from archfit_ops._compat.torch import is_erased


def call(graph: Any, target: Any, *args: Any, **options: Any) -> Node:
    """Adds a call to the graph, with the fake value that Inductor expects in `meta["val"]`."""
    node: Node = graph.call_function(target, args, options)
    values: Any = map_arg(args, lambda argument: argument.meta["val"])
    first = values[0][0] if target is operator.getitem else values[0]
    with first.fake_mode:
        node.meta["val"] = target(*values, **options)
    return node


def erase_if_unused(node: Node) -> None:
    """Erases the node if it is pure and unused, and then likewise its inputs."""
    if node.op == "call_function" and not (node.users or is_erased(node) or node.is_impure()):
        inputs = node.all_input_nodes
        node.graph.erase_node(node)
        for source in inputs:
            erase_if_unused(source)


def replace(node: Node, new: Node) -> None:
    node.replace_all_uses_with(new)
    erase_if_unused(node)


def is_like(node: Any, like: Node, shape: Any = None) -> bool:
    """Returns whether the node is a tensor with `like`'s dtype, device and shape (or `shape`)."""
    value, wanted = node.meta.get("val") if isinstance(node, Node) else None, like.meta["val"]
    shape = wanted.shape if shape is None else shape
    return (
        isinstance(value, torch.Tensor)
        and (value.dtype, value.device, value.dim()) == (wanted.dtype, wanted.device, len(shape))
        and statically_known_true(sym_eq(tuple(value.shape), tuple(shape)))
    )


def replace_results(quantize: Node, results: list[Node]) -> None:
    """Replaces each result of the quantizer with the node at the same index in `results`."""
    for reader in list(quantize.users):
        replace(reader, results[reader.args[1]])  # type: ignore[index]


def call_for_items(graph: Any, target: Any, *args: Any) -> list[Node]:
    """Calls an operator that has several results, and returns a node for each."""
    node = call(graph, target, *args)
    return [call(graph, operator.getitem, node, i) for i in range(len(node.meta["val"]))]


def broadcasts_to(node: Any, like: Node) -> bool:
    """Returns whether the node has `like`'s dtype and row width, and broadcasts to its shape."""
    value, shape = node.meta.get("val") if isinstance(node, Node) else None, like.meta["val"].shape
    if not (isinstance(value, torch.Tensor) and 0 < value.dim() <= len(shape)):
        return False
    pairs = zip(value.shape[:-1], shape[-value.dim() : -1], strict=True)
    leading = [1 if statically_known_true(own == 1) else wanted for own, wanted in pairs]
    return is_like(node, like, (*leading, shape[-1]))


def is_call(node: Any, target: Any) -> bool:
    return isinstance(node, Node) and node.target is target
