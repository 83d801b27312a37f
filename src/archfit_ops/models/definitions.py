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
def definition(function: Callable[..., Any]) -> ast.FunctionDef | None:
    """Under any decorators. None if there is no source, or it is not that of the loaded code."""
    function = inspect.unwrap(function)
    try:
        found = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
        in_file = _compiled("".join(inspect.findsource(function)[0]))
    except (OSError, TypeError, SyntaxError):
        return None
    # The file may have been edited since it was imported.
    return found if isinstance(found, ast.FunctionDef) and function.__code__ in in_file else None


@functools.lru_cache(maxsize=8)
def _compiled(source: str) -> list[CodeType]:
    """All the code in a file, however deeply nested. None of it is run."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # importing it has shown them already
        codes = [compile(source, "", "exec", dont_inherit=True)]
    for code in codes:
        codes.extend(constant for constant in code.co_consts if inspect.iscode(constant))
    return codes
