"""Evaluates the expressions that are known without running a method, such as `len(self.layers)`."""

import ast
import operator
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from archfit_ops._compat.torch import CHILDREN_ATTRIBUTE

_ARITHMETIC: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
}


def known_integer(node: ast.expr, known: Mapping[str, Any]) -> int:
    """Returns the expression's integer value, or raises `LookupError` if that is not certain.

    `known` maps the variables whose values are certain to those values.
    """
    if not isinstance(found := _evaluate(node, known), int):
        raise LookupError(ast.dump(node))
    return found


def is_known_none(node: ast.expr, known: Mapping[str, Any]) -> bool:
    try:
        return _evaluate(node, known) is None
    except LookupError:
        return False


def _evaluate(node: ast.expr, known: Mapping[str, Any]) -> Any:
    match node:
        case ast.Constant(value):
            return value
        case ast.Name(name):
            return known[name]
        # Only `__dict__` is read, since a property would run the model's code.
        case ast.Attribute(owner, name):
            attributes = getattr(_evaluate(owner, known), "__dict__", {})
            return attributes[name] if name in attributes else attributes[CHILDREN_ATTRIBUTE][name]
        case ast.Call(ast.Name("len"), [argument]):
            if isinstance(found := _evaluate(argument, known), nn.ModuleList | nn.Sequential):
                return len(found)
        case ast.UnaryOp(ast.USub(), operand):
            return -known_integer(operand, known)
        case ast.BinOp(left, kind, right):
            first, second = known_integer(left, known), known_integer(right, known)
            if second or not isinstance(kind, ast.FloorDiv):
                return _ARITHMETIC[type(kind)](first, second)
    raise LookupError(ast.dump(node))
