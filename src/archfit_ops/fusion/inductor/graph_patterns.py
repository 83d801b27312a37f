"""Finds norms and activations in an Inductor graph, where they are broken into small operators."""

import math
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Node

from archfit_ops.operators.checks import FLOAT_DTYPES

aten = torch.ops.aten
# A pattern is a tuple of an operator and its arguments' patterns, a number, or a name that matches
# anything. Bindings map each such name to what it matched.
Bindings = dict[str, Any]


def _mul(a: Any, b: Any) -> Any:
    return aten.mul, a, b


def _add(a: Any, b: Any) -> Any:
    return aten.add, a, b


def _gelu(inner: Any) -> Any:
    return _mul(_mul("x", 0.5), _add(inner, 1))


def _gelu_tanh(cube: Any) -> Any:
    return _gelu((aten.tanh, _mul(_add("x", _mul(cube, 0.044715)), math.sqrt(2 / math.pi))))


_RMS = _mul("x", (aten.rsqrt, _add((aten.mean, (aten.pow, "x", 2), "dims", True), "eps")))
_VARIANCE, _MEAN = ((operator.getitem, (aten.var_mean, "x", "dims"), i) for i in range(2))
_LAYER = _mul((aten.sub, "x", _MEAN), (aten.rsqrt, _add(_VARIANCE, "eps")))
_WEIGHTED_LAYERS = [
    ("layer_offset", _mul(_LAYER, _add("weight", 1))),
    ("layer", _mul(_LAYER, "weight")),
]
# A norm's weight and bias may be its parameters, or computed values, as in a diffusion model.
NORMS = [
    ("rms_offset", _mul(_RMS, _add("weight", 1))),
    ("rms", _mul(_RMS, "weight")),
    ("rms", _RMS),
    *((kind, _add(pattern, "bias")) for kind, pattern in _WEIGHTED_LAYERS),
    *_WEIGHTED_LAYERS,
    ("layer", _LAYER),
]
PLAIN_ACTIVATIONS = [
    ("silu", (aten.div, "x", _add((aten.exp, (aten.neg, "x")), 1))),
    ("silu", _mul("x", (aten.sigmoid, "x"))),
    ("gelu", _gelu((aten.erf, _mul("x", math.sqrt(0.5))))),
    ("gelu_tanh", _gelu_tanh(_mul(_mul("x", "x"), "x"))),
    ("gelu_tanh", _gelu_tanh((aten.pow, "x", 3))),
    ("relu", (aten.relu, "x")),
]
ACTIVATIONS = PLAIN_ACTIVATIONS + [
    (name, _mul(pattern, "multiplier")) for name, pattern in PLAIN_ACTIVATIONS
]


def without_casts(node: Any) -> Any:
    """Returns the node's value before any float casts, which Inductor also drops when it fuses."""
    while isinstance(node, Node) and node.target is torch.ops.prims.convert_element_type.default:
        source: Any = node.args[0]
        if not {node.meta["val"].dtype, source.meta["val"].dtype} <= set(FLOAT_DTYPES):
            break
        node = source
    return node


def matches(pattern: Any, node: Any, found: Bindings) -> Iterator[Bindings]:
    """Yields the bindings for each way in which the node matches, extending those in `found`."""
    node = without_casts(node)
    if isinstance(pattern, str):
        if found.get(pattern, node) == node:
            yield {**found, pattern: node}
    elif not isinstance(pattern, tuple):
        if isinstance(node, int | float) and math.isclose(node, pattern):
            yield found
    elif isinstance(node, Node):
        target, *arguments = pattern
        keywords = {"correction": 0, "keepdim": True} if target is aten.var_mean else {}
        if (
            getattr(node.target, "overloadpacket", node.target) is target
            and node.kwargs == keywords
        ):
            yield from _each_matches(arguments, node.args, found)
            if target in (aten.mul, aten.add):
                yield from _each_matches(arguments, node.args[::-1], found)


def _each_matches(
    patterns: list[Any], nodes: tuple[Any, ...], found: Bindings
) -> Iterator[Bindings]:
    if not patterns and not nodes:
        yield found
    elif len(patterns) == len(nodes):
        for so_far in matches(patterns[0], nodes[0], found):
            yield from _each_matches(patterns[1:], nodes[1:], so_far)
