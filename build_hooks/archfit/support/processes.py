"""Runs child processes so that none outlives archfit, however archfit ends."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

# This script runs a command beside a watcher, which kills their process group when standard input
# closes. When the command exits, any process that it left in the group is terminated too.
_WATCHER_SCRIPT = """
exec 3<&0 </dev/null
{ read -r _ <&3; kill -KILL 0; } >/dev/null 2>&1 &
"$@" 3<&-
status=$?
trap '' TERM; kill -TERM 0; kill -KILL $! 2>/dev/null; wait $! 2>/dev/null
exit $status
"""
_SIGNALLED = 128  # a shell adds this to the number of the signal that ended a command
KILLED = _SIGNALLED + 9  # 9 is SIGKILL, which the signal module lacks on Windows


class Lifeline:
    """A pipe whose closing kills the child processes that watch it.

    The kernel closes the pipe even if this process is killed.
    """

    def __init__(self) -> None:
        self.for_children, own = os.pipe()
        self._own_end = open(own, "wb")  # noqa: SIM115

    def cut(self) -> None:
        """Closes the pipe, which kills the commands that watch it, and any that start later."""
        self._own_end.close()

    def __enter__(self) -> "Lifeline":
        return self

    def __exit__(self, *_: object) -> None:
        self.cut()
        os.close(self.for_children)


@dataclass(frozen=True)
class ProcessResult:
    stdout: str = ""
    stderr: str = ""
    failure: str = ""  # empty on success; else completes "the program ..."
    status: int = 0


def describe_exit(code: int) -> str:
    number = -code if code < 0 else code - _SIGNALLED
    if 0 < number < signal.NSIG:
        return f"crashed with signal {number} ({signal.strsignal(number)})"
    return f"exited with status {code}"


def kill_group(child: "subprocess.Popen[str] | subprocess.Popen[bytes]") -> None:
    """Kills a child that leads its own session, and everything that it started."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(child.pid, signal.SIGKILL)
    # A process stuck inside the driver cannot die; do not hang along with it.
    with contextlib.suppress(subprocess.TimeoutExpired):
        child.wait(5)


def watched(command: Sequence[str | Path]) -> list[str | Path]:
    """Wraps a command so that its process group is killed when its standard input closes.

    Start the result in a new session, with a lifeline as its standard input.
    """
    return ["/bin/sh", "-c", _WATCHER_SCRIPT, "sh", *command]


def run(
    command: Sequence[str | Path],
    env: Mapping[str, str],
    timeout: float | None = 60,
    cwd: str | Path = "/",
    lifeline: Lifeline | None = None,
) -> ProcessResult:
    """Runs a command and captures its output. A failure or timeout is returned, not raised."""
    with contextlib.nullcontext(lifeline) if lifeline else Lifeline() as line:
        try:
            child = subprocess.Popen(
                watched(command),
                stdin=line.for_children,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                cwd=cwd,
                env=env,
                text=True,
                errors="surrogateescape",
                start_new_session=True,
            )
        except OSError as error:
            failure = f"could not be started ({error.strerror})"
            return ProcessResult("", f"error: {command[0]} {failure}", failure, 1)
        try:
            stdout, stderr = child.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            return ProcessResult(failure=f"gave no answer within {timeout:g} s", status=1)
        finally:
            if child.returncode is None:
                kill_group(child)
    status = child.returncode
    return ProcessResult(stdout, stderr, describe_exit(status) if status else "", status)


def remove_when_cut(directory: Path, lifeline: Lifeline) -> "subprocess.Popen[bytes]":
    """Starts a process that removes the directory once the lifeline closes.

    That works even if archfit is killed.
    """
    return subprocess.Popen(
        ["/bin/sh", "-c", 'read -r _; rm -rf -- "$1"', "sh", directory],
        stdin=lifeline.for_children,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        cwd="/",
        env={"PATH": os.pathsep.join([os.environ.get("PATH", ""), os.defpath])},
        start_new_session=True,
    )
