"""Records the compile commands of a script that writes them itself, without running them."""

import inspect
import json
import os
import shlex
import subprocess
import sys
from pathlib import Path
from typing import Any

from torch.utils import cpp_extension

from .channel import ask
from .setuptools_internals import COMPILING_METHODS
from .torch_internals import NINJA_WRITERS

_LIBRARY_CODE = ("setuptools", "distutils", "wheel", "torch", "Cython", "setuptools_scm")


def is_package_code(code: object) -> bool:
    """Returns whether a class or function comes from the package, and not from a build tool."""
    return code.__module__.partition(".")[0] not in _LIBRARY_CODE


def _wraps_package_code(method: Any) -> bool:
    """Returns whether a method is the package's own, or is a wrapper around one that is.

    torch also wraps the compiler's methods, and may have done so after the package.
    """
    inner = inspect.getclosurevars(method).nonlocals.values() if inspect.isfunction(method) else ()
    return any(map(is_package_code, [method, *filter(inspect.isfunction, inner)]))


def replaces_ninja_writer() -> bool:
    return any(is_package_code(getattr(cpp_extension, name)) for name in NINJA_WRITERS)


def commands_by_source(command: Any, extension: Any, macros: list[Any]) -> dict[str, Any]:
    """Returns each source's command and working directory, or nothing if torch writes them."""
    compiler = command.compiler
    methods = (getattr(compiler, name, None) for name in COMPILING_METHODS)
    if not (replaces_ninja_writer() or any(map(_wraps_package_code, filter(None, methods)))):
        return {}
    sources = {os.path.abspath(source): os.fspath(source) for source in extension.sources}
    found, start = {}, subprocess.Popen

    def note(words: list[str], folder: str) -> bool:
        paths = (os.path.abspath(os.path.join(folder, word)) for word in words)
        source = next((sources[path] for path in paths if path in sources), None)
        if source and "-o" in words[:-1]:
            found[source] = words, folder
            Path(folder, words[words.index("-o") + 1]).touch()  # the script may look for it
        return bool(source)

    def noting(words: Any, *args: Any, **kwargs: Any) -> Any:
        folder = os.path.abspath(kwargs.get("cwd") or ".")
        listed = shlex.split(words) if isinstance(words, str) else list(map(os.fspath, words))
        if os.path.basename(listed[0]) == "ninja":
            ask("require", requirements=["ninja"])
            with start(["ninja", "-t", "compdb"], cwd=folder, stdout=subprocess.PIPE) as ninja:
                for entry in json.loads(ninja.communicate()[0]):
                    note(shlex.split(entry["command"]), folder)
        elif not note(listed, folder):
            return start(words, *args, **kwargs)
        return start([sys.executable, "-IS", "-c", ""], stdout=kwargs.get("stdout"))

    vars(subprocess)["Popen"] = noting
    try:
        compiler.compile(
            list(sources.values()),
            output_dir=command.build_temp,
            macros=macros,
            include_dirs=extension.include_dirs,
            debug=command.debug,
            extra_postargs=extension.extra_compile_args or [],
            depends=extension.depends,
        )
    finally:
        vars(subprocess)["Popen"] = start
    return {source: found.get(source, ([], "")) for source in sources.values()}
