"""Lets one token's attention read grouped keys and values in place, instead of repeating them.

With grouped-query attention and a mask, transformers copies the cache once for each query head of a
group. This pass treats a group's heads as several queries of one head instead. It works on Dynamo's
graph, where attention is still one call that is the same on every device.
"""

import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import is_concrete_int
from torch.nn import functional

from archfit_ops._compat.inductor import CustomGraphPass
from archfit_ops.fusion.inductor.graph_pass import source_digest

_CANNOT_WRITE = (operator.getitem, operator.mul, "expand", "reshape", "contiguous", "size")


def _shape(node: Any) -> tuple[Any, ...]:
    """Returns the node's shape, with an int for each size that the graph's guards have fixed.

    torch 2.11 leaves such a size as a symbol.
    """
    shape = getattr(getattr(node, "meta", {}).get("example_value"), "shape", ())
    return tuple(int(size) if is_concrete_int(size) else size for size in shape)


def _is_method(node: Any, name: str) -> bool:
    return isinstance(node, fx.Node) and node.op == "call_method" and node.target == name


def _may_reshape_in_place(node: fx.Node) -> bool:
    """Returns whether the node may change a tensor's shape in place, as `squeeze_` does."""
    name = getattr(node.target, "__name__", str(node.target)).partition(".")[0]
    if name.startswith("_") or not name.endswith("_") or not hasattr(torch.ops.aten, name):
        return False
    found = getattr(torch.ops.aten, name)
    return any(torch.Tag.inplace_view in getattr(found, each).tags for each in found.overloads())


def _is_fixed_at_one(size: Any) -> bool:
    return isinstance(size, int) and size == 1


def _groups_in(repeated: Any, attention: fx.Node) -> tuple[int, int] | None:
    """Returns (heads, repeats) if the node is `x[:, :, None].expand(...).reshape(...)`, or None."""
    if not (_is_method(repeated, "reshape") and _is_method(expanded := repeated.args[0], "expand")):
        return None
    match _shape(expanded.args[0]), _shape(expanded):
        case (_, _, once, _, _), (batch, int(heads), int(times), *rest) if _is_fixed_at_one(once):
            merges_them = _shape(repeated) == (batch, heads * times, *rest)
        case _:
            return None
    # Attention will read the original, so nothing may have written to either since the copy.
    node = repeated
    while node is not attention and node.target in _CANNOT_WRITE:
        node = node.next
    return (heads, times) if merges_them and node is attention else None


def _foldable_groups(attention: fx.Node) -> tuple[int, int] | None:
    """Returns (key heads, query heads for each) if this attention can be folded, or None."""
    options = attention.kwargs
    if len(attention.args) != 3 or options.get("is_causal") or options.get("dropout_p"):
        return None
    query, key, value = attention.args
    groups = _groups_in(key, attention)
    if groups is None or groups != _groups_in(value, attention):
        return None
    is_one_token = len(shape := _shape(query)) == 4 and _is_fixed_at_one(shape[2])
    mask_serves_all_heads = all(map(_is_fixed_at_one, _shape(options.get("attn_mask"))[-3:-2]))
    return groups if is_one_token and mask_serves_all_heads and shape[1] == _shape(key)[1] else None


def _fold(attention: Any, groups: tuple[int, int]) -> None:
    """Replaces the attention with one on the unrepeated keys and values."""
    graph, method = attention.graph, attention.graph.call_method
    query, *repeated = attention.args
    with graph.inserting_before(attention):
        queries = method("unflatten", (method("squeeze", (query, 2)), 1, groups))
        originals = [method("select", (node.args[0], 2, 0)) for node in repeated]
        folded = graph.call_function(attention.target, (queries, *originals), attention.kwargs)
        result = method("unsqueeze", (method("flatten", (folded, 1, 2)), 2))
    attention.replace_all_uses_with(result)
    graph.erase_node(attention)


# Instances must compare equal, or transformers sees a changed config and compiles again.
@dataclass(frozen=True)
class FoldQueryGroups(CustomGraphPass):
    def __call__(self, graph: fx.Graph) -> None:
        if any(map(_may_reshape_in_place, graph.nodes)):
            return  # Dynamo records each tensor's last shape, which attention may not have seen
        for node in list(graph.nodes):
            is_attention = node.target is functional.scaled_dot_product_attention
            if is_attention and (groups := _foldable_groups(node)):
                _fold(node, groups)

    def uuid(self) -> str:
        return source_digest()
