"""The git submodules of a checkout, as its files show them."""

import os
import re
import shlex
from pathlib import Path

from archfit.support.errors import ArchfitError
from archfit.support.files import read_text


def submodules_around(path: Path) -> list[Path]:
    """Those that hold this path. A project may lie in a subfolder of its repository."""
    path = Path(os.path.normpath(path))
    listings = filter(os.path.isfile, (folder / ".gitmodules" for folder in path.parents))
    listed = (
        listing.parent / name
        for listing in listings
        for name in re.findall(r'^\s*path\s*=\s*"?(.+?)"?\s*$', read_text(listing), re.M)
    )
    return [folder for folder in listed if path.is_relative_to(folder)]


def is_empty(folder: Path) -> bool:
    return not (folder.is_dir() and set(os.listdir(folder)) - {".git"})


def empty_submodule_around(path: Path) -> Path | None:
    return next(filter(is_empty, submodules_around(path)), None)


def not_checked_out(root: Path, submodule: Path) -> ArchfitError:
    name = os.path.relpath(submodule, root)
    return ArchfitError(
        f"the submodule {name} is not checked out",
        f"run git submodule update --init --recursive -- {shlex.quote(name)} in a clone; "
        "an archive of a repository holds no submodules",
    )
