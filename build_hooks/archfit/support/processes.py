"""The one wrapper for short child processes."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Finished:
    stdout: str = ""
    stderr: str = ""
    failure: str = ""  # empty on success; else completes "the program ..."


def describe_exit(code: int) -> str:
    if code < 0:
        return f"crashed with signal {-code} ({signal.strsignal(-code)})"
    return f"exited with status {code}"


def kill_group(child: "subprocess.Popen[str] | subprocess.Popen[bytes]") -> None:
    """Ends a child that leads its own session, and everything it started."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(child.pid, signal.SIGKILL)
    # A process stuck inside the driver cannot die; do not hang along with it.
    with contextlib.suppress(subprocess.TimeoutExpired):
        child.wait(5)


def run(command: Sequence[str | Path], env: Mapping[str, str], timeout: float = 60) -> Finished:
    """Runs a command. A failure of any kind is a value."""
    try:
        child = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            cwd="/",
            env=env,
            text=True,
            errors="replace",
            start_new_session=True,
        )
    except OSError as error:
        return Finished(failure=f"could not be started ({error.strerror})")
    try:
        stdout, stderr = child.communicate(timeout=timeout)
    except subprocess.TimeoutExpired:
        return Finished(failure=f"gave no answer within {timeout:g} s")
    finally:
        if child.returncode is None:
            kill_group(child)
    return Finished(stdout, stderr, describe_exit(child.returncode) if child.returncode else "")
