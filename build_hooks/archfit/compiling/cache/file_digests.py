"""Hashes files, and detects whether files have changed."""

import hashlib
import os
import stat
import threading
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import BinaryIO, NamedTuple

from archfit.compiling.cache.entries import Cache
from archfit.support.files import digest_bytes, digest_of

_PIECE_BYTES = 8 << 20
_HEAD_BYTES = 1 << 20
# A file's digest is cached on disk only if the file is this many nanoseconds old. With a coarse
# clock, the next write to a newer file could leave its ctime unchanged.
_MIN_AGE_NS = 60 * 10**9


class Stamp(NamedTuple):
    """A file's metadata. Any write changes it, since a program can restore mtime but not ctime."""

    mode: int
    device: int
    inode: int
    size: int
    mtime: int
    links: int
    ctime: int


def stamp_of(path: str, follow_links: bool = True) -> Stamp | None:
    try:
        s = os.stat(path, follow_symlinks=follow_links)
    except (OSError, ValueError):
        return None
    return Stamp(s.st_mode, s.st_dev, s.st_ino, s.st_size, s.st_mtime_ns, s.st_nlink, s.st_ctime_ns)


def _is_same(before: Stamp | None, now: Stamp | None) -> bool:
    if before and now and now.links != before.links and not stat.S_ISDIR(now.mode):
        # uv and conda hard-link files between environments, which changes ctime but not content.
        now = now._replace(links=before.links, ctime=before.ctime)
    return now == before


class Watch:
    """Detects whether any of some paths is written, replaced, or redirected by a symbolic link."""

    def __init__(self, paths: Iterable[str]) -> None:
        self.stamps = {path: stamp_of(path, follow_links=False) for path in paths}
        folders = _with_parents(map(os.path.dirname, self.stamps))
        self._links = {f: stamp_of(f, follow_links=False) for f in folders if os.path.islink(f)}
        for path, stamp in self.stamps.items():
            if stamp and stat.S_ISLNK(stamp.mode):
                self._links[path], self.stamps[path] = stamp, stamp_of(path)

    def was_written(self) -> bool:
        return not all(
            _is_same(before, stamp_of(path, follow_links=stamps is self.stamps))
            for stamps in (self.stamps, self._links)
            for path, before in stamps.items()
        )

    def last_change(self) -> int:
        """Returns the latest ctime of the paths and the links that lead to them, in nanoseconds."""
        stamps = (*self.stamps.values(), *self._links.values())
        return max((stamp.ctime for stamp in stamps if stamp), default=0)


def _with_parents(paths: Iterable[str]) -> set[str]:
    found: set[str] = set()
    for path in paths:
        while path not in found:
            found.add(path)
            path = os.path.dirname(path)
    return found


# All builds in this process share these digests, since each reads torch's libraries.
_known: dict[Stamp, str] = {}
_reading: dict[Stamp, threading.Lock] = {}


class FileDigests:
    """Hashes each file once, and again only if it has changed."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache

    def of(self, path: str, stamp: Stamp | None = None) -> str | None:
        """Returns a file's digest, or None unless it is a readable regular file.

        `stamp` saves a call to stat, and must be up to date.
        """
        stamp = stamp or stamp_of(path)
        if stamp is None or not stat.S_ISREG(stamp.mode):
            return None
        with _reading.setdefault(stamp, threading.Lock()):
            if stamp in _known:
                return _known[stamp]
            try:
                with open(path, "rb") as file:
                    is_small = stamp.size <= _PIECE_BYTES
                    digest = digest_bytes(file.read()) if is_small else self._of_large(file, stamp)
            except OSError:
                return None
            if stamp_of(path) == stamp:  # otherwise it changed while it was read
                _known[stamp] = digest
            return digest

    def _of_large(self, file: BinaryIO, stamp: Stamp) -> str:
        """Hashes a large file in parallel pieces, and keeps the digest in the cache.

        That saves hashing a gigabyte of torch's libraries for each link. Files in two read-only
        images can have the same stamp, so the key includes the file's first bytes too.
        """
        key = digest_of([stamp, digest_bytes(file.read(_HEAD_BYTES))])
        if entry := self._cache.get("digests", key, "file"):
            return str(entry.header["digest"])
        is_old_enough = time.time_ns() - stamp.ctime > _MIN_AGE_NS

        def piece(start: int) -> bytes:
            return hashlib.sha256(os.pread(file.fileno(), _PIECE_BYTES, start)).digest()

        with ThreadPoolExecutor(min(16, len(os.sched_getaffinity(0)))) as pool:
            digest = digest_bytes(b"".join(pool.map(piece, range(0, stamp.size, _PIECE_BYTES))))
        if is_old_enough and stamp_of(file.name) == stamp:
            self._cache.put("digests", key, "file", {"digest": digest})
        return digest
