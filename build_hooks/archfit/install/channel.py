"""Runs a module of `child/` in another interpreter, and answers its requests while it runs.

A request is a topic and keyword arguments, as JSON. `Topics` maps each topic to its handler.
"""

import fcntl
import json
import math
import os
import subprocess
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from multiprocessing import Pipe
from pathlib import Path

Topics = Mapping[str, Callable[..., object]]

_POLL_SECONDS = 0.02
_FIRST_FREE_DESCRIPTOR = 10  # the shell that watches a child uses lower ones


@dataclass(frozen=True)
class TimeLimit:
    """How long a child may run. The time that archfit spends answering it does not count."""

    seconds: float = math.inf
    restarted_by: str | None = None  # a topic that gives the child the whole time again


NO_LIMIT = TimeLimit()


class Channel:
    def __init__(self) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            self.descriptor = fcntl.fcntl(theirs, fcntl.F_DUPFD_CLOEXEC, _FIRST_FREE_DESCRIPTOR)

    def __enter__(self) -> "Channel":
        return self

    def __exit__(self, *_: object) -> None:
        self._connection.close()
        os.close(self.descriptor)

    def command(self, python: str | Path, module: str) -> list[str | Path]:
        """Returns the command that runs `module` of `child/`. It must inherit `descriptor`."""
        return [python, Path(__file__).with_name("child"), module, str(self.descriptor)]

    def serve(
        self, child: "subprocess.Popen[bytes]", topics: Topics, limit: TimeLimit = NO_LIMIT
    ) -> int | None:
        """Answers the child until it exits. Returns its exit status, or None on a timeout."""
        deadline = time.monotonic() + limit.seconds
        while child.poll() is None:
            if time.monotonic() > deadline:
                return None
            if self._connection.poll(_POLL_SECONDS):
                (topic, details), asked = (
                    json.loads(self._connection.recv_bytes()),
                    time.monotonic(),
                )
                answer = topics[topic](**details)
                self._connection.send_bytes(json.dumps(answer, default=os.fspath).encode())
                left = limit.seconds if topic == limit.restarted_by else deadline - asked
                deadline = time.monotonic() + left
        return child.returncode
