"""Reads, writes and prunes the store: a folder for each package, with a zip file for each build.

Entries are published by an atomic rename, so readers and writers need no lock.
"""

import contextlib
import json
import os
import re
import shutil
import stat
import time
import uuid
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from archfit.store.claim import Claim
from archfit.support.files import PARTIAL_SUFFIX, digest_bytes

_LAYOUT = "v2"
_HEADER = "entry.json"
_ABANDONED_AFTER = 3600  # seconds
READ_ERRORS = (
    OSError,
    EOFError,
    KeyError,
    ValueError,
    TypeError,
    RuntimeError,
    zipfile.BadZipFile,
    zlib.error,
)


@dataclass(frozen=True)
class Entry:
    """One stored build: its zip file, and the fields of that file's header."""

    path: Path
    recipe: dict[str, str]
    extensions: list[str]
    toolchain: dict[str, Any]  # from `describe_toolchain`

    def read(self, member: str) -> bytes:
        """Returns a member's bytes. Raises one of `READ_ERRORS` if the file is corrupt or gone."""
        with zipfile.ZipFile(self.path) as archive:
            return archive.read(member)

    def mark_used(self) -> None:
        with contextlib.suppress(OSError):
            os.utime(self.path)


def _read_entry(path: Path) -> Entry | None:
    with contextlib.suppress(*READ_ERRORS), zipfile.ZipFile(path) as archive:
        return Entry(path, **json.loads(archive.read(_HEADER)))
    return None


def _glob(folder: Path, pattern: str) -> list[Path]:
    with contextlib.suppress(OSError):
        return sorted(folder.glob(pattern))
    return []


class PackageFolder:
    """One package's folder in the store.

    New files and folders get the permissions and group of the store's root, whatever the umask.
    """

    def __init__(self, store: Path, package: str) -> None:
        self._store = store
        self.path = store / _LAYOUT / (re.sub(r"[\W_]+", "-", package.lower())[:100] or "-")

    def files(self) -> list[Path]:
        return _glob(self.path, "*.zip")

    def entries(self) -> list[Entry]:
        return list(filter(None, map(_read_entry, self.files())))

    def claim(self, name: str, timeout: float | None = None) -> Claim:
        return Claim(self.path / name, self._create, timeout)

    def names(self, suffix: str) -> list[str]:
        return [path.name for path in _glob(self.path, f"*{suffix}")]

    def _copy_permissions(self, path: Path, mask: int) -> None:
        root = self._store.stat()
        with contextlib.suppress(OSError):  # some file systems have no owners or modes
            os.chown(path, -1, root.st_gid)
        with contextlib.suppress(OSError):
            path.chmod(stat.S_IMODE(root.st_mode) & mask)

    def _create(self, path: Path) -> IO[bytes]:
        self._store.mkdir(parents=True, exist_ok=True)
        for folder in (self.path.parent, self.path):
            with contextlib.suppress(FileExistsError):
                folder.mkdir()
                self._copy_permissions(folder, 0o7777)
        file = path.open("xb")
        self._copy_permissions(path, 0o666)
        return file

    def publish(self, key: str, header: Mapping[str, Any], members: Mapping[str, bytes]) -> None:
        """Adds a build under `key`, and deletes the files that dead nodes have left behind.

        The caller holds the claim on `key`, so any partial file with that key is a dead node's.
        """
        for path in _glob(self.path, "*"):
            with contextlib.suppress(OSError):
                is_ours = path.name.startswith(key) and path.suffix == PARTIAL_SUFFIX
                if is_ours or (path.suffix != ".zip" and _age(path) > _ABANDONED_AFTER):
                    path.unlink()
        members = {_HEADER: json.dumps(header).encode(), **members}
        variant = digest_bytes("".join(map(digest_bytes, members.values())).encode())[:16]
        self.write(f"{key}-{variant}.zip", members)

    def write(self, name: str, members: Mapping[str, bytes]) -> None:
        """Writes a zip file atomically."""
        partial = self.path / f"{name}-{uuid.uuid4().hex}{PARTIAL_SUFFIX}"
        try:
            with self._create(partial) as file, zipfile.ZipFile(file, "w") as archive:
                for member, data in members.items():
                    archive.writestr(member, data, zipfile.ZIP_DEFLATED, compresslevel=1)
            os.replace(partial, self.path / name)
        finally:
            with contextlib.suppress(OSError):
                partial.unlink()


def _age(path: Path) -> float:
    return time.time() - path.lstat().st_mtime


def all_entries(store: Path) -> Iterator[tuple[Path, Entry | None]]:
    """Yields each zip file in the store with its entry, or with None if it is damaged."""
    return ((path, _read_entry(path)) for path in _glob(store, f"{_LAYOUT}/*/*.zip"))


def prune(store: Path, seconds: float) -> tuple[int, list[OSError]]:
    """Removes the entries unused for `seconds`. Returns the bytes freed, and the errors met."""
    freed, failures = 0, []
    # v1 is the layout of earlier releases, whose wheels this one cannot use.
    for path in (*_glob(store, f"{_LAYOUT}/*/*"), *_glob(store, f"v1/{'[0-9a-f]' * 24}")):
        try:
            is_finished = path.suffix in (".zip", "")  # a running build may own any other file
            if _age(path) > (seconds if is_finished else _ABANDONED_AFTER):
                size = sum(file.lstat().st_size for file in (*path.rglob("*.*"), path))
                shutil.rmtree(path) if path.is_dir() else path.unlink()
                freed += size
        except FileNotFoundError:
            pass
        except OSError as error:
            failures.append(error)
    return freed, failures
