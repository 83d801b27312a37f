"""Looks for a symbol in the shared libraries of a package's dependencies.

A package may load such a library before its own extension, which then resolves the symbol.
"""

import contextlib
import re
import tempfile
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from archfit.compiling.verify.elf import read_linkage
from archfit.support.errors import ArchfitError

SHARED_LIBRARY = r"(^|/)lib[^/]+\.so(\.\d+)*$"


def _libraries_in(file: Path, scratch: str) -> Iterator[Path]:
    if file.suffix != ".whl":
        yield file
        return
    with zipfile.ZipFile(file) as wheel:
        names = (name for name in wheel.namelist() if re.search(SHARED_LIBRARY, name))
        yield from (Path(wheel.extract(name, scratch)) for name in names)


def library_defining(symbol: str, files: Iterable[Path]) -> str | None:
    """Returns the name of the library that defines `symbol`. `files` are libraries or wheels."""
    with tempfile.TemporaryDirectory() as scratch:
        for library in (each for file in files for each in _libraries_in(file, scratch)):
            with contextlib.suppress(ArchfitError):  # it may be a linker script, not ELF
                if symbol in read_linkage(library).exports:
                    return library.name
    return None
