"""Brings steps' outputs into the build directory: from the cache, or else by running them."""

import contextlib
import fcntl
import re
import shlex
import shutil
import time
from collections.abc import Callable, Iterator, Sequence

from archfit.compiling.ninja import Outcome, run_graph
from archfit.compiling.object_cache import ObjectCache
from archfit.compiling.step import Step
from archfit.compiling.store import Store
from archfit.planning.plan import Plan
from archfit.support.console import progress, say
from archfit.support.errors import ArchfitError
from archfit.support.files import write_if_changed

# Each tool's own words, at the start of a line: a quoted source line may say "out of memory" too.
_OUT_OF_MEMORY = re.compile(
    r"^(\S+: fatal error: Killed signal|nvcc error .* died due to signal 9|Killed$"
    r"|\S+: out of memory|(Catastrophic error|LLVM ERROR): out of memory|virtual memory exhausted)",
    re.M,
)
_ERROR_LINE = re.compile(r"\b(error|fatal)\b[^:]*:|: cannot find |: not found")
_LINK_FAILED = re.compile(r"ld returned \d+ exit status|linker command failed")
_LINKER_ASIDE = re.compile(r"warning: |: in function |more undefined references")
_KILLED = 137


def first_error(printed: str) -> str:
    lines = printed.strip().splitlines()
    start = next((i for i, line in enumerate(lines) if _ERROR_LINE.search(line)), 0)
    if lines and _LINK_FAILED.search(lines[start]):  # the linker gave the cause before that
        causes = [line for line in lines[:start] if not _LINKER_ASIDE.search(line)]
        lines, start = causes or lines, 0
    return "\n".join(line[:400] for line in lines[start : start + 4])


def _ran_out_of_memory(outcome: Outcome) -> bool:
    return outcome.status == _KILLED or bool(_OUT_OF_MEMORY.search(outcome.printed))


class Runner:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.store = Store(plan.cache_dir)
        self.log = plan.build_dir / "build.log"
        self.ran = self.reused = 0

    def note(self, text: str) -> None:
        with self.log.open("a", errors="replace") as log:
            log.write(text + "\n")

    def failure(self, outcome: Outcome, fix: str = "") -> ArchfitError:
        error = first_error(outcome.printed) or f"exit status {outcome.status}"
        if _ran_out_of_memory(outcome):
            error, fix = "it ran out of memory even alone", "give the machine or container more"
        return ArchfitError(f"{outcome.step.label} failed:\n{error}\n  full log: {self.log}", fix)

    def run(self, steps: Sequence[Step], verb: str) -> list[Outcome]:
        """Raises at the first failure."""
        outcomes = self.attempt(steps, verb, stop_at_failure=True)
        for outcome in outcomes:
            if outcome.status:
                raise self.failure(outcome)
        return outcomes

    def attempt(
        self, steps: Sequence[Step], verb: str | None, stop_at_failure: bool = False
    ) -> list[Outcome]:
        """Returns each failure as a value. Without a verb, it shows no progress."""
        cache = ObjectCache(self.store, self.plan.build_dir)
        done: dict[str, Outcome] = {}
        for step in steps:
            for name, text in step.side_files.items():
                write_if_changed(self.plan.build_dir / name, text)
            if (printed := cache.restore(step)) is not None:
                done[step.output] = Outcome(step, 0, printed)
                self.note(f"# from the cache: {step.label}")
        self.reused += len(done)
        # The heaviest are the slowest too, so they start first.
        misses = sorted((s for s in steps if s.output not in done), key=lambda s: -s.memory)
        if misses:
            with progress(verb, len(misses)) as report:
                for outcome in self._execute(misses, cache, stop_at_failure):
                    done[outcome.step.output] = outcome
                    report(outcome.step.label + (" (failed)" if outcome.status else ""))
        return [done[step.output] for step in steps if step.output in done]

    def _execute(
        self, steps: list[Step], cache: ObjectCache, stop_at_failure: bool
    ) -> Iterator[Outcome]:
        jobs = self.plan.jobs_for(step.memory for step in steps)
        while steps:
            jobs, killed, started = min(jobs, len(steps)), [], time.time()
            with contextlib.closing(run_graph(self.plan, steps, jobs)) as outcomes:
                for outcome in outcomes:
                    self.ran += 1
                    self.note(f"$ {shlex.join(outcome.step.command)}\n{outcome.printed}")
                    if outcome.status and jobs > 1 and _ran_out_of_memory(outcome):
                        killed.append(outcome.step)
                        continue
                    if not outcome.status:
                        cache.publish(outcome.step, outcome.printed, started)
                    yield outcome
                    if outcome.status and stop_at_failure:
                        return
            steps, jobs = killed, max(1, min(jobs // 2, len(killed)))
            if killed:
                say(f"{killed[0].label} was killed for memory; trying again with {jobs} at once")


@contextlib.contextmanager
def open_runner(plan: Plan) -> Iterator[Runner]:
    """Takes the build directory for one build, and tidies up after it."""
    plan.require_installed()
    if error := plan.tools.missing_tool():
        raise error
    plan.build_dir.mkdir(parents=True, exist_ok=True)
    with (plan.build_dir / ".lock").open("w") as lock:
        _wait_for(lambda mode: fcntl.flock(lock, mode), plan)
        runner = Runner(plan)
        runner.log.write_text("")
        # Nothing here is trusted: what is still good comes back from the cache.
        shutil.rmtree(plan.build_dir / "objects", ignore_errors=True)
        try:
            yield runner
        finally:
            shutil.rmtree(plan.build_dir / "tmp", ignore_errors=True)
            if runner.ran:
                runner.store.trim(plan.settings.cache_size * 1e9)


def _wait_for(lock: Callable[[int], None], plan: Plan) -> None:
    try:
        lock(fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        say(f"waiting for another build in {plan.build_dir}")
        lock(fcntl.LOCK_EX)
    except OSError:
        say(f"{plan.build_dir} cannot be locked; give builds that run together a build-dir each")
