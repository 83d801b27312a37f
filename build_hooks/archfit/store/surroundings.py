"""The names of all files that a source could have included, whether it asked for them or not."""

import contextlib
import os
import re
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path

from archfit.compiling.view import BUILD, OUTSIDE, View
from archfit.support.files import digest_of

_MOST_FILES = 50_000  # in one folder; with more, preprocessing is cheaper
_UNSEARCHED = (OUTSIDE, ".git", "__pycache__")
# A name that starts at the top or goes up, and that `__has_include` may get.
_LEAVES_ITS_FOLDER = re.compile(
    r'^(?!\W*include).*(?:\(\s*[<"](?:/|\.\./)|[<"](?:/|\.\./)[^<>"\n]*\.\w+[>"])', re.M
)


def may_ask_elsewhere(directives: str) -> bool:
    return bool(_LEAVES_ITS_FOLDER.search(directives))


def folders_around(headers: Collection[str], searched: Collection[str]) -> list[str] | None:
    """Those that hold every place where the headers were looked for, or None if none do."""
    # A name such as "../a.h" that a searched folder answered was tried beside the others first.
    if any(header.startswith(tuple(f"{folder}/../" for folder in searched)) for header in headers):
        return None
    outermost: list[str] = []
    for folder in sorted({*searched, *(os.path.dirname(header) or "." for header in headers)}):
        is_inside = any(
            folder.startswith(f"{outer}/") and "/.." not in folder[len(outer) :]
            for outer in outermost
        )
        if not (is_inside or folder.startswith(BUILD)):  # the recipe covers the rendered files
            outermost.append(folder)
    return outermost


def _names_under(path: str, prefix: str, above: tuple[str, ...]) -> Iterator[str]:
    """`above` are the real paths that are not to be entered again."""
    with contextlib.suppress(OSError), os.scandir(path) as entries:
        for entry in entries:
            if entry.is_file():
                yield prefix + entry.name
            elif entry.name not in _UNSEARCHED and (real := os.path.realpath(entry)) not in above:
                yield from _names_under(real, f"{prefix}{entry.name}/", (*above, real))


def listing_of(view: View, folder: str, build_dir: Path) -> str | None:
    """A hash of the names under it, less archfit's own. None if they are too many."""
    names = _names_under(view.path(folder), "", (os.path.realpath(build_dir),))
    some = sorted(islice(names, _MOST_FILES))
    return digest_of(some) if len(some) < _MOST_FILES else None
