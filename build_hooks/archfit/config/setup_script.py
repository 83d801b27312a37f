"""Stands between a setup.py and `setuptools.setup`. An in-tree backend has no entry points."""

import os
import runpy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any

import setuptools

from archfit.config.declarations import Extension, Source
from archfit.support.errors import ArchfitError

original_setup: Callable[..., Any] = setuptools.setup


def is_intercepted() -> bool:
    return setuptools.setup is not original_setup


@contextmanager
def intercepted(stand_in: Callable[..., Any]) -> Iterator[None]:
    previous, setuptools.setup = setuptools.setup, stand_in
    try:
        yield
    finally:
        setuptools.setup = previous


def arguments_of(script: Path) -> dict[str, Any]:
    """What the script passes to `setup()`. Nothing is built."""
    arguments: dict[str, Any] = {}
    directory = Path.cwd()
    os.chdir(script.parent)
    try:
        with intercepted(arguments.update):
            runpy.run_path(str(script), run_name="__main__")
    except TypeError as error:
        if not str(error).startswith(("Extension.", "Source.")):
            raise
        keys = ", ".join(
            field.name for field in fields(Source if "Source." in str(error) else Extension)
        )
        raise ArchfitError(f"{script}: {error}", f"it takes {keys}") from error
    finally:
        os.chdir(directory)
    return arguments
