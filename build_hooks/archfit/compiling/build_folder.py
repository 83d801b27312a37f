"""Gives each running build its own build folder.

A build that runs alone always gets the same folder.
"""

import contextlib
import errno
import fcntl
import itertools
import os
import shutil
import socket
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from archfit.support.errors import ArchfitError

_LONGEST_BUILD = 86_400  # seconds


def _take(lock: IO[str], owner: Path) -> bool:
    """Tries to claim a build folder, and returns whether it succeeded.

    `lock` shows whether a build on this host holds the folder. Cluster file systems often have no
    locks, or locks that apply on one node only, so the file `owner` also names the holder's host.
    """
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        is_locked = True
    except BlockingIOError:
        return False
    except OSError:
        is_locked = False
    try:
        with owner.open("x") as file:
            file.write(socket.gethostname())
    except FileExistsError:
        with contextlib.suppress(FileNotFoundError):
            is_old = time.time() - owner.stat().st_mtime > _LONGEST_BUILD
            if is_locked and (is_old or owner.read_text() == socket.gethostname()):
                owner.write_text(socket.gethostname())  # the previous owner was killed
                return True
        return False
    return True


def _open_lock(folder: Path) -> IO[str]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        return (folder / ".lock").open("a")
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS):
            raise
        raise ArchfitError(
            f"cannot build in {folder}: {error.strerror}",
            "name a folder that can be written, with -C build-dir=DIR or ARCHFIT_BUILD_DIR",
        ) from error


@contextlib.contextmanager
def claim_folder(usual: Path) -> Iterator[Path]:
    """Claims and yields `usual`, or if it is in use, the first free `usual-2`, `usual-3`, etc."""
    for number in itertools.count(1):
        folder = usual if number == 1 else usual.with_name(f"{usual.name}-{number}")
        with _open_lock(folder) as lock:
            if not _take(lock, folder / ".owner"):
                continue
            try:
                # An earlier build's files may be stale. The cache restores the valid ones.
                for part in map(folder.joinpath, ("rendered", "objects")):
                    if os.path.lexists(part):
                        shutil.rmtree(part)
                    part.mkdir()
                yield folder
            finally:
                (folder / ".owner").unlink(missing_ok=True)
            return
