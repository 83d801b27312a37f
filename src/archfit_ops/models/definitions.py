"""Finds the syntax tree of a loaded function, and compiles edited versions of it."""

import __future__

import ast
import functools
import inspect
import warnings
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any


@functools.cache
def definition(function: Callable[..., Any]) -> ast.FunctionDef | None:
    """Returns the syntax tree of the function underneath any decorators.

    Returns None if there is no source, or if the source does not match the loaded code.
    """
    found = _source_of(inspect.unwrap(function))
    return found and found[1]


def edited_code(function: Any, edit: Callable[[ast.FunctionDef], None]) -> CodeType | None:
    """Returns the function's code after `edit` has changed its syntax tree, or None without source.

    The function is compiled within its class, which keeps its lines, closure and private names.
    """
    if not (found := _source_of(function, fresh=True)):
        return None
    statement, tree = found
    edit(tree)
    codes = _compiled_alone(ast.fix_missing_locations(statement), function.__code__)
    return next(code for code in codes if _place_of(code) == _place_of(function.__code__))


def _source_of(function: Any, fresh: bool = False) -> tuple[ast.stmt, ast.FunctionDef] | None:
    """Returns the top-level statement that contains the function, and the function's own tree.

    The trees are cached and shared, so a caller that edits them must pass `fresh`.
    """
    try:
        # Given code and not a function, inspect would load every module that is imported lazily.
        text, code = "".join(inspect.findsource(function)[0]), function.__code__
        body = (_parsed.__wrapped__ if fresh else _parsed)(text).body
        statement = next(s for s in body if code.co_firstlineno <= (s.end_lineno or 0))
        # The file may have been edited since its import. Notebooks compile each statement alone.
        if code not in _compiled(text) and code not in _compiled_alone(statement, code):
            return None
        functions = (node for node in ast.walk(statement) if isinstance(node, ast.FunctionDef))
        return statement, next(f for f in functions if _place_of(f) == _place_of(code))
    except (OSError, TypeError, AttributeError, SyntaxError, RecursionError, StopIteration):
        return None


def _place_of(function: ast.FunctionDef | CodeType) -> tuple[str, int]:
    if isinstance(function, CodeType):
        return function.co_name, function.co_firstlineno
    return function.name, min([function.lineno, *(d.lineno for d in function.decorator_list)])


def _compile(source: str | ast.Module, name: str = "", flags: int = 0) -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # importing the file has shown its warnings already
        return compile(source, name, "exec", flags, dont_inherit=True)


def _all_within(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _all_within(inner)


def _compiled_alone(statement: ast.stmt, like: CodeType) -> Iterator[CodeType]:
    flags = like.co_flags & __future__.annotations.compiler_flag
    return _all_within(_compile(ast.Module([statement], []), like.co_filename, flags))


@functools.lru_cache(maxsize=8)
def _parsed(text: str) -> ast.Module:
    tree: ast.Module = _compile(text, flags=ast.PyCF_ONLY_AST)
    return tree


@functools.lru_cache(maxsize=8)
def _compiled(text: str) -> list[CodeType]:
    """Returns all the code objects in a file, without running any."""
    return list(_all_within(_compile(text)))
