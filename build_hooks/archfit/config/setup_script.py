"""Intercepts a setup.py's call to `setuptools.setup`.

A setuptools plugin would normally use entry points, but an in-tree backend has none.
"""

import os
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import setuptools

from archfit.config.declarations import Extension, Flags, Source
from archfit.config.from_table import keys_of
from archfit.support.errors import TRACEBACK_SWITCH, ArchfitError

original_setup: Callable[..., Any] = setuptools.setup


def is_intercepted() -> bool:
    return setuptools.setup is not original_setup


@contextmanager
def intercepted(stand_in: Callable[..., Any]) -> Iterator[None]:
    """Replaces `setuptools.setup` with `stand_in` for the duration of the block."""
    previous, setuptools.setup = setuptools.setup, stand_in
    try:
        yield
    finally:
        setuptools.setup = previous


def _script_error(script: Path, error: Exception) -> ArchfitError:
    frames = traceback.extract_tb(error.__traceback__)
    line = "".join([f":{frame.lineno}" for frame in frames if frame.filename == str(script)][-1:])
    fix = f"correct the script; {TRACEBACK_SWITCH}=1 shows the traceback"
    for kind in (Extension, Source, Flags):
        if isinstance(error, TypeError) and str(error).startswith(f"{kind.__name__}."):
            fix = f"it takes {', '.join(field.name for field in keys_of(kind).values())}"
    return ArchfitError(f"{script}{line}: {type(error).__name__}: {error}", fix)


def arguments_of(script: Path) -> dict[str, Any]:
    """Runs a setup.py and returns the arguments that it passes to `setup()`. Nothing is built."""
    arguments: dict[str, Any] = {}
    directory = Path.cwd()
    os.chdir(script.parent)
    try:
        with intercepted(arguments.update):
            # runpy would replace the __main__ module, by which archfit recognizes an installer.
            names = {"__name__": "__main__", "__file__": str(script)}
            exec(compile(script.read_bytes(), str(script), "exec"), names)
    except ArchfitError:
        raise
    except Exception as error:  # a script may raise any exception
        raise _script_error(script, error) from error
    finally:
        os.chdir(directory)
    return arguments
