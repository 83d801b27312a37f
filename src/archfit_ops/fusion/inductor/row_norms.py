"""Fuses a LayerNorm or an RMS norm into its quantizer, with the addition that makes its input."""

from typing import Any

import torch
from torch.fx import Node

from archfit_ops.fusion.inductor.editing import (
    broadcasts_to,
    call_for_items,
    erase_if_unused,
    is_call,
    is_like,
    replace,
    replace_results,
)
from archfit_ops.fusion.inductor.graph_patterns import NORMS, Bindings, matches
from archfit_ops.operators.registration import ops

aten = torch.ops.aten


def _is_row_norm(found: Bindings, y: Node) -> bool:
    return (
        is_like(found["x"], y)
        and all(broadcasts_to(found[key], y) for key in ("weight", "bias") if key in found)
        and found["dims"] in ([-1], [y.meta["val"].dim() - 1])
        and isinstance(found["eps"], float)
    )


def _operands(node: Any, target: Any, like: Node) -> list[tuple[Node, Node]]:
    """Returns the operands of a call of `target`, in each order that fits the fused kernel.

    The first must have the shape of `like`, and the second must broadcast to it.
    """
    orders = (node.args, node.args[::-1]) if is_call(node, target) and not node.kwargs else ()
    return [(a, b) for a, b in orders if is_like(a, like) and broadcasts_to(b, like)]


def _without_division_by_one(branch: Node) -> Node:
    """Returns the node's value before a division by 1, which diffusers' attention ends with."""
    does_nothing = is_call(branch, aten.div.Tensor) and branch.args[1] == 1
    source: Any = branch.args[0] if does_nothing else None
    return source if is_like(source, branch) else branch


def _add_in_norm(x: Node, total: Node) -> None:
    """Moves the addition that makes `x` into the fused norm, with any gate that multiplies a term.

    `total` is the norm's first result, the sum, which then replaces `x`.
    """
    norm: Any = total.args[0]
    readers = [user for user in x.users if user is not norm]
    if any(reader < norm for reader in readers) or (readers and not x.meta["val"].is_contiguous()):
        return
    sums = _operands(x, aten.add.Tensor, x)
    gated: list[tuple[Node, Node, Node | None]] = [
        (base, *factors)
        for base, branch in sums
        for factors in _operands(branch, aten.mul.Tensor, x)
        if len(branch.users) == 1
    ]
    if ways := gated or [
        (_without_division_by_one(base), _without_division_by_one(branch), None)
        for base, branch in sums
    ]:
        _, _, _, *terms, _, keep = norm.args
        norm.args = (*ways[0], *terms, bool(readers), keep)
        if readers:
            total.meta["val"] = x.meta["val"].new_empty(x.meta["val"].shape)
            norm.meta["val"] = (total.meta["val"], *norm.meta["val"][1:])
        replace(x, total)


def _add_bias_in_norm(x: Node, norm: Node) -> None:
    """Moves the bias of the convolution that makes `x` into the fused norm.

    Inductor would otherwise add that bias in a separate pass.
    """
    is_pixels = is_call(x, aten.permute.default) and x.args[1] == [0, 2, 3, 1]
    conv: Any = x.args[0] if is_pixels and len(x.users) == 1 else None
    is_alone = is_call(conv, aten.convolution.default) and len(conv.users) == 1
    if is_alone and broadcasts_to(conv.args[2], x):
        norm.update_arg(1, conv.args[2])
        conv.update_arg(2, None)


def fuse_norm(quantize: Node, y: Node, rotate: bool) -> bool:
    """Fuses the norm that makes `y` into its quantizer, and returns whether it did."""
    candidates = ((kind, found) for kind, pattern in NORMS for found in matches(pattern, y, {}))
    kind, found = next((pair for pair in candidates if _is_row_norm(pair[1], y)), ("", {}))
    keep = len(y.users) > 1
    if not found or (keep and not y.meta["val"].is_contiguous()):
        return False
    kind = "rms_rounded" if kind == "rms" and y.target is aten.mul.Tensor else kind
    x, graph = found["x"], y.graph
    with graph.inserting_before(y):
        terms = found.get("weight"), found.get("bias"), found["eps"], kind
        arguments = x, None, None, *terms, rotate, False, keep
        total, kept, *results = call_for_items(graph, ops.add_norm_quantize.default, *arguments)
    y.replace_all_uses_with(kept, lambda user: user is not quantize)
    replace_results(quantize, results)
    if x not in terms:  # in norm(x) * x, x is also the weight and must be computed first
        _add_bias_in_norm(x, total.all_input_nodes[0])
        _add_in_norm(x, total)
    for result in (total, kept):
        erase_if_unused(result)
    return True
