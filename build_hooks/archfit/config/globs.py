"""Expands an extension's paths and globs into one source for each file."""

import glob
import os
from dataclasses import replace
from functools import reduce
from pathlib import Path

from archfit.config.declarations import Extension, Source
from archfit.config.submodules import empty_submodule_containing, not_checked_out
from archfit.support.errors import ArchfitError


def _files_of(root: Path, source: Source) -> list[str]:
    """Returns the files that a source matches, relative to the root if they are inside it."""
    if os.path.isfile(root / source.path):
        found = [root / source.path]
    else:
        matches = glob.glob(source.path, root_dir=root, recursive=True)
        found = sorted(filter(Path.is_file, (root / match for match in matches)))
    if not found and (submodule := empty_submodule_containing(root / source.path)):
        raise not_checked_out(root, submodule)
    if not found:
        raise ArchfitError(
            f"the source {source.path!r} matches no file under {root}",
            "correct the path in the extension's sources",
        )
    return [str(p.relative_to(root) if p.is_relative_to(root) else p) for p in found]


def _merged(broad: Source, narrow: Source) -> Source:
    """Returns `broad` with the keys that `narrow` sets, and with the conditions of both."""
    unset = vars(Source(""))
    keys = {key: value for key, value in vars(narrow).items() if value != unset[key]}
    return replace(broad, **{**keys, "when": {**broad.when, **narrow.when}})


def with_globs_expanded(root: Path, extension: Extension) -> Extension:
    """Returns the extension with one source for each file that its entries match.

    If several globs match a file, their keys are merged, and the glob with the fewest matches wins.
    An entry that names the file itself replaces all the globs.
    """
    entries: dict[tuple[str, str | None], list[tuple[int, Source]]] = {}
    for source in extension.sources:
        files = _files_of(root, source)
        breadth = 0 if os.path.isfile(root / source.path) else len(files)
        for path in files:
            file = root / path
            key = os.path.join(file.parent.resolve(), file.name), source.for_each
            entries.setdefault(key, []).append((breadth, replace(source, path=path)))
    sources = []
    for matching in entries.values():
        named = [source for breadth, source in matching if breadth == 0]
        broad_first = [source for _, source in sorted(matching, key=lambda pair: -pair[0])]
        sources.append(reduce(_merged, named or broad_first))
    return replace(extension, sources=tuple(sources))
