"""The files that a script writes into its project. After the move, no build writes them again."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from archfit.adopting.migrating.runs import Run, Surveyor
from archfit.config.submodules import submodules_around
from archfit.config.validation import COMPILED_SUFFIXES, HEADER_SUFFIXES
from archfit.support.processes import run

Content = bytes | Path  # a path is the target of a symbolic link

_OF_TOOLS = re.compile(r"__pycache__|\.git|\.eggs|.*\.egg-info")
_CODE = (".py", *COMPILED_SUFFIXES, *HEADER_SUFFIXES)


def files_in(root: Path) -> dict[Path, int]:
    """Links too, and the time at which each was written."""
    found = (Path(top, name) for top, folders, files in os.walk(root) for name in folders + files)
    return {p: p.lstat().st_mtime_ns for p in found if p.is_symlink() or p.is_file()}


def _content(path: Path, top: Path) -> Content | None:
    """A link to something under `top` is made relative, so that it can move with the project."""
    if not path.is_symlink():
        return path.read_bytes() if path.is_file() else None
    target = path.readlink()
    return Path(os.path.relpath(target, path.parent)) if target.is_relative_to(top) else target


def written_since(before: Mapping[Path, int], surveyor: Surveyor, usual: Run) -> dict[str, Content]:
    """From `build/`, only code and what an extension may read."""
    root, written = surveyor.tree.root, {}
    named = [Path(path) for module in usual.modules.values() for path in module.paths]
    for path, _ in sorted(files_in(root).items() - before.items()):
        name = path.relative_to(root)
        is_needed = name.suffix in _CODE or any(p.parts and name.is_relative_to(p) for p in named)
        if any(map(_OF_TOOLS.fullmatch, name.parts)) or submodules_around(path):
            continue
        if (is_needed or name.parts[0] != "build") and (
            content := _content(path, surveyor.folder)
        ) is not None:
            written[str(name)] = content
    return written


def new_to(root: Path, written: Mapping[str, Content]) -> dict[str, Content]:
    """Less what an earlier build has left there."""
    return {name: new for name, new in written.items() if new != _content(root / name, root)}


def ignored_by_git(root: Path, needed: Iterable[str]) -> list[str]:
    """The files and folders that a clone would lack. Outside a repository there are none."""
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
