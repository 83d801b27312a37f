"""Finds a checkout's git submodules from its .gitmodules files, without running git."""

import os
import re
import shlex
from pathlib import Path

from archfit.support.errors import ArchfitError
from archfit.support.files import read_text


def _listed_in(folder: Path) -> list[Path]:
    listing = folder / ".gitmodules"
    text = read_text(listing) if os.path.isfile(listing) else ""
    return [folder / name for name in re.findall(r'^\s*path\s*=\s*"?(.+?)"?\s*$', text, re.M)]


def submodules_containing(path: Path) -> list[Path]:
    """Returns the submodules that contain this path.

    Every parent folder is searched, since a project may be in a subfolder of its repository.
    """
    path = Path(os.path.normpath(path))
    listed = (submodule for folder in path.parents for submodule in _listed_in(folder))
    return [folder for folder in listed if path.is_relative_to(folder)]


def is_empty(folder: Path) -> bool:
    return not (folder.is_dir() and set(os.listdir(folder)) - {".git"})


def empty_submodule_containing(path: Path) -> Path | None:
    return next(filter(is_empty, submodules_containing(path)), None)


def empty_submodules_for(root: Path) -> list[Path]:
    """Returns the empty submodules of the repository that contains this folder.

    It returns none for an sdist, which deliberately holds only the files that its build reads.
    """
    if (root / "PKG-INFO").is_file():
        return []
    marks = (".git", ".gitmodules")
    tops = (f for f in (root, *root.parents) if any(os.path.exists(f / name) for name in marks))
    listed = _listed_in(next(tops, root))
    for submodule in listed:
        listed += (
            inner for inner in _listed_in(submodule) if inner.resolve() != submodule.resolve()
        )
    return list(filter(is_empty, listed))


def not_checked_out(root: Path, submodule: Path) -> ArchfitError:
    name = os.path.relpath(submodule, root)
    return ArchfitError(
        f"the submodule {name} is not checked out",
        f"run git submodule update --init --recursive -- {shlex.quote(name)} in a clone; "
        "an archive of a repository holds no submodules",
    )
