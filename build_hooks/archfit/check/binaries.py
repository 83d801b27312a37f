"""Reads what a compiled library needs from its file, without running any of its code."""

import mmap
import os
import re
import struct
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from archfit.compiling.verify.elf import read_linkage
from archfit.gpu.targets import Target
from archfit.support.errors import ArchfitError
from archfit.support.processes import run

_TORCH_CXX_SYMBOL = r"_Z[NTVIK]*(?:3c10|2at|5torch)\w+"
_TORCH_SYMBOL = re.compile(rf"^undefined symbol: ({_TORCH_CXX_SYMBOL}|aoti_\w+|torch_\w+)", re.M)

# A fatbin, nvcc's container for device code, is a header followed by entries with a header each.
_FATBIN_START = struct.pack("<IH", 0xBA55ED50, 1)
_FATBIN = struct.Struct("<6xHQ")  # header size, total size of the entries
_ENTRY = struct.Struct("<H2xIQ12xI8xQ")  # kind, header size, code size, capability, flags
_PTX, _MACHINE_CODE = 1, 2
_SUFFIX_FLAGS = {"a": 1 << 20, "f": 1 << 21}


@contextmanager
def _mapped(path: Path) -> Iterator[mmap.mmap]:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        yield data


def is_intact(path: Path) -> bool:
    """Returns whether the file exists and can be parsed as an ELF library."""
    try:
        return path.is_file() and bool(read_linkage(path))
    except (ArchfitError, struct.error, LookupError):
        return False


def links_to_torch(path: Path) -> bool:
    with _mapped(path) as data:
        return any(data.find(name) >= 0 for name in (b"\0libc10.so\0", b"\0libtorch_cpu.so\0"))


def uses_torch_cxx_abi(path: Path) -> bool:
    """Returns whether the library imports any of torch's C++ symbols.

    The layout of torch's classes may change with any release. Its stable ABI has only C functions.
    """
    return any(re.match(_TORCH_CXX_SYMBOL, symbol) for symbol in read_linkage(path).imports)


def device_targets(path: Path) -> set[Target]:
    """Returns the architectures for which the library holds machine code or PTX."""
    targets = set()
    with _mapped(path) as data:
        for start in [match.start() for match in re.finditer(re.escape(_FATBIN_START), data)]:
            header, size = _FATBIN.unpack(data[start : start + _FATBIN.size].ljust(_FATBIN.size))
            at, end = start + header, min(start + header + size, len(data))
            while header == _FATBIN.size and at + _ENTRY.size <= end:
                kind, entry_header, code, number, flags = _ENTRY.unpack_from(data, at)
                if kind in (_PTX, _MACHINE_CODE):
                    suffix = next((s for s, flag in _SUFFIX_FLAGS.items() if flags & flag), "")
                    targets.add(Target(number // 10, number % 10, suffix, kind == _PTX))
                at += max(entry_header + code, _ENTRY.size)
    return targets


def unresolved_dependencies(
    path: Path, folders: Iterable[Path], environ: Mapping[str, str], with_symbols: bool
) -> tuple[list[str], str | None]:
    """Returns the libraries that `ldd` cannot find, and the first undefined torch symbol, if any.

    `folders` are searched first. Symbols are checked only if `with_symbols` is true.
    """
    search = os.pathsep.join(
        [*map(str, (*folders, path.parent)), environ.get("LD_LIBRARY_PATH", "")]
    )
    variables = {**environ, "LD_LIBRARY_PATH": search.rstrip(os.pathsep), "LC_ALL": "C"}
    variables["PATH"] = os.pathsep.join([environ.get("PATH", ""), os.defpath])
    done = run(["ldd", *(["-r"] if with_symbols else []), path], variables)
    printed = done.stdout + done.stderr
    absent = re.findall(r"^\s*(\S+) => not found|version `(\S+)' not found", printed, re.M)
    symbol = _TORCH_SYMBOL.search(printed)
    return [library or version for library, version in absent], symbol[1] if symbol else None
