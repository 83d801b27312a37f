"""A process that calls one hook of a build backend. It can start before its task is known."""

import contextlib
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from archfit.install.channel import Channel, Topics
from archfit.support.processes import Lifeline, kill_group, watched


@dataclass(frozen=True)
class Launch:
    """All that decides how `child/hooks.py` starts."""

    python: Path
    source: Path
    variables: Mapping[str, str]
    packages: frozenset[str]  # the names in its environment's own site-packages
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

    def serve(self, topics: Topics, seconds: float) -> int | None:
        """Returns its exit status, or None if its time ran out."""
        with contextlib.closing(self):
            return self._channel.serve(self._child, topics, seconds)

    def close(self) -> None:
        with self._stack:
            if self.is_running():
                kill_group(self._child)


class HookProcesses:
    """Importing torch takes seconds, so one process may do that ahead of its hook."""

    def __init__(self) -> None:
        self._ahead: HookProcess | None = None

    def start_ahead(self, launch: Launch) -> None:
        self._ahead = self._ahead or HookProcess(launch, "early_hooks")

    def start(self, launch: Launch) -> HookProcess:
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
