"""Names an extension's file, and removes earlier builds that could load in its place."""

import re
import sysconfig
from pathlib import Path

from archfit.config.declarations import Extension

_FOR_ANY_PYTHON = (".abi3.so", ".so")


def custom_suffix(extension: Extension) -> str | None:
    """Returns the file's suffix, or None for setuptools' usual one, which names this Python."""
    if not extension.abi_suffix:
        return ".so"
    return ".abi3.so" if extension.py_limited_api else None


def is_build_of(name: str, file: Path) -> bool:
    """Returns whether `file` is a binary of the extension `name`, built for any Python."""
    return bool(re.search(rf"(^|/){re.escape(name.replace('.', '/'))}(\.[\w-]+)?\.so$", str(file)))


def remove_builds_of(name: str, root: Path) -> None:
    for file in root.joinpath(*name.split(".")[:-1]).glob("*.so"):
        if is_build_of(name, file):
            file.unlink()


def remove_conflicting_builds(extension: Extension, path: Path) -> None:
    """Removes the other builds of this extension that Python could import instead of `path`.

    A build for another Python stays, unless the new one uses the limited API and would be hidden by
    it in that Python.
    """
    name = extension.name.rpartition(".")[2]
    suffixes = (*_FOR_ANY_PYTHON, sysconfig.get_config_var("EXT_SUFFIX"))
    for file in path.parent.glob(f"{name}.*so"):
        suffix = file.name.removeprefix(name)
        would_hide = extension.py_limited_api and re.match(r"\.(cpython-\d+|abi3)-", suffix)
        if file != path and (suffix in suffixes or would_hide):
            file.unlink()
