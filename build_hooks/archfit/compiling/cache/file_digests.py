"""Hashes of files' contents, and evidence that files stayed as they were."""

import hashlib
import os
import stat
import threading
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from archfit.support.files import digest_bytes

_PIECE = 8 << 20


class Stamp(NamedTuple):
    """Any write changes it: a program can restore a file's mtime, but not its ctime."""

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
        # uv and conda make hard links to the files of other environments, which changes ctime.
        now = now._replace(links=before.links, ctime=before.ctime)
    return now == before


class Watch:
    """Notices when one of some paths is written, replaced, or led elsewhere by a link."""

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
        """The latest ctime among them, in nanoseconds."""
        stamps = (*self.stamps.values(), *self._links.values())
        return max((stamp.ctime for stamp in stamps if stamp), default=0)


def _with_parents(paths: Iterable[str]) -> set[str]:
    found: set[str] = set()
    for path in paths:
        while path not in found:
            found.add(path)
            path = os.path.dirname(path)
    return found


class FileDigests:
    """Reads each file once in a build, and again only if it has changed."""

    def __init__(self) -> None:
        self._known: dict[Stamp, str | None] = {}
        self._reading: dict[Stamp, threading.Lock] = {}

    def of(self, path: str, stamp: Stamp | None = None) -> str | None:
        """None for anything but a regular file that can be read. A `stamp` must be a fresh one."""
        stamp = stamp or stamp_of(path)
        if stamp is None or not stat.S_ISREG(stamp.mode):
            return None
        with self._reading.setdefault(stamp, threading.Lock()):
            if stamp not in self._known:
                digest = _digest(path)
                if stamp_of(path) != stamp:  # it changed under the reading
                    return digest
                self._known[stamp] = digest
            return self._known[stamp]


def _digest(path: str) -> str | None:
    """In pieces, side by side: a link reads a gigabyte of torch's libraries."""
    try:
        with open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            if size <= _PIECE:
                return digest_bytes(file.read())

            def piece(start: int) -> bytes:
                return hashlib.sha256(os.pread(file.fileno(), _PIECE, start)).digest()

            with ThreadPoolExecutor(min(16, len(os.sched_getaffinity(0)))) as pool:
                return digest_bytes(b"".join(pool.map(piece, range(0, size, _PIECE))))
    except OSError:
        return None
