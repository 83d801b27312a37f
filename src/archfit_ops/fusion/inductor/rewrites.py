"""Fuses each row quantizer in a compiled graph with its twins and with what makes its input, and
launches the matmuls that read it together.

The graph is functional by then, so no input can change between two of its readers.
"""

import operator
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from archfit_ops.fusion.inductor.graph_patterns import ACTIVATIONS, NORMS, Found, matches
from archfit_ops.operators.fakes import HALF_DTYPES, can_fuse_width
from archfit_ops.operators.registration import ops

aten = torch.ops.aten
# In a shorter sum, a tile's products end too soon to hide the other tile's loads of a residual.
_LEAST_DEPTH_TO_HIDE_LOADS = 2048
# More are spread over layers, as cross-attention's are, and would all be held in memory at once.
_MOST_SIBLINGS = 4


def _call(graph: Any, target: Any, *args: Any) -> Node:
    node: Node = graph.call_function(target, args)
    values: Any = map_arg(args, lambda argument: argument.meta["val"])
    first = values[0][0] if target is operator.getitem else values[0]
    with first.fake_mode:
        node.meta["val"] = target(*values)
    return node


def _erase_if_unused(node: Node) -> None:
    if node.op == "call_function" and not (node.users or node._erased or node.is_impure()):
        inputs = node.all_input_nodes
        node.graph.erase_node(node)
        for source in inputs:
            _erase_if_unused(source)


def _replace(node: Node, new: Node) -> None:
    node.replace_all_uses_with(new)
    _erase_if_unused(node)


def _is_like(node: Any, like: Node, shape: Any = None) -> bool:
    value, wanted = node.meta.get("val") if isinstance(node, Node) else None, like.meta["val"]
    shape = wanted.shape if shape is None else shape
    return (
        isinstance(value, torch.Tensor)
        and (value.dtype, value.device, value.dim()) == (wanted.dtype, wanted.device, len(shape))
        and statically_known_true(sym_eq(tuple(value.shape), tuple(shape)))
    )


def _is_row_norm(found: Found, y: Node) -> bool:
    shape = y.meta["val"].shape
    return (
        _is_like(found["x"], y)
        and all(_is_like(found[k], y, shape[-1:]) for k in ("weight", "bias") if k in found)
        and found["dims"] in ([-1], [len(shape) - 1])
        and isinstance(found["eps"], float)
    )


def _terms(x: Node) -> tuple[Node, ...]:
    """Those of a sum of two tensors like it."""
    is_sum = x.target is aten.add.Tensor and not x.kwargs and len(x.all_input_nodes) == 2
    return tuple(x.all_input_nodes) if is_sum and all(_is_like(t, x) for t in x.args) else ()


def _add_in_matmul(x: Node) -> None:
    """Inductor cannot fuse a residual's addition into our norm, so the matmul takes it."""
    terms = _terms(x) if x.meta["val"].is_contiguous() else ()
    for product, residual in zip(terms, terms[::-1], strict=True):
        if product.target is ops.linear.default and len(product.users) == 1:
            depth = product.all_input_nodes[0].meta["val"].shape[-1]
            if statically_known_true(depth >= _LEAST_DEPTH_TO_HIDE_LOADS):
                with x.graph.inserting_before(x):
                    arguments = (*product.args, "identity", residual)
                    return _replace(x, _call(x.graph, ops.finished_linear.default, *arguments))
    return None


def _fuse_norm(quantize: Node, y: Node, rotate: bool) -> list[Node] | None:
    candidates = ((kind, found) for kind, pattern in NORMS for found in matches(pattern, y, {}))
    kind, found = next((pair for pair in candidates if _is_row_norm(pair[1], y)), ("", {}))
    keep = len(y.users) > 1
    if not found or (keep and not y.meta["val"].is_contiguous()):
        return None
    kind = "rms_rounded" if kind == "rms" and y.target is aten.mul.Tensor else kind
    x, graph = found["x"], y.graph
    with graph.inserting_before(y):
        parameters = found["weight"], found.get("bias"), found["eps"], kind, rotate, keep
        fused = _call(graph, ops.norm_quantize.default, x, None, *parameters)
        kept, *results = (_call(graph, operator.getitem, fused, i) for i in range(3))
    y.replace_all_uses_with(kept, lambda user: user is not quantize)
    _take_over(quantize, results)
    _erase_if_unused(kept)
    if len(x.users) == 1 and (terms := _terms(x)):
        fused.args = (*terms, *parameters)
        _erase_if_unused(x)
    else:
        _add_in_matmul(x)
    return results


def _fuse_activation(quantize: Node, y: Node, rotate: bool) -> None:
    for name, pattern in ACTIVATIONS if len(y.users) == 1 else ():
        for found in matches(pattern, y, {}):
            if all(_is_like(operand, y) for operand in found.values()):
                with y.graph.inserting_before(quantize):
                    arguments = found["x"], found.get("multiplier"), name, rotate
                    fused = _call(y.graph, ops.activation_quantize.default, *arguments)
                return _replace(quantize, fused)
    return None


def _take_over(quantize: Node, results: list[Node]) -> None:
    for reader in list(quantize.users):
        _replace(reader, results[reader.args[1]])  # type: ignore[index]


def _join_siblings(quantized: Node) -> None:
    """Those whose weights are the graph's inputs, and so are ready when the first one runs."""
    readers = {reader for item in quantized.users for reader in item.users}
    products = sorted(
        node
        for node in readers
        if node.target is ops.linear.default
        and all(source.op == "placeholder" for source in node.all_input_nodes[2:])
    )
    shared = {(*node.args[:2], node.args[5:]) for node in products}
    if len(shared) > 1 or not 2 <= len(products) <= _MOST_SIBLINGS:
        return
    first, graph = products[0], quantized.graph
    layers = ([node.args[i] for node in products] for i in (2, 3, 4))
    with graph.inserting_before(first):
        joined = _call(graph, ops.sibling_linears.default, *first.args[:2], *layers, first.args[5])
        results = [_call(graph, operator.getitem, joined, i) for i in range(len(products))]
    for product, result in zip(products, results, strict=True):
        _replace(product, result)


def _fuse(node: Any) -> None:
    if node.kwargs or node.args[1:] not in ((), (True,)):
        return
    y, rotate = node.args[0], node.target is ops.quantize_rotated.default
    quantize, *twins = sorted(u for u in y.users if (u.target, u.args) == (node.target, node.args))
    for twin in twins:
        _replace(twin, quantize)
    items: dict[Any, Node] = {}
    for item in sorted(quantize.users):
        if items.setdefault(item.args[1], item) is not item:
            _replace(item, items[item.args[1]])
    _join_siblings(quantize)
    value = y.meta["val"]
    width = value.shape[-1]
    is_fusable = value.dtype in HALF_DTYPES and isinstance(width, int) and can_fuse_width(width)
    if is_fusable and not _fuse_norm(quantize, y, rotate):
        _fuse_activation(quantize, y, rotate)


def fuse_quantizers(graph: Graph) -> None:
    for node in reversed(list(graph.nodes)):
        if node.target in (ops.quantize.default, ops.quantize_rotated.default) and not node._erased:
            _fuse(node)
