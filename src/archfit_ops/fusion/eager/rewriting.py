"""Finds activations of frozen Linears anywhere in a `forward`, and makes a copy that fuses them.

The copy differs only in expressions such as `relu(layer(x))`, each of which becomes one call into
`fused_calls`. No variable holds the value in between, so the rest of the code cannot tell.
"""

import ast
import functools
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from types import CodeType, FunctionType
from typing import Any

from torch import nn

from archfit_ops.fusion.eager import fused_calls
from archfit_ops.fusion.eager.children import is_left_alone
from archfit_ops.fusion.eager.source import DEFERRED_NODES
from archfit_ops.layers.activations import activation_in_call
from archfit_ops.layers.forms import form_of
from archfit_ops.layers.linear import FROZEN_LINEARS
from archfit_ops.models.definitions import definition, edited_code

_FUNCTION_NAMES = ("relu", "gelu", "silu")
# The copy gets `fused_calls` as one more argument, so the user's globals stay as they are.
_ARGUMENT = "_archfit_fused_calls"
_READ_ALL_VARIABLES = {"locals", "vars"}
_INNER_SCOPES = (ast.Lambda, ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


@dataclass(frozen=True)
class Parts:
    """The names of a module's attributes. They only choose what to rewrite: each call checks."""

    linears: frozenset[str]
    siblings: frozenset[str]  # Linears that already share a quantization
    containers: frozenset[str]  # of Linears
    activations: frozenset[str]


def parts_of(module: nn.Module, siblings: frozenset[str]) -> Parts:
    def is_linear(child: Any) -> bool:
        return isinstance(child, nn.Module) and form_of(child) in FROZEN_LINEARS

    def holds_linears(child: Any) -> bool:
        is_container = isinstance(child, nn.ModuleList | nn.ModuleDict | nn.Sequential)
        return is_container and any(map(is_linear, child.children()))

    def names(test: Callable[[Any], object]) -> frozenset[str]:
        attributes = vars(module) | module._modules
        return frozenset(name for name, value in attributes.items() if test(value))

    activations = names(lambda value: activation_in_call(value, {}) and not is_left_alone(value))
    return Parts(names(is_linear), siblings, names(holds_linears), activations)


def _attribute_of_self(node: ast.expr) -> str | None:
    match node:
        case ast.Attribute(ast.Name("self"), name):
            return name
    return None


def _is_path(node: ast.expr) -> bool:
    """Whether it is like `a.b.c`, which may be looked up a little earlier than it was."""
    return isinstance(node, ast.Name) or (isinstance(node, ast.Attribute) and _is_path(node.value))


def _only_argument(node: Any) -> Any:
    match node:
        case ast.Call(args=[argument]) if not isinstance(argument, ast.Starred):
            return argument
    return None


class _Rewriter(ast.NodeTransformer):
    def __init__(self, parts: Parts, variables: tuple[str, ...]) -> None:
        self._parts, self._variables = parts, variables

    def _is_linear(self, node: Any) -> bool:
        if not _only_argument(node) or node.keywords:
            return False
        match node.func:
            case ast.Name(name):
                return name in self._variables and bool(self._parts.containers)
            case ast.Subscript(
                container, ast.Name() | ast.Constant() | ast.UnaryOp(_, ast.Constant())
            ):
                return _attribute_of_self(container) in self._parts.containers
        return _attribute_of_self(node.func) in self._parts.linears

    def _is_activation(self, node: Any) -> bool:
        if not (_only_argument(node) and _is_path(node.func)):
            return False
        is_known = ast.unparse(node.func).rpartition(".")[2] in _FUNCTION_NAMES
        is_own = _attribute_of_self(node.func) in self._parts.activations
        has_plain_options = all(k.arg and isinstance(k.value, ast.Constant) for k in node.keywords)
        return (is_known or is_own) and has_plain_options

    def _is_activated_linear(self, node: Any) -> bool:
        return self._is_activation(node) and self._is_linear(node.args[0])

    def _gains_alone(self, node: Any) -> bool:
        is_activated = self._is_activated_linear(node)
        return is_activated and _attribute_of_self(node.args[0].func) not in self._parts.siblings

    def _is_gate(self, activated: Any, other: Any) -> bool:
        if not (self._is_activated_linear(activated) and self._is_linear(other)):
            return False
        x, same = activated.args[0].args[0], other.args[0]
        return isinstance(x, ast.Name) and ast.dump(x) == ast.dump(same)

    def _call(self, name: str, node: ast.Call, activated: Any, *before: ast.expr) -> ast.Call:
        product = activated.args[0]
        function = ast.Attribute(ast.Name(_ARGUMENT, ast.Load()), name, ast.Load())
        arguments = [*before, activated.func, product.func, self.visit(product.args[0])]
        return ast.copy_location(ast.Call(function, arguments, activated.keywords), node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if self._gains_alone(node):
            return self._call("activated", node, node)
        match node.args[0] if self._is_linear(node) else None:
            case inner if self._gains_alone(inner):
                return self._call("mlp", node, inner, node.func)
            case ast.BinOp(gate, ast.Mult(), ast.Call() as up) if self._is_gate(gate, up):
                return self._call("gate_times_up", node, gate, node.func, up.func)
            case ast.BinOp(ast.Call() as up, ast.Mult(), gate) if self._is_gate(gate, up):
                return self._call("up_times_gate", node, gate, node.func, up.func)
        return self.generic_visit(node)

    def visit(self, node: ast.AST) -> Any:
        return node if isinstance(node, _INNER_SCOPES + _COMPREHENSIONS) else super().visit(node)

    def _takes_over(self, first: Any, second: Any) -> bool:
        """Whether `second` only passes on the variable that `first` sets, and then drops it."""
        match first, second:
            case (
                ast.Assign([ast.Name(variable)], value),
                ast.Assign([ast.Name(_)], call) | ast.Return(call),
            ):
                is_dropped = all(ast.unparse(t) == variable for t in getattr(second, "targets", ()))
                uses = [n for n in ast.walk(call or second) if getattr(n, "id", None) == variable]
                is_pattern = (self._is_linear(value) and self._is_activation(call)) or (
                    self._is_activated_linear(value) and self._is_linear(call)
                )
                # A `:=` in the first could change what the second calls.
                assigns = any(isinstance(n, ast.NamedExpr) for n in ast.walk(value))
                return is_pattern and is_dropped and uses == [_only_argument(call)] and not assigns
        return False

    def join_statements(self, block: list[Any]) -> None:
        """Turns `x = layer(x)` and `x = relu(x)` into `x = relu(layer(x))`."""
        joined: list[Any] = []
        for statement in block:
            if joined and self._takes_over(joined[-1], statement):
                statement.value.args[0] = joined.pop().value
            joined.append(statement)
        block[:] = joined

    def rewrite(self, function: ast.FunctionDef) -> None:
        nodes = list(ast.walk(function))
        # Code that runs later, such as an `except`, could read the variable in between.
        if not any(isinstance(node, (*DEFERRED_NODES, ast.GeneratorExp)) for node in nodes[1:]):
            for node in nodes:
                for _, field in ast.iter_fields(node):
                    if isinstance(field, list):
                        self.join_statements(field)
        function.body = list(map(self.visit, function.body))
        function.args.kwonlyargs.append(ast.arg(_ARGUMENT))
        function.args.kw_defaults.append(None)


@dataclass(frozen=True)
class Rewritten:
    source_code: CodeType
    code: CodeType

    def instead_of(self, forward: Any) -> Any:
        """Returns `forward` itself if it has been patched since."""
        if getattr(forward, "__code__", None) is not self.source_code:
            return forward
        copy = FunctionType(
            self.code, forward.__globals__, None, forward.__defaults__, forward.__closure__
        )
        copy.__kwdefaults__ = {**(forward.__kwdefaults__ or {}), _ARGUMENT: fused_calls}
        return copy


@functools.cache
def rewritten(forward: Any, parts: Parts) -> Rewritten | None:
    found = definition(forward) if parts.linears or parts.containers else None
    source_code = forward.__code__
    if (
        not found
        or hasattr(forward, "__wrapped__")
        or _READ_ALL_VARIABLES & {*source_code.co_names}
    ):
        return None
    rewrite = _Rewriter(parts, source_code.co_varnames).rewrite
    rewrite(trial := deepcopy(found))  # compiling its file would take much longer than this
    has_changed = any(getattr(node, "id", None) == _ARGUMENT for node in ast.walk(trial))
    code = edited_code(forward, rewrite) if has_changed else None
    return code and Rewritten(source_code, code)
