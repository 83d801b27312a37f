"""Answers a child's questions while it runs. `child/channel.py` is the other end.

They go through named pipes, because pip closes every descriptor that its children could inherit.
"""

import contextlib
import json
import math
import os
import select
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from archfit.adopting.child.channel import VARIABLE

CHILD_PACKAGE = "_archfit_child"
_POLL_SECONDS = 0.02


def place_child_code(folder: Path) -> None:
    """Makes it importable from that folder."""
    source = Path(__file__).with_name("child")
    shutil.copytree(source, folder / CHILD_PACKAGE, ignore=shutil.ignore_patterns("__pycache__"))


class Conversation:
    def __init__(self, folder: Path, questions: int, answers: int) -> None:
        self.variables = {VARIABLE: str(folder)}
        self._questions, self._answers = questions, answers

    def serve(
        self,
        child: "subprocess.Popen[bytes]",
        topics: Mapping[str, Callable[..., object]],
        seconds: float = math.inf,
    ) -> int | None:
        """The child's exit status, or None if its time ran out. Answering takes none of it."""
        received, deadline = b"", time.monotonic() + seconds
        while child.poll() is None:
            if time.monotonic() > deadline:
                return None
            if select.select([self._questions], [], [], _POLL_SECONDS)[0]:
                received += os.read(self._questions, 1 << 20)
            if received.endswith(b"\n"):
                question, received, asked = json.loads(received), b"", time.monotonic()
                answer = topics[question.pop("topic")](**question)
                os.write(self._answers, json.dumps(answer, default=os.fspath).encode() + b"\n")
                deadline += time.monotonic() - asked
        return child.returncode


@contextlib.contextmanager
def conversation(scratch: Path) -> Iterator[Conversation]:
    with tempfile.TemporaryDirectory(dir=scratch) as folder, contextlib.ExitStack() as stack:
        ends = []
        for name in ("questions", "answers"):
            os.mkfifo(Path(folder, name))
            ends.append(os.open(Path(folder, name), os.O_RDWR))  # so that opening never waits
            stack.callback(os.close, ends[-1])
        yield Conversation(Path(folder), *ends)
