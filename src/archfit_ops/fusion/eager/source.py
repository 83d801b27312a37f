"""Reads what a `forward` does from its source, which shows every path that a trace would miss."""

import ast
import copy
import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, cast

from torch import nn

from archfit_ops._compat.torch import CHILDREN_ATTRIBUTE
from archfit_ops.models.definitions import definition

# These neither write to a tensor nor run a user's code.
_HARMLESS_METHODS = {"view", "reshape", "transpose", "permute", "contiguous", "unflatten"}
_HARMLESS_METHODS |= {"size", "dim", "split", "chunk", "unbind", "unsqueeze"}
_HARMLESS_NODES = (
    *(ast.Name, ast.Constant, ast.Attribute, ast.Subscript, ast.Slice, ast.Starred, ast.keyword),
    *(ast.Tuple, ast.List, ast.BinOp, ast.UnaryOp, ast.Compare, ast.Expr),
    *(ast.expr_context, ast.operator, ast.unaryop, ast.cmpop),
)
_DEFERRED_NODES = (ast.Lambda, ast.FunctionDef, ast.Try, ast.Global, ast.Nonlocal)
_WAYS_TO_CHILDREN = {"children", "named_children", "modules", "named_modules", CHILDREN_ATTRIBUTE}
_WAYS_TO_CHILDREN |= {"get_submodule", "getattr", "__getattr__", "__dict__"}
# The first renames keyword arguments, and the second notes which module is running.
_HARMLESS_DECORATORS = ("transformers.utils.deprecation", "kernels.")


def _definition(function: Callable[..., Any]) -> ast.FunctionDef | None:
    found = definition(function)
    return (
        found if found and inspect.unwrap(function).__code__.co_varnames[:1] == ("self",) else None
    )


def _names_in(code: Any) -> set[str]:
    inner = (_names_in(constant) for constant in code.co_consts if inspect.iscode(constant))
    return set(code.co_names).union(*inner)


def _is_of_self(node: Any) -> bool:
    return isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "self"


def _switch_of(statement: Any) -> str | None:
    """The name in `if self.name:`."""
    is_switch = isinstance(statement, ast.If) and _is_of_self(statement.test)
    return statement.test.attr if is_switch else None


class _NoFormulaError(Exception):
    pass


class _Inliner(ast.NodeTransformer):
    """Turns a function that only assigns and returns into one expression."""

    def __init__(
        self, cls: type, ignored: frozenset[str], known: Mapping[str, bool], depth: int = 0
    ) -> None:
        self.cls, self.ignored, self.known, self.depth = cls, ignored, known, depth
        self.values: dict[str, ast.expr] = {}
        self.unused: set[str] = set()

    def expression(self, method: str, arguments: list[ast.expr]) -> ast.expr:
        function = getattr(self.cls, method)
        found = None if hasattr(function, "__wrapped__") else _definition(function)
        if found is None or self.depth > 1 or len(found.args.args) != 1 + len(arguments):
            raise _NoFormulaError
        self.values = {a.arg: v for a, v in zip(found.args.args[1:], arguments, strict=True)}
        body = copy.deepcopy(found.body[ast.get_docstring(found) is not None :])
        *assignments, last = [taken for each in body for taken in self._taken(each)] or [None]
        for statement in assignments:
            if not isinstance(statement, ast.Assign) or len(statement.targets) != 1:
                raise _NoFormulaError
            self._assign(statement.targets[0], self.visit(statement.value))
        result = self.visit(last.value) if isinstance(last, ast.Return) and last.value else None
        if not isinstance(result, ast.expr) or self.unused:  # a dropped value may have had effects
            raise _NoFormulaError
        return result

    def _taken(self, statement: Any) -> list[Any]:
        if isinstance(statement, ast.If) and (test := ast.unparse(statement.test)) in self.known:
            return statement.body if self.known[test] else statement.orelse
        return [statement]

    def _assign(self, target: ast.expr, value: ast.expr) -> None:
        if isinstance(target, ast.Tuple):
            for index, element in enumerate(target.elts):
                self._assign(element, ast.Subscript(value, ast.Constant(index), ast.Load()))
            return
        is_too_long = len(ast.unparse(value)) > 1000  # inlining can double it on each line
        if not isinstance(target, ast.Name) or target.id in self.unused or is_too_long:
            raise _NoFormulaError
        self.values[target.id] = value
        self.unused.add(target.id)

    def visit_Name(self, node: ast.Name) -> ast.expr:
        self.unused.discard(node.id)
        return self.values.get(node.id, node)

    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.generic_visit(node)
        if _is_of_self(node.func) and len(node.args) == 1 and not node.keywords:
            name = node.func.attr  # type: ignore[attr-defined]
            if name in self.ignored:
                return node.args[0]
            if inspect.isfunction(inspect.getattr_static(self.cls, name, None)):
                inner = _Inliner(self.cls, self.ignored, self.known, self.depth + 1)
                return inner.expression(name, node.args)
        return node


def is_readable(cls: Any) -> bool:
    return _definition(cls.forward) is not None


def helpers(cls: Any) -> tuple[tuple[str, object], ...]:
    """The class's methods that `forward` names. Replacing one voids what was read."""
    code = getattr(inspect.unwrap(cls.forward), "__code__", None)
    found = (
        (name, inspect.getattr_static(cls, name, None))
        for name in sorted(_names_in(code) if code else ())
    )
    return tuple(
        (name, method)
        for name, method in found
        if inspect.isfunction(method) and not hasattr(nn.Module, name)
    )


def switches(cls: Any) -> tuple[str, ...]:
    """The attributes by which `forward` chooses between two ways to work."""
    found = _definition(cls.forward)
    return tuple(filter(None, map(_switch_of, found.body if found else ())))


def formula(
    cls: Any, ignored: frozenset[str], known: Mapping[str, bool] = {}, method: str = "forward"
) -> str | None:
    """The method as one expression of `x`, or of `x` and `other`, less the calls of `ignored`.

    It holds while the conditions in `known` have those values.
    """
    found = _definition(getattr(cls, method)) if hasattr(cls, method) else None
    names = ["x", "other"][: len(found.args.args) - 1] if found else []
    try:
        arguments: list[ast.expr] = [ast.Name(name, ast.Load()) for name in names]
        return ast.unparse(_Inliner(cls, ignored, known).expression(method, arguments))
    except _NoFormulaError:
        return None


@dataclass(frozen=True)
class Call:
    """Of a child that `forward` names only there."""

    child: str
    argument: object  # equal for two calls that take the same variable, and nothing else


@dataclass(frozen=True)
class CallSequence:
    """Calls of children with nothing between them that could write to a tensor."""

    calls: tuple[Call, ...]
    is_first: bool  # and nothing that could comes before them


def _events(node: ast.AST) -> Iterator[ast.Call | str | None]:
    """In running order: calls of `self`'s attributes, names that get a value, None for the rest."""
    if isinstance(node, ast.Assign):
        for part in (node.value, *node.targets):
            yield from _events(part)
    elif isinstance(node, ast.Return):
        yield from _events(node.value) if node.value else ()
        yield None
    elif isinstance(node, ast.Call):
        for child in ast.iter_child_nodes(node):
            yield from _events(child)
        if _is_of_self(node.func):
            yield node
        elif getattr(node.func, "attr", None) not in _HARMLESS_METHODS:
            yield None
    elif isinstance(node, _HARMLESS_NODES):
        for child in ast.iter_child_nodes(node):
            yield from _events(child)
        if isinstance(node, ast.Name | ast.Attribute | ast.Subscript) and not isinstance(
            node.ctx, ast.Load
        ):
            yield getattr(node, "id", None)
    else:  # such as a branch, each of whose blocks stands alone
        yield None
        for _, field in ast.iter_fields(node):
            for item in field if isinstance(field, list) else [field]:
                yield from _events(item) if isinstance(item, ast.AST) else ()
                yield from () if isinstance(item, ast.stmt) else [None]
            yield None


def _names_in_other_methods(cls: Any) -> set[str]:
    """What the methods that `forward` reaches name. They could call a child in another order."""
    names, pending, seen = set[str](), _names_in(inspect.unwrap(cls.forward).__code__), set[str]()
    while pending:
        seen.add(name := pending.pop())
        for base in cls.__mro__:
            method = inspect.unwrap(vars(base).get(name))
            if inspect.isfunction(method) and method is not inspect.unwrap(cls.forward):
                names |= _names_in(method.__code__)
        pending |= names - seen
    return names


def _has_harmless_decorators(function: Any) -> bool:
    if not hasattr(function, "__wrapped__"):
        return True
    module = getattr(function, "__globals__", {}).get("__name__", "")
    return module.startswith(_HARMLESS_DECORATORS) and _has_harmless_decorators(
        function.__wrapped__
    )


def call_sequences(cls: Any) -> list[CallSequence]:
    if (found := _definition(cls.forward)) is None:
        return []
    own = (cast(ast.Attribute, node).attr for node in ast.walk(found) if _is_of_self(node))
    if any(isinstance(inspect.getattr_static(cls, name, None), property) for name in own):
        return []  # reading one runs code
    mentions = [node.attr for node in ast.walk(found) if isinstance(node, ast.Attribute)]
    elsewhere = _names_in_other_methods(cls)
    result, calls, is_first = [], list[Call](), _has_harmless_decorators(cls.forward)
    values: dict[str, object] = {}
    for event in [*(event for statement in found.body for event in _events(statement)), None]:
        if isinstance(event, str):
            values.pop(event, None)
            continue
        name = event.func.attr if event else None  # type: ignore[attr-defined]
        if event and name and mentions.count(name) == 1 and name not in elsewhere:
            only = event.args[0] if len(event.args) == 1 and not event.keywords else None
            is_variable = isinstance(only, ast.Name)
            calls.append(Call(name, values.setdefault(only.id, event) if is_variable else event))  # type: ignore[union-attr]
        else:
            result += [CallSequence(tuple(calls), is_first)] if calls else []
            calls, is_first = [], False
    return result


def _nested_calls(node: ast.AST | None) -> tuple[list[str], ast.AST | None]:
    """For `self.b(self.a(x))`, the names a and b, and x."""
    names: list[str] = []
    while isinstance(node, ast.Call) and _is_of_self(node.func):
        if len(node.args) != 1 or node.keywords:
            break
        names.insert(0, cast(ast.Attribute, node.func).attr)
        node = node.args[0]
    return names, node


def _runs_in(block: list[Any]) -> Iterator[list[str]]:
    """Statements such as `x = self.a(x)`, each of which overwrites the one before's result."""
    run: list[str] = []
    variable = None
    for statement in block:
        targets = statement.targets if isinstance(statement, ast.Assign) else []
        target = getattr(targets[0], "id", None) if len(targets) == 1 else None
        returns = isinstance(statement, ast.Return)
        names, argument = _nested_calls(statement.value if target or returns else None)
        goes_on = variable and getattr(argument, "id", None) == variable
        yield (run := run + names if goes_on and (returns or target == variable) else names)
        variable = target


def pipelines(cls: Any) -> dict[str, tuple[str, ...]]:
    """For each child that `forward` calls in one place: the children that its result then passes
    through, with no other use made of it on the way."""
    found = _definition(cls.forward)
    if found is None or not _has_harmless_decorators(cls.forward):
        return {}
    nodes = list(ast.walk(found))[1:]
    mentions = [node.attr for node in nodes if isinstance(node, ast.Attribute)]
    elsewhere = _names_in_other_methods(cls)
    uses_of_self = sum(getattr(node, "id", None) == "self" for node in nodes)
    # A child could be reached without its name, or called later, as by gradient checkpointing.
    if (
        uses_of_self != sum(map(_is_of_self, nodes))
        or not _WAYS_TO_CHILDREN.isdisjoint({*mentions, *elsewhere})
        or any(isinstance(node, _DEFERRED_NODES) for node in nodes)
    ):
        return {}
    blocks = (value for node in [found, *nodes] for _, value in ast.iter_fields(node))
    runs = [run for block in blocks if isinstance(block, list) for run in _runs_in(block)]
    runs += [_nested_calls(node)[0] for node in nodes]
    return {
        name: tuple(run[index + 1 :])
        for run in sorted(runs, key=len)
        for index, name in enumerate(run)
        if mentions.count(name) == 1 and name not in elsewhere
    }
