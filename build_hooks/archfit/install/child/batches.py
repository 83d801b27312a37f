"""Sends extensions to archfit in batches that are as large as the script allows."""

import os
import threading
from collections.abc import Callable
from typing import Any

from setuptools.errors import CompileError

from .channel import ask

_LONGEST_WAIT = 10.0  # seconds; a script's own lock may hold the other threads back


class Batches:
    def __init__(self, may_catch: bool) -> None:
        """`may_catch` means that the script may survive a failure, so each extension is tried."""
        self.binaries: dict[str, str] = {}  # the path of each binary, by extension name
        self.expected = 1  # how many threads are still to call `binary_of`
        self._may_catch, self._error = may_catch, ""
        self._waiting: list[dict[str, Any]] = []
        self._condition = threading.Condition()

    def compile(self, extensions: list[dict[str, Any]]) -> None:
        """Has archfit compile the extensions together, and notes their binaries.

        If the script may catch errors, a failed batch of several does not raise: `binary_of`
        retries each extension alone.
        """
        if extensions and not self._error:
            answer = ask("compile", extensions=extensions, environ=dict(os.environ))
            self.binaries.update(answer.get("binaries", {}))
            if "error" in answer and not self._may_catch:
                self._error = answer["error"]
            elif "error" in answer and not extensions[1:]:
                raise CompileError(answer["error"])
        if self._error:
            raise CompileError(self._error)

    def binary_of(self, name: str, describe: Callable[[], dict[str, Any]]) -> str:
        """Returns the path of an extension's binary, compiling it first if necessary.

        It waits for the other expected threads, so that their extensions go in the same batch.
        """
        with self._condition:
            if name not in self.binaries:
                self._waiting.append(described := describe())
                self._condition.wait_for(
                    lambda: len(self._waiting) >= self.expected or described not in self._waiting,
                    _LONGEST_WAIT,
                )
                if described in self._waiting:
                    batch, self._waiting = self._waiting, []
                    self.expected -= len(batch)
                    self._condition.notify_all()
                    self.compile(batch)
                if name not in self.binaries:
                    self.compile([described])
            return self.binaries.pop(name)
