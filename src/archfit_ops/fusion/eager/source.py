"""Analyses the source of a `forward`, which shows the branches that a trace would miss."""

import ast
import copy
import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, cast

from torch import nn

from archfit_ops._compat.torch import CHILDREN_ATTRIBUTE
from archfit_ops.models.definitions import definition

# These methods and syntax nodes neither write to a tensor nor run a user's code.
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
# Decorators from these modules only rename keyword arguments, or note which module is running.
_HARMLESS_DECORATORS = ("transformers.utils.deprecation", "kernels.")


def _definition(function: Callable[..., Any]) -> ast.FunctionDef | None:
    """Returns a method's syntax tree, or None if it has no source or does not start with `self`."""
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
    """Returns `name` if the statement is `if self.name:`, or else None."""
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
        """Returns the branch that runs for an `if` on a known condition, or else the statement."""
        if isinstance(statement, ast.If) and (test := ast.unparse(statement.test)) in self.known:
            return statement.body if self.known[test] else statement.orelse
        return [statement]

    def _assign(self, target: ast.expr, value: ast.expr) -> None:
        if isinstance(target, ast.Tuple):
            for index, element in enumerate(target.elts):
                self._assign(element, ast.Subscript(value, ast.Constant(index), ast.Load()))
            return
        is_too_long = len(ast.unparse(value)) > 1000  # inlining can double the length on each line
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
    """Returns the class's methods that `forward` names. Replacing one invalidates the analysis."""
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
    """Returns the attributes that `forward` tests in a top-level `if self.name:`."""
    found = _definition(cls.forward)
    return tuple(filter(None, map(_switch_of, found.body if found else ())))


def formula(
    cls: Any, ignored: frozenset[str], known: Mapping[str, bool] = {}, method: str = "forward"
) -> str | None:
    """Returns the method's source as one expression of `x`, or of `x` and `other`, or else None.

    Calls of the children in `ignored` are replaced by their argument. The expression holds while
    the conditions in `known` have those values.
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
    """A call of a child that `forward` names nowhere else."""

    child: str
    argument: object  # equal for two calls only if the same variable is their one argument


@dataclass(frozen=True)
class CallSequence:
    """Consecutive calls of children, with nothing between them that could write to a tensor."""

    calls: tuple[Call, ...]
    is_first: bool  # whether nothing that could write comes before them either


def _events(node: ast.AST) -> Iterator[ast.Call | str | None]:
    """Yields what the code does, in running order.

    An event is the node of a call of one of `self`'s attributes, the name of a variable that is
    assigned, or None for anything else that might write to a tensor.
    """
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
    else:  # in a branch or another compound statement, each block is a separate sequence
        yield None
        for _, field in ast.iter_fields(node):
            for item in field if isinstance(field, list) else [field]:
                yield from _events(item) if isinstance(item, ast.AST) else ()
                yield from () if isinstance(item, ast.stmt) else [None]
            yield None


def _names_in_other_methods(cls: Any) -> set[str]:
    """Returns the names used by the other methods that `forward` may call.

    A child among those could be called in another order than `forward`'s source shows.
    """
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
    """Splits the calls of children in `forward` wherever other code could write to a tensor."""
    if (found := _definition(cls.forward)) is None:
        return []
    own = (cast(ast.Attribute, node).attr for node in ast.walk(found) if _is_of_self(node))
    if any(isinstance(inspect.getattr_static(cls, name, None), property) for name in own):
        return []  # reading a property runs code that is not analysed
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
    """Returns (["a", "b"], x) for `self.b(self.a(x))`."""
    names: list[str] = []
    while isinstance(node, ast.Call) and _is_of_self(node.func):
        if len(node.args) != 1 or node.keywords:
            break
        names.insert(0, cast(ast.Attribute, node.func).attr)
        node = node.args[0]
    return names, node


def _runs_in(block: list[Any]) -> Iterator[list[str]]:
    """Yields, after each statement, the children called so far in a run such as `x = self.a(x)`.

    In a run, each statement reads the previous one's result, and overwrites it or returns.
    """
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
    """Maps each child that `forward` calls in one place to the children its result goes through.

    A pipeline lasts only while nothing else uses the intermediate results.
    """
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
