"""Replaces expressions such as `relu(layer(x))` in a syntax tree by calls into `fused_calls`."""

import ast
import contextlib
import itertools
from copy import deepcopy
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from archfit_ops.fusion.eager.sites import LinearReference, Site
from archfit_ops.layers.activations import UNPATCHED_FUNCTIONS, activation_in_call

# The function gets `fused_calls` as one more argument, so the user's globals stay as they are.
ARGUMENT = "_archfit_fused_calls"
_INNER_SCOPES = (ast.Lambda, ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_GOES_ON_AFTER_AN_ERROR = {"Try", "TryStar", "With"}


@dataclass(frozen=True)
class FusableNames:
    """The names of a module's attributes that may take part in a fused expression.

    They only choose what to replace. Each call checks again what the attributes hold.
    """

    linears: frozenset[str]
    containers: frozenset[str]  # containers that hold frozen Linears
    activations: frozenset[str]


def _attribute_of_self(node: ast.AST) -> str | None:
    match node:
        case ast.Attribute(ast.Name("self"), name):
            return name
    return None


def _only_argument(node: ast.AST | None) -> ast.expr | None:
    match node:
        case ast.Call(args=[argument]) if not isinstance(argument, ast.Starred):
            return argument
    return None


def _names_in(node: ast.AST) -> list[str]:
    return [each.id for each in ast.walk(node) if isinstance(each, ast.Name)]


def _key_in(node: ast.expr | None) -> int | str | slice:
    """Returns a subscript's constant key or slice, or else a slice that picks every layer."""
    with contextlib.suppress(ValueError, TypeError):
        if isinstance(node, ast.Slice):
            bounds = node.lower, node.upper, node.step
            key = slice(*(bound and ast.literal_eval(bound) for bound in bounds))
            key.indices(0)  # raises for a slice that no list takes, such as `[::0]`
            return key
        if node and isinstance(single := ast.literal_eval(node), int | str):
            return single
    return slice(None)


def _fused_call(name: str, activated: Any, *others: Any) -> ast.Call:
    """Returns the syntax for a call of `fused_calls.<name>` that replaces these calls."""
    first = activated.args[0]
    function = ast.Attribute(ast.Name(ARGUMENT, ast.Load()), name, ast.Load())
    callees = [call.func for call in (*others, activated, first)]
    call = ast.Call(function, [*callees, first.args[0]], activated.keywords)
    return ast.copy_location(call, first.func)  # a traceback then shows the Linear's call


class Replacer(ast.NodeTransformer):
    """Rewrites a `forward`'s syntax tree, and lists the replaced expressions in `sites`."""

    def __init__(self, forward: Any, fusable: FusableNames) -> None:
        self._code, self._globals, self._fusable = forward.__code__, forward.__globals__, fusable
        self._variables: dict[str, LinearReference] = {}  # variables that hold a container's layers
        self.sites: list[Site] = []

    def _layer_in(self, call: Any) -> LinearReference | None:
        """Returns the Linear that this expression calls, or None."""
        if not _only_argument(call) or call.keywords:
            return None
        match call.func:
            case ast.Name(variable):
                return self._variables.get(variable)
            case ast.Subscript(_, ast.Name() | ast.Constant() | ast.UnaryOp(_, ast.Constant())):
                return self._part_of_container(call.func)
        name = _attribute_of_self(call.func)
        return LinearReference(name) if name and name in self._fusable.linears else None

    def _part_of_container(self, node: ast.AST) -> LinearReference | None:
        held, key = (node.value, node.slice) if isinstance(node, ast.Subscript) else (node, None)
        name = _attribute_of_self(held)
        return (
            LinearReference(name, _key_in(key))
            if name and name in self._fusable.containers
            else None
        )

    def _global(self, node: ast.expr) -> object:
        """Returns the object that a global name such as `F.relu` refers to, ignoring monkeypatches.

        A patch may be undone later, and each fused call checks for one anyway.
        """
        match node:
            case ast.Name(name) if name not in self._code.co_varnames:
                return self._globals.get(name)
            case ast.Attribute(owner, name) if isinstance(found := self._global(owner), ModuleType):
                return UNPATCHED_FUNCTIONS.get((found, name), vars(found).get(name))
        return None

    def _is_activation(self, call: Any) -> bool:
        if not _only_argument(call):
            return False
        options = {k.arg: k.value.value for k in call.keywords if isinstance(k.value, ast.Constant)}
        is_own = _attribute_of_self(call.func) in self._fusable.activations
        is_known = is_own or activation_in_call(self._global(call.func), options)
        return bool(is_known) and len(options) == len(call.keywords)

    def _is_activated_layer(self, call: Any) -> bool:
        return self._is_activation(call) and bool(self._layer_in(call.args[0]))

    def _is_gated(self, activated: Any, up: Any) -> bool:
        """Returns whether the operands are `act(first(x))` and `up(x)`, for one variable `x`."""
        if not (self._is_activated_layer(activated) and self._layer_in(up)):
            return False
        x = activated.args[0].args[0]
        return isinstance(x, ast.Name) and ast.dump(x) == ast.dump(up.args[0])

    def _replacement(self, name: str, activated: Any, *others: Any) -> ast.Call:
        """Records a site and returns its fused call.

        `others` are the calls of the other Linears, the outermost first.
        """
        first = activated.args[0]
        layers = tuple(filter(None, map(self._layer_in, (first, *reversed(others)))))
        self.sites.append(Site(layers, _attribute_of_self(activated.func)))
        first.args[0] = self.visit(first.args[0])
        return _fused_call(name, activated, *others)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if self._is_activated_layer(node):
            return self._replacement("activated", node)
        match node.args[0] if self._layer_in(node) else None:
            case inner if self._is_activated_layer(inner):
                return self._replacement("mlp", inner, node)
            case ast.BinOp(activated, ast.Mult(), up) if self._is_gated(activated, up):
                return self._replacement("gated_mlp", activated, node, up)
        return self.generic_visit(node)

    def visit(self, node: ast.AST) -> Any:
        # Bindings are noted again in order, since a variable may serve several containers in turn.
        self._note_binding(node)
        return node if isinstance(node, _INNER_SCOPES + _COMPREHENSIONS) else super().visit(node)

    def _only_activates(self, first: ast.stmt, second: ast.stmt) -> bool:
        """Returns whether these are `x = layer(variable)`, then `x = act(x)` or `return act(x)`."""
        match first:
            case ast.Assign([ast.Name(x)], ast.Call(args=[ast.Name()]) as product):
                is_private = x in self._code.co_varnames and x not in self._code.co_cellvars
            case _:
                return False
        match second:
            case ast.Return(call):
                pass
            case ast.Assign([ast.Name(same)], call) if same == x:
                pass
            case _:
                return False
        activates_it = self._is_activation(call) and getattr(_only_argument(call), "id", None) == x
        return is_private and activates_it and bool(self._layer_in(product))

    def _join_statements(self, block: list[Any]) -> None:
        """Merges each Linear's statement with its activation's, so that the pair can be fused.

        The merged statement goes under an `if`, whose `else` keeps both for calls that cannot fuse.
        """
        for first, second in list(itertools.pairwise(block)):
            if self._only_activates(first, second):
                joined = deepcopy(second)
                joined.value.args[0] = deepcopy(first.value)
                choice = ast.If(
                    _fused_call("activation_for", joined.value), [joined], [first, second]
                )
                place = block.index(first)
                block[place : place + 2] = [ast.copy_location(choice, first)]

    def _note_variables(self, target: ast.AST, source: ast.AST) -> None:
        """Records which variables in `target` get a container's layers from `source`."""
        match target, source:
            case _, ast.Call(ast.Name("reversed" | "list" | "tuple"), [items]):
                self._note_variables(target, items)
            case ast.Tuple(targets), ast.Call(ast.Name("zip"), sources) if not any(
                isinstance(each, ast.Starred) for each in (*targets, *sources)
            ):
                for pair in zip(targets, sources, strict=False):
                    self._note_variables(*pair)
            case ast.Tuple([_, item]), ast.Call(ast.Name("enumerate"), [items, *_]):
                self._note_variables(item, items)
            case _:
                if layer := next(
                    filter(None, map(self._part_of_container, ast.walk(source))), None
                ):
                    self._variables |= dict.fromkeys(_names_in(target), layer)

    def _note_binding(self, node: ast.AST) -> None:
        match node:
            case ast.For(target, source) | ast.Assign([target], ast.Subscript() as source):
                self._note_variables(target, source)

    def replace_in(self, function: ast.FunctionDef) -> None:
        nodes = list(ast.walk(function))
        for node in nodes:
            self._note_binding(node)
        # Statements are not merged in a function with `try` or `with`. After an error or a
        # `return`, its code could read the Linear's own result, which the merged statement never
        # assigns.
        if _GOES_ON_AFTER_AN_ERROR.isdisjoint(type(node).__name__ for node in nodes):
            for node in nodes:
                if node is function or isinstance(node, ast.For | ast.While | ast.If):
                    self._join_statements(node.body)
                    self._join_statements(getattr(node, "orelse", []))
        function.body = list(map(self.visit, function.body))
        function.args.kwonlyargs.append(ast.arg(ARGUMENT))
        function.args.kw_defaults.append(None)
