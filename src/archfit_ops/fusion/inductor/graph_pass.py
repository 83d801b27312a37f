"""Our pass over Inductor's graphs, which is part of the key of Inductor's caches."""

import functools
import hashlib
import importlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import fx
from torch._inductor import config

from archfit_ops.operators.registration import BACKWARD_OPERATORS, FAKES, ops

__all__ = ["CustomGraphPass", "GraphPass", "install", "source_digest"]

if TYPE_CHECKING or torch.__version__ >= "2.6":
    from torch._inductor.custom_graph_pass import CustomGraphPass
else:
    CustomGraphPass = object  # such a torch pickles the pass into its key, and so its digest


@functools.cache
def source_digest() -> str:
    """Covers our passes, and the fakes whose shapes and strides a compiled graph relies on."""
    package = Path(__file__).parents[2]
    files = sorted([*package.glob("fusion/inductor/*.py"), *package.glob("operators/*.py")])
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


@functools.cache
def _declare_operators() -> None:
    """On meeting an operator that it does not know, torch 2.11 formats the whole graph before it
    as a tree. That takes twice as long for each residual block.
    """
    from torch._inductor.lowering import constrain_to_fx_strides, make_fallback

    for name in (*FAKES, *BACKWARD_OPERATORS, "quantize_plain", "weights_match"):
        if not (operator := getattr(ops, name).default)._schema.is_mutable:
            make_fallback(operator, constrain_to_fx_strides)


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
    present: Any = config.post_grad_custom_post_pass
    passes = list(present) if isinstance(present, list | tuple) else [present] if present else []
    if not any(isinstance(each, GraphPass) for each in passes):
        config.post_grad_custom_post_pass = GraphPass(passes)
