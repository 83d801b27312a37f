"""Holds the private interfaces of setuptools and distutils that archfit uses around a setup.py."""

import contextlib
import importlib
import sys
from typing import Any

from setuptools import build_meta

# Importing setuptools first makes these its own copy of distutils.
ccompiler: Any = importlib.import_module("distutils.ccompiler")
base_build_ext: Any = importlib.import_module("distutils.command.build_ext").build_ext
_sysconfig: Any = importlib.import_module("distutils.sysconfig")

# A script can replace any of these methods of a compiler to write the commands itself.
COMPILING_METHODS = ("compile", "_compile", "spawn")


def default_compiler() -> Any:
    """Returns a compiler with the commands that it has before any script changes them."""
    compiler = ccompiler.new_compiler()
    _sysconfig.customize_compiler(compiler)
    return compiler


def let_scripts_fetch_setup_requires() -> None:
    """Lets the build hooks call `fetch_build_eggs`, which setuptools turns off in them."""
    vars(build_meta)["no_install_setup_requires"] = contextlib.nullcontext


def add_script_arguments(arguments: list[str]) -> None:
    """Adds these to the command line that setuptools' backend gives setup.py."""
    backend: Any = build_meta._BuildMetaBackend
    run_setup = backend.run_setup

    def run_with_arguments(self: Any, *args: Any, **kwargs: Any) -> Any:
        sys.argv += arguments
        return run_setup(self, *args, **kwargs)

    backend.run_setup = run_with_arguments
