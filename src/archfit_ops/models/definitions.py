"""The syntax tree of a function that is loaded."""

import ast
import functools
import inspect
import textwrap
import warnings
from collections.abc import Callable
from types import CodeType
from typing import Any


@functools.cache
def _file_of(function: Callable[..., Any]) -> str | None:
    """The text of its file, unless that has been edited since it was imported."""
    try:
        text = "".join(inspect.findsource(function)[0])
        return text if function.__code__ in _compiled(text) else None
    except (OSError, TypeError, SyntaxError):
        return None


@functools.cache
def definition(function: Callable[..., Any]) -> ast.FunctionDef | None:
    """Under any decorators. None if there is no source, or it is not that of the loaded code."""
    function = inspect.unwrap(function)
    try:
        found = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    except (OSError, TypeError, SyntaxError):
        return None
    return found if isinstance(found, ast.FunctionDef) and _file_of(function) else None


def edited_code(
    function: Callable[..., Any], edit: Callable[[ast.FunctionDef], None]
) -> CodeType | None:
    """Compiles it within its whole file, which keeps its lines, closure and private names."""
    loaded, text = function.__code__, _file_of(function)
    if text is None or loaded not in _compiled(text):  # a reloader may replace a function's code
        return None
    place, tree = (loaded.co_name, loaded.co_firstlineno), _compile(text, flags=ast.PyCF_ONLY_AST)
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef) and _place_of(node) == place:
            edit(node)
    codes = _all_code(ast.fix_missing_locations(tree), loaded.co_filename)
    return next(code for code in codes if (code.co_name, code.co_firstlineno) == place)


def _place_of(node: ast.FunctionDef) -> tuple[str, int]:
    return node.name, min([node.lineno, *(each.lineno for each in node.decorator_list)])


def _compile(source: str | ast.Module, name: str = "", flags: int = 0) -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # importing it has shown them already
        return compile(source, name, "exec", flags, dont_inherit=True)


def _all_code(source: str | ast.Module, name: str = "") -> list[CodeType]:
    """All the code in a file, however deeply nested. None of it is run."""
    codes = [_compile(source, name)]
    for code in codes:
        codes.extend(constant for constant in code.co_consts if inspect.iscode(constant))
    return codes


_compiled = functools.lru_cache(maxsize=8)(_all_code)
