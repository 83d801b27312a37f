"""Runs a build backend's hook in a process, which can start before the hook is known."""

import contextlib
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from archfit.install.channel import Channel, TimeLimit, Topics
from archfit.support.processes import Lifeline, kill_group, watched


@dataclass(frozen=True)
class Launch:
    """Holds all that decides how `child/hooks.py` starts, so equal ones can share a process."""

    python: Path
    source: Path
    variables: Mapping[str, str]
    packages: frozenset[str]  # the entries in the build environment's own site-packages
    log: Path
    streams_stderr: bool


class HookProcess:
    def __init__(self, launch: Launch, module: str = "hooks") -> None:
        self.launch = launch
        with contextlib.ExitStack() as stack, launch.log.open("ab") as output:
            self._channel = channel = stack.enter_context(Channel())
            lifeline = stack.enter_context(Lifeline())
            self._child = subprocess.Popen(
                watched(channel.command(launch.python, module)),
                stdin=lifeline.for_children,
                stdout=output,
                stderr=None if launch.streams_stderr else output,
                cwd=launch.source,
                env=launch.variables,
                pass_fds=[channel.descriptor],
                start_new_session=True,
            )
            self._stack = stack.pop_all()

    def is_running(self) -> bool:
        return self._child.poll() is None

    def serve(self, topics: Topics, limit: TimeLimit) -> int | None:
        """Answers the process until it exits. Returns its exit status, or None on a timeout."""
        with contextlib.closing(self):
            return self._channel.serve(self._child, topics, limit)

    def close(self) -> None:
        with self._stack:
            if self.is_running():
                kill_group(self._child)


class HookProcesses:
    """Starts hook processes, one of them ahead of time, because importing torch takes seconds."""

    def __init__(self) -> None:
        self._ahead: HookProcess | None = None

    def start_ahead(self, launch: Launch) -> None:
        self._ahead = self._ahead or HookProcess(launch, "early_hooks")

    def start(self, launch: Launch) -> HookProcess:
        """Returns the process that was started ahead if it matches `launch`, or else a new one."""
        ahead = self._ahead
        if ahead and ahead.launch.python == launch.python:
            self._ahead = None
            if ahead.launch == launch and ahead.is_running():
                return ahead
            ahead.close()
        return HookProcess(launch)

    def close(self) -> None:
        if self._ahead:
            self._ahead.close()
