"""Fuses each row quantizer in a compiled graph with the norm or activation that makes its input.

It also merges duplicate quantizers, and launches together the matmuls that share one. The graph is
functional at this stage, so no input can change between two of its readers.
"""

from typing import Any

import torch
from torch.fx import Graph, Node

from archfit_ops._compat.torch import is_erased
from archfit_ops.fusion.inductor.editing import call, call_for_items, is_call, is_like, replace
from archfit_ops.fusion.inductor.graph_patterns import ACTIVATIONS, matches
from archfit_ops.fusion.inductor.group_norms import fuse_group_norm
from archfit_ops.fusion.inductor.row_norms import fuse_norm
from archfit_ops.operators.fakes import HALF_DTYPES, can_fuse_width
from archfit_ops.operators.registration import ops

aten = torch.ops.aten
# When more matmuls share an input they belong to different layers, as in cross-attention, and
# launching them together would hold all their results in memory at once.
_MAX_SIBLINGS = 4


def _split_concatenation(y: Node) -> tuple[Node | None, Node]:
    """Returns the two tensors that `y` joins along its last dimension, or else (None, y).

    A block with parallel attention and MLP makes such rows.
    """
    is_join = is_call(y, aten.cat.default) and y.args[1:] in ((-1,), (y.meta["val"].dim() - 1,))
    parts: Any = y.args[0] if is_join else ()
    fit = all(_has_fusable_rows(p) and p.meta["val"].dtype == y.meta["val"].dtype for p in parts)
    if fit and len(parts) == 2 and len(parts[1].users) == 1:
        return parts[0], parts[1]
    return None, y


def _fuse_activation(quantize: Node, y: Node, rotate: bool) -> None:
    leading, activated = _split_concatenation(y)
    for name, pattern in ACTIVATIONS if len(y.users) == 1 else ():
        for found in matches(pattern, activated, {}):
            if all(is_like(operand, activated) for operand in found.values()):
                with y.graph.inserting_before(quantize):
                    arguments = found["x"], found.get("multiplier"), name, rotate, leading
                    fused = call(y.graph, ops.activation_quantize.default, *arguments)
                return replace(quantize, fused)
    return None


def _has_fusable_rows(node: Node) -> bool:
    value = node.meta["val"]
    width = value.shape[-1]
    return value.dtype in HALF_DTYPES and isinstance(width, int) and can_fuse_width(width)


def _join_siblings(quantized: Node) -> None:
    """Replaces the matmuls that read a quantizer with one `sibling_linears` call.

    It takes only those whose weights are inputs of the graph, and so are ready when the first runs.
    """
    readers = {reader for item in quantized.users for reader in item.users}
    products = sorted(
        node
        for node in readers
        if node.target is ops.linear.default
        and all(source.op == "placeholder" for source in node.all_input_nodes[2:])
    )
    shared = {(*node.args[:2], node.args[5:]) for node in products}
    if len(shared) > 1 or not 2 <= len(products) <= _MAX_SIBLINGS:
        return
    first, graph = products[0], quantized.graph
    layers = ([node.args[i] for node in products] for i in (2, 3, 4))
    with graph.inserting_before(first):
        results = call_for_items(
            graph, ops.sibling_linears.default, *first.args[:2], *layers, first.args[5]
        )
    for product, result in zip(products, results, strict=True):
        replace(product, result)


def _fuse(node: Any) -> None:
    if node.kwargs or node.args[1:] not in ((), (True,)):
        return
    y, rotate = node.args[0], node.target is ops.quantize_rotated.default
    quantize, *duplicates = sorted(
        u for u in y.users if (u.target, u.args) == (node.target, node.args)
    )
    for duplicate in duplicates:
        replace(duplicate, quantize)
    items: dict[Any, Node] = {}
    for item in sorted(quantize.users):
        if items.setdefault(item.args[1], item) is not item:
            replace(item, items[item.args[1]])
    _join_siblings(quantize)
    if not rotate and fuse_group_norm(quantize, y):
        return
    if _has_fusable_rows(y) and not fuse_norm(quantize, y, rotate):
        _fuse_activation(quantize, y, rotate)
    if not is_erased(quantize) and not y.meta["val"].is_contiguous():
        # The quantizer would copy a strided input. Inductor can instead make that copy in the
        # kernel that computes the input.
        with y.graph.inserting_before(quantize):
            dense = call(y.graph, aten.clone.default, y, memory_format=torch.contiguous_format)
        quantize.update_arg(0, dense)


def _merge_equal_activations(graph: Graph) -> None:
    """Merges duplicate activations, as when each diffusion block activates the time embedding."""
    firsts: dict[Any, Node] = {}
    for node in sorted(
        graph.find_nodes(op="call_function", target=ops.activation_quantize.default)
    ):
        if (first := firsts.setdefault(node.args, node)) is not node:
            replace(node, first)


def fuse_quantizers(graph: Graph) -> None:
    for node in reversed(list(graph.nodes)):
        quantizes = node.target in (ops.quantize.default, ops.quantize_rotated.default)
        if quantizes and not is_erased(node):
            _fuse(node)
    _merge_equal_activations(graph)
