"""Reads the needed libraries and the imported and exported symbols of an ELF shared library."""

import mmap
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from archfit.support.errors import ArchfitError

_MAGIC = b"\x7fELF\x02\x01"  # 64-bit little-endian, like every platform that CUDA supports
_HEADER = struct.Struct("<40xQ10xHH")  # the section table's offset, entry size and count
_SECTION = struct.Struct("<4xI16xQQI")  # type, offset, size, index of its string table
_SYMBOL = struct.Struct("<IBxH16x")  # name, binding and type, section
_DYNAMIC_ENTRY = struct.Struct("<qQ")
_DYNAMIC, _DYNAMIC_SYMBOLS = 6, 11
_NEEDED, _WEAK = 1, 2


@dataclass(frozen=True)
class Linkage:
    libraries: frozenset[str]
    imports: frozenset[str]  # without weak symbols, which need no definition
    exports: frozenset[str]


def _entries(
    data: mmap.mmap, kind: int, layout: struct.Struct
) -> Iterator[tuple[int, tuple[int, ...]]]:
    """Yields each entry in the sections of type `kind`, as (string table's offset, fields)."""
    start, size, count = _HEADER.unpack_from(data)
    sections = [_SECTION.unpack_from(data, start + index * size) for index in range(count)]
    for found, offset, length, names in sections:
        if found == kind:
            for entry in layout.iter_unpack(data[offset : offset + length]):
                yield sections[names][1], entry


def read_linkage(path: Path) -> Linkage:
    with path.open("rb") as file:
        if file.read(len(_MAGIC)) != _MAGIC:
            raise ArchfitError(
                f"cannot read the symbols of {path}: it is not a 64-bit little-endian ELF file",
                "build on x86-64 or arm64, without flags that change the format",
            )
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:

            def text(offset: int) -> str:
                return data[offset : data.find(b"\0", offset)].decode(errors="replace")

            imports, exports = set(), set()
            for names, (name, info, section) in _entries(data, _DYNAMIC_SYMBOLS, _SYMBOL):
                if section:
                    exports.add(text(names + name))
                elif name and info >> 4 != _WEAK:
                    imports.add(text(names + name))
            entries = _entries(data, _DYNAMIC, _DYNAMIC_ENTRY)
            libraries = {text(names + value) for names, (tag, value) in entries if tag == _NEEDED}
    return Linkage(frozenset(libraries), frozenset(imports), frozenset(exports))
