"""Reads users' text files, writes files atomically, and hashes contents."""

import codecs
import hashlib
import json
import os
import sys
import uuid
from pathlib import Path
from typing import Any

from archfit.support.errors import ArchfitError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

MAX_TEXT_BYTES = 4 << 20
MAX_STORED_BYTES = 256 << 20  # for locks and benchmark results, which archfit writes itself
PARTIAL_SUFFIX = ".partial"


def require_file_or_nothing(path: Path) -> None:
    """Raises if the path exists and is not a regular file.

    Reading a pipe could block for ever, and replacing a device would break it.
    """
    if os.path.exists(path) and not os.path.isfile(path):
        kind = "a directory" if os.path.isdir(path) else "a pipe or a device"
        raise ArchfitError(f"{path} is {kind}", "name a regular file")


def read_text(path: Path, fallback_encoding: str | None = None, limit: int = MAX_TEXT_BYTES) -> str:
    """Returns a file's text, without a byte-order mark and with CRLF turned into LF.

    `fallback_encoding` is the encoding to fall back on for a file that is not UTF-8 or UTF-16.
    """
    require_file_or_nothing(path)
    try:
        with path.open("rb") as file:
            data = file.read(min(limit, path.stat().st_size) + 1)
    except OSError as error:
        raise ArchfitError(f"cannot read {path}: {error.strerror}", "check the path") from error
    if len(data) > limit:
        raise ArchfitError(
            f"{path} is larger than the limit of {limit >> 20} MiB",
            "check that it is the file you meant",
        )
    try:
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError as error:
        if fallback_encoding is None:
            raise ArchfitError(f"{path} is not text: {error}", "save it as UTF-8") from error
        text = data.decode(fallback_encoding, errors="replace")
    return text.replace("\r\n", "\n")


def read_toml(path: Path) -> dict[str, Any]:
    try:
        table: dict[str, Any] = tomllib.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise ArchfitError(f"{path} is not valid TOML: {error}", "correct that line") from error
    return table


def write_atomically(path: Path, data: bytes, mode: int | None = None) -> None:
    """Writes a file under a unique temporary name and renames it, so it needs no file lock."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}")
    try:
        partial.write_bytes(data)
        if mode is not None:
            partial.chmod(mode)
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def replace_stored_file(path: Path, text: str) -> None:
    """Atomically replaces a file that the user keeps, preserving symlinks and permissions."""
    data, real = text.encode(errors="backslashreplace"), Path(os.path.realpath(path))
    if len(data) > MAX_STORED_BYTES:
        raise ArchfitError(
            f"{path} would be larger than the limit of {MAX_STORED_BYTES >> 20} MiB",
            "split it into several files",
        )
    require_file_or_nothing(real)
    write_atomically(real, data, real.stat().st_mode & 0o777 if real.exists() else None)


def write_if_changed(path: Path, text: str) -> None:
    data = text.encode(errors="surrogateescape")
    if not path.is_file() or path.read_bytes() != data:
        write_atomically(path, data)


def digest_bytes(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def digest_file(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while piece := file.read(1 << 20):
            digest.update(piece)
    return digest.hexdigest()


def digest_source(path: Path) -> str:
    """Returns a hash of a file that ignores CRLF line ends and a byte-order mark."""
    return digest_bytes(path.read_bytes().removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n"))


def digest_of(*values: object) -> str:
    """Returns a hash of JSON-like values that ignores the order of keys."""
    return digest_bytes(json.dumps(values, sort_keys=True).encode())
