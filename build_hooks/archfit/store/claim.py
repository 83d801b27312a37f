"""A lease on a piece of work, so that only one node does it.

Cluster file systems often have no locks, and their nodes' clocks differ. So a claim is a file that
its owner rewrites as a heartbeat, and it counts as abandoned once another node has seen no change
in it for a while. Claims only save time: the store stays correct if two nodes do the same work.
"""

import contextlib
import errno
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import IO

_HEARTBEAT_SECONDS = 2.0
_ABANDONED_AFTER = 90.0  # seconds; longer than NFS caches a file's attributes


def _pid_namespace() -> str:
    """Identifies this boot and PID namespace. A host name would not: containers may share one."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot}-{os.stat('/proc/self/ns/pid').st_ino}"


class Claim:
    def __init__(
        self, path: Path, create: Callable[[Path], IO[bytes]], timeout: float | None = None
    ) -> None:
        """`create` opens a new file, and fails if the file exists.

        `timeout` is how many seconds without a heartbeat make another node's claim abandoned.
        """
        self._path, self._create, self._timeout = path, create, timeout
        self._owner = f"{socket.gethostname()} {_pid_namespace()} {os.getpid()} {uuid.uuid4().hex}"
        self._released = threading.Event()
        self._heartbeat_thread: threading.Thread | None = None
        self._seen, self._seen_at = "", time.monotonic()

    @property
    def holder(self) -> str:
        """The name of the host that held the claim when it was last read."""
        return self._seen.partition(" ")[0] or "another node"

    def try_to_take(self) -> bool:
        """Takes the claim if it is free or abandoned, and returns whether that worked.

        Raises OSError if the store cannot be written.
        """
        try:
            if self._path.exists() and not self.is_alive():
                self._path.unlink(missing_ok=True)
            with self._create(self._path) as file:
                file.write(self._owner.encode())
        except OSError as error:
            if error.errno in (errno.EEXIST, errno.ESTALE):
                return False
            # An empty claim file would hold up the other nodes.
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                self._path.unlink(missing_ok=True)
            raise
        self._released.clear()
        self._heartbeat_thread = threading.Thread(target=self._heartbeat, daemon=True)
        self._heartbeat_thread.start()
        return True

    def is_alive(self) -> bool:
        """Returns whether the claim exists, and its owner has neither died nor timed out."""
        try:
            text = self._path.read_text(errors="replace")
        except FileNotFoundError:
            return False
        except OSError:  # NFS fails the read while another node replaces the file
            text = self._seen
        if text != self._seen:
            self._seen, self._seen_at = text, time.monotonic()
        words = text.split()
        has_died = words[1:2] == [_pid_namespace()] and not Path("/proc", *words[2:3]).exists()
        unchanged_for = time.monotonic() - self._seen_at
        return not has_died and unchanged_for <= (self._timeout or _ABANDONED_AFTER)

    def _is_ours(self) -> bool:
        return self._path.read_text(errors="replace").startswith(self._owner)

    def _heartbeat(self) -> None:
        while not self._released.wait(_HEARTBEAT_SECONDS):
            with contextlib.suppress(OSError):
                if self._is_ours():
                    with self._path.open("r+") as file:
                        file.write(f"{self._owner} {time.time():.0f}")

    def release(self) -> None:
        if self._heartbeat_thread:
            self._released.set()
            self._heartbeat_thread.join()
            self._heartbeat_thread = None
            with contextlib.suppress(OSError):
                if self._is_ours():
                    self._path.unlink()
