"""Stores checksummed entries in the cache directory, and limits its size.

Each entry is one file that is written atomically, so builds can share the cache without locks.
"""

import contextlib
import json
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from archfit.support.console import say
from archfit.support.files import PARTIAL_SUFFIX, digest_bytes, write_atomically

KINDS = ("objects", "digests", "tuning")
_DIGEST_LENGTH = 64
_ABANDONED_AFTER = 3600  # seconds


class Entry(NamedTuple):
    path: Path
    header: Any
    payload: bytes


class Cache:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.used: set[Path] = set()  # the entries that this process has read or written
        self._warned: set[str] = set()

    def make_directory(self) -> None:
        """Creates the cache directory before any compile starts.

        Creating it during a compile would look like a new header in its parent folder.
        """
        with contextlib.suppress(OSError):  # writing the first entry reports the problem
            self.directory.mkdir(parents=True, exist_ok=True)

    def _warn_once(self, problem: str) -> None:
        if problem not in self._warned:
            self._warned.add(problem)
            say(f"the cache in {self.directory} {problem}")

    def _folder(self, kind: str, key: str) -> Path:
        return self.directory / f"{kind}-v1" / key[:2] / key[2:40]

    def _read(self, path: Path) -> Entry | None:
        try:
            data = path.read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            self._warn_once(f"cannot be read ({error.strerror}); building without it")
            return None
        if digest_bytes(data[_DIGEST_LENGTH:]).encode() != data[:_DIGEST_LENGTH]:
            self._warn_once("has damaged entries; building without them")
            with contextlib.suppress(OSError):
                path.unlink()
            return None
        header, _, payload = data[_DIGEST_LENGTH:].partition(b"\n")
        return Entry(path, json.loads(header), payload)

    def _variants(self, kind: str, key: str) -> list[Path]:
        return [path for _, _, path in sorted(_files(self._folder(kind, key), "[!.]*"))][::-1]

    def has(self, kind: str, key: str) -> bool:
        return bool(self._variants(kind, key))

    def entries(self, kind: str, key: str) -> Iterator[Entry]:
        """Returns the entry of each variant under this key, the most recently used first."""
        return filter(None, map(self._read, self._variants(kind, key)))

    def get(self, kind: str, key: str, variant: str) -> Entry | None:
        if entry := self._read(self._folder(kind, key) / variant[:40]):
            self.mark_used(entry)
        return entry

    def mark_used(self, entry: Entry) -> None:
        self.used.add(entry.path)
        with contextlib.suppress(OSError):
            os.utime(entry.path)

    def put(self, kind: str, key: str, variant: str, header: object, payload: bytes = b"") -> None:
        body = json.dumps(header).encode() + b"\n" + payload
        path = self._folder(kind, key) / variant[:40]
        try:
            write_atomically(path, digest_bytes(body).encode() + body)
            self.used.add(path)
        except OSError as error:
            self._warn_once(f"cannot be written ({error.strerror}); building without it")

    def files(self, kind: str) -> list[tuple[float, int, Path]]:
        """Returns the time of last use, the size and the path of each file of this kind."""
        return _files(self.directory, f"{kind}-v1/*/*/*")

    def trim(self, max_bytes: float) -> int:
        """Removes the least recently used entries, and returns the bytes that this freed."""
        # Objects are evicted first, because tuning measurements need a GPU to be repeated.
        files = [file for kind in KINDS for file in sorted(self.files(kind))]
        excess, freed = sum(size for _, size, _ in files) - max_bytes, 0
        for used, size, path in files:
            is_partial = path.name.endswith(PARTIAL_SUFFIX)
            if time.time() - used > _ABANDONED_AFTER if is_partial else freed < excess:
                with contextlib.suppress(OSError):
                    path.unlink()
                    freed += size
                    path.parent.rmdir()
        return freed


def _files(directory: Path, pattern: str) -> list[tuple[float, int, Path]]:
    found = []
    with contextlib.suppress(OSError):
        for path in directory.glob(pattern):
            with contextlib.suppress(OSError):
                status = path.stat()
                found.append((status.st_mtime, status.st_size, path))
    return found
