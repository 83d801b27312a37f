"""Copies object-cache entries from one node to another, in zip files.

The receiving cache still computes its own keys, so an entry that does not fit is never used.
"""

import json
import re
import zipfile
from collections.abc import Iterable
from pathlib import Path

from archfit.compiling.cache.entries import Cache

_NAME = re.compile(r"objects-v1/(\w+)/(\w+)/([\w-]+)", re.ASCII)


def names_of(cache: Cache, paths: Iterable[Path]) -> set[str]:
    """Returns the cache-relative names of those paths that are object entries."""
    return set(filter(_NAME.fullmatch, (str(path.relative_to(cache.directory)) for path in paths)))


def packed(cache: Cache, names: Iterable[str]) -> dict[str, bytes]:
    """Returns the named cache entries as zip members.

    The compiler's output is left out, since a warning may quote a secret macro.
    """
    members = {}
    for name in filter(None, map(_NAME.fullmatch, sorted(names))):
        if entry := cache.get("objects", name[1] + name[2], name[3]):
            header = {**entry.header, "printed": ""}
            members[name[0]] = json.dumps(header).encode() + b"\n" + entry.payload
    return members


def unpack(path: Path, cache: Cache) -> set[str]:
    """Adds the zip file's entries to the cache, and returns their names.

    Raises one of `READ_ERRORS` if the file cannot be read.
    """
    with zipfile.ZipFile(path) as archive:
        names = list(filter(None, map(_NAME.fullmatch, archive.namelist())))
        for name in names:
            if not (cache.directory / name[0]).exists():
                header, _, payload = archive.read(name[0]).partition(b"\n")
                cache.put("objects", name[1] + name[2], name[3], json.loads(header), payload)
    return {name[0] for name in names}
