"""The cache directory: checksummed entries, published atomically and bounded in size.

It takes no locks. An entry is one file that is whole or absent, so builds can share it anywhere.
"""

import contextlib
import json
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from archfit.support.console import say
from archfit.support.files import PARTIAL_SUFFIX, digest_bytes, write_atomically

KINDS = ("objects", "tuning")
_DIGEST_LENGTH = 64
_ABANDONED_AFTER = 3600  # seconds


class Store:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._said: set[str] = set()

    def _complain(self, problem: str) -> None:
        if problem not in self._said:
            self._said.add(problem)
            say(f"the cache in {self.directory} {problem}")

    def _folder(self, kind: str, key: str) -> Path:
        return self.directory / f"{kind}-v1" / key[:2] / key[2:40]

    def entries(self, kind: str, key: str) -> Iterator[tuple[Path, Any, bytes]]:
        """The path, header and payload of each variant under this key, newest first."""
        for _, _, path in sorted(_files(self._folder(kind, key), "[!.]*"), reverse=True):
            try:
                data = path.read_bytes()
            except FileNotFoundError:  # another build evicted it
                continue
            except OSError as error:
                self._complain(f"cannot be read ({error.strerror}); building without it")
                continue
            if digest_bytes(data[_DIGEST_LENGTH:]).encode() != data[:_DIGEST_LENGTH]:
                self._complain("has damaged entries; building without them")
                with contextlib.suppress(OSError):
                    path.unlink()
                continue
            header, _, payload = data[_DIGEST_LENGTH:].partition(b"\n")
            yield path, json.loads(header), payload

    def mark_used(self, path: Path) -> None:
        with contextlib.suppress(OSError):
            os.utime(path)

    def put(self, kind: str, key: str, variant: str, header: object, payload: bytes = b"") -> None:
        body = json.dumps(header).encode() + b"\n" + payload
        try:
            write_atomically(
                self._folder(kind, key) / variant[:40], digest_bytes(body).encode() + body
            )
        except OSError as error:
            self._complain(f"cannot be written ({error.strerror}); building without it")

    def files(self, kind: str) -> list[tuple[float, int, Path]]:
        return _files(self.directory, f"{kind}-v1/*/*/*")

    def trim(self, max_bytes: float) -> int:
        """Removes the least recently used entries, and returns the bytes that this freed."""
        # Measurements take a GPU to make again, so objects go first.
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
