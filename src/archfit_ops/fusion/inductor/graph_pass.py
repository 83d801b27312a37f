"""Our pass over Inductor's graphs, which is part of the key of Inductor's caches."""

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
    """Covers our passes, and the fakes whose shapes and strides a compiled graph relies on."""
    package = Path(__file__).parents[2]
    patterns = ("fusion/inductor/*.py", "operators/*.py", "_compat/inductor.py")
    files = sorted(file for pattern in patterns for file in package.glob(pattern))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


@functools.cache
def _declare_operators() -> None:
    """On meeting an operator that it does not know, torch 2.11 formats the whole graph before it
    as a tree. That takes twice as long for each residual block.
    """
    for name in (*FAKES, *BACKWARD_OPERATORS, "quantize_plain", "weights_match"):
        if not schema_of(operator := getattr(ops, name).default).is_mutable:
            register_fallback(operator)


def _drop_copies(graph: fx.Graph) -> None:
    """They are there to make a backward pass raise, and by now any such pass has been traced."""
    for node in graph.find_nodes(op="call_function", target=ops.copy_without_gradient.default):
        if isinstance(result := node.args[0], fx.Node) and result.op == "call_function":
            node.replace_all_uses_with(result)
            graph.erase_node(node)


class GraphPass(CustomGraphPass):
    """Inductor has one place for such passes, so this also runs those that were there before."""

    def __init__(self, others: list[Any]) -> None:
        self.others, self.digest = others, source_digest()

    def __call__(self, graph: fx.Graph) -> None:
        for other in self.others:
            other(graph)
        _declare_operators()
        _drop_copies(graph)
        importlib.import_module("archfit_ops.fusion.inductor.rewrites").fuse_quantizers(graph)

    def uuid(self) -> Any:
        """None turns the caches off, as a pass without a key would do by itself."""
        keys = [other.uuid() if hasattr(other, "uuid") else None for other in self.others]
        return None if None in keys else (self.digest, *keys)


def install() -> None:
    passes = post_grad_passes()
    if not any(isinstance(each, GraphPass) for each in passes):
        set_post_grad_pass(GraphPass(passes))
