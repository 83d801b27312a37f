"""Installs our pass over Inductor's graphs, and makes it part of the key of Inductor's caches."""

import functools
import hashlib
import importlib
from pathlib import Path
from typing import Any

from torch import fx

from archfit_ops._compat.inductor import (
    CustomGraphPass,
    post_grad_passes,
    register_fallback,
    set_post_grad_pass,
)
from archfit_ops._compat.torch import schema_of
from archfit_ops.operators.registration import BACKWARD_OPERATORS, FAKES, ops


@functools.cache
def source_digest() -> str:
    """Returns a hash of our passes, and of the fake kernels that compiled graphs rely on.

    The fake kernels matter because they give the shapes and strides of our operators' results.
    """
    package = Path(__file__).parents[2]
    patterns = ("fusion/inductor/*.py", "operators/*.py", "_compat/inductor.py")
    files = sorted(file for pattern in patterns for file in package.glob(pattern))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


@functools.cache
def _declare_operators() -> None:
    """Registers our operators as Inductor fallbacks, which keeps compilation fast.

    On meeting an operator that it does not know, torch 2.11 formats the whole graph before it as a
    tree. The time for that doubles with each residual block.
    """
    for name in (*FAKES, *BACKWARD_OPERATORS, "quantize_plain", "weights_match"):
        if not schema_of(operator := getattr(ops, name).default).is_mutable:
            register_fallback(operator)


def _drop_copies(graph: fx.Graph) -> None:
    """Removes the `copy_without_gradient` calls on computed values.

    They exist only to make a backward pass raise, and any backward pass has been traced by now.
    """
    for node in graph.find_nodes(op="call_function", target=ops.copy_without_gradient.default):
        if isinstance(result := node.args[0], fx.Node) and result.op == "call_function":
            node.replace_all_uses_with(result)
            graph.erase_node(node)


class GraphPass(CustomGraphPass):
    """Runs the passes that were installed before, and then ours. Inductor has only one slot."""

    def __init__(self, others: list[Any]) -> None:
        self.others, self.digest = others, source_digest()

    def __call__(self, graph: fx.Graph) -> None:
        for other in self.others:
            other(graph)
        _declare_operators()
        _drop_copies(graph)
        importlib.import_module("archfit_ops.fusion.inductor.rewrites").fuse_quantizers(graph)

    def uuid(self) -> Any:
        """Returns the cache key, or None, which turns caching off, if another pass has no key."""
        keys = [other.uuid() if hasattr(other, "uuid") else None for other in self.others]
        return None if None in keys else (self.digest, *keys)


def install() -> None:
    passes = post_grad_passes()
    if not any(isinstance(each, GraphPass) for each in passes):
        set_post_grad_pass(GraphPass(passes))
