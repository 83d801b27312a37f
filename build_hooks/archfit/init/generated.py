"""Finds the files that setup.py generates. They must be saved, since no later build runs it."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from archfit.config.submodules import submodules_containing
from archfit.config.validation import COMPILED_SUFFIXES, HEADER_SUFFIXES
from archfit.init.runs import Run, Surveyor
from archfit.support.processes import run

Content = bytes | Path  # a Path is the target of a symbolic link

_TOOL_FILES = re.compile(r"__pycache__|\.git|\.eggs|.*\.egg-info")
_CODE = (".py", *COMPILED_SUFFIXES, *HEADER_SUFFIXES)


def _is_file_or_link(path: Path) -> bool:
    return path.is_symlink() or path.is_file()


def files_in(root: Path) -> dict[Path, int]:
    """Returns the modification time of every file and symbolic link under `root`."""
    found = (Path(top, name) for top, folders, files in os.walk(root) for name in folders + files)
    return {p: p.lstat().st_mtime_ns for p in filter(_is_file_or_link, found)}


def _content(path: Path, top: Path) -> Content:
    """Returns a file's bytes, or a link's target.

    A target under `top` is made relative, so that the link can move with the project.
    """
    if not path.is_symlink():
        return path.read_bytes()
    target = path.readlink()
    return Path(os.path.relpath(target, path.parent)) if target.is_relative_to(top) else target


def _scm_settings(surveyor: Surveyor, baseline: Run) -> list[object]:
    """Returns the values of setuptools_scm's settings, which name the file that it writes."""
    table = surveyor.original.pyproject.get("tool", {}).get("setuptools_scm")
    both = (baseline.metadata["use_scm_version"], table)
    return [value for given in both if isinstance(given, dict) for value in given.values()]


def written_since(
    before: Mapping[Path, int], surveyor: Surveyor, baseline: Run
) -> dict[str, Content]:
    """Returns the files that setup.py created or changed since `before`, by relative path.

    It omits tools' own files, submodules, and anything under build/ that no compile or import may
    read.
    """
    root, scm_settings = surveyor.tree.root, _scm_settings(surveyor, baseline)
    named = {Path(path) for module in baseline.modules.values() for path in module.paths} - {Path()}

    def is_kept(name: Path) -> bool:
        is_tool_file = str(name) in scm_settings or any(map(_TOOL_FILES.fullmatch, name.parts))
        if is_tool_file or submodules_containing(root / name):
            return False
        may_be_read = name.suffix in _CODE or any(map(name.is_relative_to, named))
        return may_be_read or name.parts[0] != "build"

    names = (path.relative_to(root) for path, _ in sorted(files_in(root).items() - before.items()))
    return {str(name): _content(root / name, surveyor.folder) for name in filter(is_kept, names)}


def changed_files(root: Path, written: Mapping[str, Content]) -> dict[str, Content]:
    """Returns the generated files that `root` does not already have with the same content."""
    return {
        name: new
        for name, new in written.items()
        if not (_is_file_or_link(root / name) and _content(root / name, root) == new)
    }


def ignored_by_git(root: Path, needed: Iterable[str]) -> list[str]:
    """Returns the git-ignored files and folders that hold any of the `needed` paths."""
    listing = [
        "git",
        "ls-files",
        "-z",
        "--others",
        "--ignored",
        "--exclude-standard",
        "--directory",
    ]
    ignored = filter(None, run(listing, os.environ, cwd=root).stdout.split("\0"))
    paths = [Path(name) for name in needed]
    return [name for name in ignored if any(path.is_relative_to(name) for path in paths)]
