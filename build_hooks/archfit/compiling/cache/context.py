"""Holds what the steps of one batch share, and runs commands and accesses the cache for them."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path

from archfit.compiling.cache.entries import Cache
from archfit.compiling.cache.file_digests import FileDigests
from archfit.compiling.cache.observed import Observed
from archfit.compiling.step import Outcome, Step
from archfit.compiling.view import View
from archfit.support.files import write_atomically
from archfit.support.processes import Lifeline, ProcessResult, run

_FAILED = "failed-"


class CannotKeyError(Exception):
    """Raised if a result may depend on something outside its cache key. The message says what."""


def _for_launcher(step: Step, view: View) -> tuple[str, ...]:
    """Returns an nvcc command adapted for a launcher such as sccache.

    sccache remembers a compiler's location between builds, so compilers get their real paths. It
    also gives nvcc the source's real path, which -ffile-prefix-map maps back.
    """
    flags = [
        view.reveal(f) if before == "-ccbin" else f for before, f in pairwise(("", *step.flags))
    ]
    folder = os.path.dirname(step.inputs[0])
    real = os.path.dirname(os.path.realpath(view.path(step.inputs[0])))
    if re.fullmatch(r"[\w/.-]+", real + folder):  # nvcc mangles other characters
        flags.append(f"-Xcompiler=-ffile-prefix-map={real}/={os.path.join(folder, '')}")
    return replace(step, tool=tuple(map(view.reveal, step.tool)), flags=tuple(flags)).command


@dataclass(frozen=True)
class Context:
    view: View
    environ: Mapping[str, str]
    launcher: tuple[str, ...]
    cache: Cache
    digests: FileDigests
    query_results: dict[object, ProcessResult]  # memoized queries of tools, such as `gcc -###`
    lifeline: Lifeline
    observed: Observed
    can_repair: Callable[[Outcome], bool]  # whether a failure is repairable, and so worth caching
    needs_expanding: dict[str, bool] = field(default_factory=dict)  # by a header's digest

    def run(
        self, command: Sequence[str], variables: Mapping[str, str] | None = None
    ) -> ProcessResult:
        environ = {**self.environ, **(variables or {})}
        return run(command, environ, None, self.view.directory, self.lifeline)

    def compile(self, step: Step) -> Outcome:
        is_launched_nvcc = self.launcher and step.kind == "cuda"
        command = _for_launcher(step, self.view) if is_launched_nvcc else step.command
        done = self.run([*self.launcher, *command])
        return Outcome(step, done.status, done.stdout + done.stderr)

    def start_of(self, step: Step) -> int:
        """Returns when the step began, in nanoseconds by the file system's own clock."""
        return os.stat(self.view.path(step.start_mark)).st_ctime_ns

    def digest(self, name: str) -> str | None:
        return self.digests.of(self.view.path(name))

    def restore(self, step: Step, key: str, variant: str) -> Outcome | None:
        """Restores the step's output from the cache, or returns None if the cache lacks it."""
        if entry := self.cache.get("objects", key, variant):
            write_atomically(Path(self.view.path(step.output)), entry.payload, entry.header["mode"])
            return Outcome(step, 0, entry.header["printed"], reused=True)
        return None

    def known_failure(self, step: Step, key: str, variant: str) -> Outcome | None:
        """Returns the step's cached failure, but only if a repair can fix it.

        So a failure that stops the build always comes from a fresh compile.
        """
        entry = self.cache.get("objects", key, _FAILED + variant)
        failure = entry and Outcome(step, 1, entry.header["printed"], reused=True)
        return failure if failure and self.can_repair(failure) else None

    def publish_failure(self, outcome: Outcome, key: str, variant: str) -> None:
        """Caches a repairable failure, so that later builds go straight to the repair."""
        if self.can_repair(outcome):
            self.cache.put("objects", key, _FAILED + variant, {"printed": outcome.printed})

    def publish(self, outcome: Outcome, key: str, variant: str, **more: object) -> None:
        """Stores the step's output in the cache. `more` is added to the entry's header."""
        output = Path(self.view.path(outcome.step.output))
        header = {"mode": output.stat().st_mode & 0o777, "printed": outcome.printed, **more}
        self.cache.put("objects", key, variant, header, output.read_bytes())
