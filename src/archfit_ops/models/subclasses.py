"""Checks whether a subclass of a known layer computes the same thing as that layer."""

import functools
import inspect
import operator
from typing import Any

import torch
from torch import fx, nn
from torch.nn import functional

from archfit_ops._compat.torch import CONV_FORWARD_METHOD

# A `forward` that uses only these names cannot depend on a setting, a global or another method.
_LINEAR_NAMES = {"weight", "bias", "T", "t", "matmul", "linear", "super", "forward"}
_LINEAR_NAMES |= {"torch", "nn", "functional", "F"}
_LINEAR_STEPS = {functional.linear, torch.matmul, "matmul", "t", getattr}
_LINEAR_STEPS |= {operator.matmul, operator.add}


def computes_the_same(cls: type, library_class: type) -> bool:
    methods = ("forward", CONV_FORWARD_METHOD)
    if all(getattr(cls, name, None) is getattr(library_class, name, None) for name in methods):
        return True
    own = cls.__mro__[: cls.__mro__.index(library_class)]
    forwards = tuple(vars(base)["forward"] for base in own if "forward" in vars(base))
    return library_class is nn.Linear and _is_linear(cls, forwards)


@functools.cache
def _is_linear(cls: Any, forwards: tuple[Any, ...]) -> bool:
    """Whether a subclass's own `forward` methods compute exactly what `nn.Linear` does.

    Falcon's Linear is an example: it writes out `input @ weight.T + bias`.
    """
    for forward in forwards:
        if not inspect.isfunction(forward):
            return False
        code = forward.__code__
        has_state = set(code.co_names) - _LINEAR_NAMES or set(code.co_freevars) - {"__class__"}
        has_options = code.co_argcount + code.co_kwonlyargcount != 2
        if has_state or has_options or any(map(inspect.iscode, code.co_consts)):
            return False
    try:
        return _traces_to_linear(cls, has_bias=True) and _traces_to_linear(cls, has_bias=False)
    except Exception:  # a different computation may fail on the test inputs in any way
        return False


def _traces_to_linear(cls: Any, has_bias: bool) -> bool:
    """Whether `forward` traces to only matmuls and additions, and gives a Linear's values."""

    def run(x: Any, weight: Any, bias: Any) -> Any:
        layer = object.__new__(cls)
        vars(layer).update(weight=weight, bias=bias if has_bias else None)
        return cls.forward(layer, x)

    graph = fx.Graph()
    tracer = fx.proxy.GraphAppendingTracer(graph)
    run(*(fx.Proxy(graph.placeholder(name), tracer) for name in ("x", "weight", "bias")))
    if not {node.target for node in graph.nodes if node.op != "placeholder"} <= _LINEAR_STEPS:
        return False
    generator = torch.Generator().manual_seed(0)
    x, weight, bias = (
        torch.randn(shape, generator=generator, dtype=torch.float64, device="cpu")
        for shape in ((2, 3, 5), (7, 5), (7,))
    )
    expected = functional.linear(x, weight, bias if has_bias else None)
    return torch.allclose(run(x, weight, bias), expected, rtol=1e-12, atol=1e-12)
