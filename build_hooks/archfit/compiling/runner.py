"""Runs compile and link steps in parallel, or restores their outputs from the cache."""

import contextlib
import os
import re
import shlex
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from archfit.compiling.build_folder import claim_folder
from archfit.compiling.cache.cached_link import link
from archfit.compiling.cache.context import CannotKeyError, Context
from archfit.compiling.cache.cuda_compile import compile_cuda, cuda_headers, cuda_snapshot
from archfit.compiling.cache.entries import Cache
from archfit.compiling.cache.file_digests import FileDigests
from archfit.compiling.cache.host_compile import compile_host, host_headers, host_snapshot
from archfit.compiling.cache.nvcc_stages import stages_of
from archfit.compiling.cache.observed import Observed
from archfit.compiling.cache.pruner import building_pruner_for
from archfit.compiling.commands import compile_step
from archfit.compiling.device_link import link_device_code
from archfit.compiling.diagnostics import (
    first_error,
    fix_for,
    ran_out_of_memory,
    ran_out_of_resources,
)
from archfit.compiling.driver_stub import make_driver_stub
from archfit.compiling.linking import DRIVER_STUB, library_flags
from archfit.compiling.repairs.catalogue import advice_for
from archfit.compiling.repairs.tracker import RepairTracker
from archfit.compiling.schedule import Schedule, Team, weight_of
from archfit.compiling.step import Outcome, Step
from archfit.compiling.view import OBJECTS, RENDERED, View, open_view
from archfit.config.project import uses_cuda
from archfit.planning.plan import Plan
from archfit.planning.render_plan import RenderPlan
from archfit.planning.units import Unit
from archfit.probes.compiler import NVCC_VARIABLES
from archfit.probes.libraries import DRIVER, Library
from archfit.rendering.renderer import Renderer
from archfit.support.console import progress, say
from archfit.support.errors import ArchfitError
from archfit.support.files import write_atomically
from archfit.support.processes import Lifeline, ProcessResult
from archfit.support.secrets import masked

T = TypeVar("T")

_OWN_VARIABLES = {
    "PWD": "/proc/self/cwd",  # compilers record this in place of the view's real path
    "LC_ALL": "C",
    "MAKEFLAGS": "",
}
_PERFORM = {
    "c": compile_host,
    "c++": compile_host,
    "cuda": compile_cuda,
    "device link": link_device_code,
    "link": link,
}


class Runner:
    """Runs the steps of one build in its build folder, and writes its log."""

    def __init__(self, plan: Plan, folder: Path, view: View) -> None:
        self.plan, self.folder, self.view = plan, folder, view
        self.cache = Cache(plan.cache_dir)
        self.cache.make_directory()
        self.digests = FileDigests(self.cache)
        self.log = folder / "build.log"
        self.rendered = self.real_path(RENDERED)
        self.ran = self.reused = 0
        self.seconds: dict[str, float] = {}  # how long each step ran, by its output
        self.hides_source_path = True  # the toolchain check clears this if nvcc cannot do it
        self.failed: Outcome | None = None  # the failure that made `run` raise
        self.observed = Observed()
        self.repair_tracker = RepairTracker(view, plan.settings.repairs)
        self._query_results: dict[object, ProcessResult] = {}

    def real_path(self, name: str) -> Path:
        """Returns the real path of a name in the view."""
        return self.plan.project.root / self.view.reveal(name)

    def render(self, render_plan: RenderPlan, units: Iterable[Unit]) -> None:
        """Renders the templates, and deletes other rendered files, which could hide a header."""
        written = Renderer(render_plan).render(units, self.rendered)
        for other in set(self.rendered.iterdir()) - set(written):
            other.unlink()

    def stub_driver(self) -> dict[str, Library]:
        """Builds a stub of the driver if a link needs one, and returns it by library name."""
        plan, extensions = self.plan, self.plan.project.config.extensions
        flags = (f for e in extensions for f in library_flags(plan, e, False, uses_cuda(e)))
        if f"-L{DRIVER_STUB}" not in flags:
            return {}
        make_driver_stub(plan, self.real_path(DRIVER_STUB))
        return {DRIVER: Library(self.real_path(DRIVER_STUB), f"-l{DRIVER}")}

    def step_for(self, unit: Unit) -> Step:
        return compile_step(self.plan, unit, self.hides_source_path)

    def note(self, text: str) -> None:
        """Appends a line to the build's log, with secrets masked."""
        with self.log.open("a", errors="replace") as log:
            log.write(masked(text) + "\n")

    def failure(self, outcome: Outcome, fix: str = "") -> ArchfitError:
        """Returns the error to show for a failed step."""
        error = first_error(outcome.printed) or f"exit status {outcome.status}"
        advice = advice_for(outcome.step.kind, outcome.printed, self.plan.settings.repairs)
        fix = fix or fix_for(outcome) or advice
        if "Argument list too long" in outcome.printed:
            fix = "its command line is too long: move flags into a file, and pass it as @FILE"
        if ran_out_of_memory(outcome):
            error = "it ran out of memory even alone"
            fix = "give the machine or container more memory"
        return ArchfitError(f"{outcome.step.label} failed:\n{error}\n  full log: {self.log}", fix)

    @contextlib.contextmanager
    def context(self, given: Mapping[str, str] | None = None) -> Iterator[Context]:
        """Yields the context for a batch of steps. `given` replaces the plan's environment."""
        # The flags from nvcc's environment variables are already on the command lines.
        environ = {k: v for k, v in (given or self.plan.environ).items() if k not in NVCC_VARIABLES}
        # With huge pages for their heaps, nvcc's front ends take up to a fifth less time.
        environ.setdefault("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1")
        # nvcc fails if TMPDIR has a space. The system's folder is preferred, because a launcher's
        # server, such as sccache's, keeps using TMPDIR after the build.
        temporary = tempfile.gettempdir()
        environ["TMPDIR"] = temporary if re.fullmatch(r"[\w/.-]+", temporary) else OBJECTS
        with Lifeline() as lifeline:
            yield Context(
                self.view,
                environ | _OWN_VARIABLES,
                self.plan.launcher,
                self.cache,
                self.digests,
                self._query_results,
                lifeline,
                self.observed,
                self.repair_tracker.can_repair,
            )

    @contextlib.contextmanager
    def _in_parallel(
        self, work: Callable[[Context, Step], T], steps: Sequence[Step], jobs: int
    ) -> Iterator[Iterator[T]]:
        """Runs `work` on the steps in parallel, and yields an iterator over the results.

        Results come in order of completion. Leaving early kills the compilers that still run.
        """
        with self.context() as context, ThreadPoolExecutor(jobs) as pool:
            try:
                futures = [pool.submit(work, context, step) for step in steps]
                yield (future.result() for future in as_completed(futures))
            finally:
                pool.shutdown(wait=False, cancel_futures=True)
                context.lifeline.cut()

    def perform_repairing(self, context: Context, step: Step) -> Outcome:
        """Runs a step, and retries while its own or another step's failure changes its repairs."""
        failures: dict[tuple[str, ...], Outcome] = {}
        while (repaired := self.repair_tracker.applied_to(step)).repairs not in failures:
            if not (outcome := _perform(context, repaired)).status or ran_out_of_resources(outcome):
                return outcome
            failures[repaired.repairs] = outcome
            if self.repair_tracker.can_repair(outcome):
                self.note(
                    f"# before its repair, {step.label} gave:\n{first_error(outcome.printed)}"
                )
            self.repair_tracker.learn(outcome)
        return failures[repaired.repairs]

    def run(
        self, steps: Sequence[Step], verb: str | None, team: Team | None = None
    ) -> list[Outcome]:
        """Runs the steps with repairs, and raises at the first failure that no repair fixes."""
        outcomes = self.attempt(steps, verb, is_final=True, team=team)
        for outcome in outcomes:
            if outcome.status:
                self.failed = outcome
                raise self.failure(outcome)
        return outcomes

    def attempt(
        self,
        steps: Sequence[Step],
        verb: str | None,
        is_final: bool = False,
        team: Team | None = None,
    ) -> list[Outcome]:
        """Runs the steps and returns their outcomes, failures included.

        `verb` labels the progress display; None shows no progress. With `is_final`, steps are
        repaired, and the first that still fails stops the others and is the only outcome returned.
        """
        work = self.perform_repairing if is_final else _perform
        done: dict[str, Outcome] = {}
        weights = {step.output: weight_of(step, self.repair_tracker, self.view) for step in steps}
        given = {step.output: step for step in steps}
        with progress(verb, len(steps)) as report:
            report.estimates_end = False
            schedule = Schedule(self.plan, weights, team or Team(), report.batch)
            waiting, jobs = schedule.with_spare_cores(steps), len(steps)
            while waiting:
                killed = []
                with (
                    self.context() as context,
                    contextlib.closing(schedule.outcomes(work, context, waiting, jobs)) as outcomes,
                ):
                    for outcome in map(self.record, outcomes):
                        step = outcome.step
                        is_widened = step.threads > given[step.output].threads
                        was_crowded = schedule.most_at_once > 1 or is_widened
                        if outcome.status and was_crowded and ran_out_of_memory(outcome):
                            killed.append(given[step.output])
                            continue
                        done[step.output] = outcome
                        ending = " (failed)" if outcome.status else ""
                        report(None if outcome.reused else step.label + ending)
                        if outcome.status and is_final:
                            return [outcome]
                waiting, jobs = killed, max(1, min(schedule.most_at_once // 2, len(killed)))
                if killed:
                    label = killed[0].label
                    say(f"{label} was killed for memory; trying again with {jobs} at once")
        self.seconds |= schedule.seconds
        return [done[step.output] for step in steps]

    def record(self, outcome: Outcome) -> Outcome:
        """Logs and counts an outcome, and returns it with real paths in its output."""
        outcome = replace(outcome, printed=self.view.reveal(outcome.printed))
        step = outcome.step
        if outcome.reused:
            self.reused += 1
            self.note(f"# from the cache: {step.label}")
            return outcome
        self.ran += 1
        self.note(f"$ {shlex.join(map(self.view.reveal, step.command))}\n{outcome.printed}")
        if outcome.not_cached and not outcome.status:
            notice = f"{step.label} is not cached: {self.view.reveal(outcome.not_cached)}"
            self.note(f"# {notice}")
            self.observed.doubts.append(notice)
            say(notice)
        return outcome

    def _read_headers(self, steps: Sequence[Step]) -> list[set[str] | Outcome]:
        jobs = self.plan.jobs_for((0.3, 1) for _ in steps)
        with self._in_parallel(_headers, steps, jobs) as results:
            return list(results)

    def headers_read(self, steps: Sequence[Step]) -> set[str]:
        """Preprocesses the sources, and returns the headers they include, as paths in the view."""
        headers: set[str] = set()
        for found in self._read_headers(steps):
            if isinstance(found, Outcome):
                raise self.failure(self.record(found))
            headers |= found
        return headers - {source for step in steps for source in step.inputs}

    def preprocess(self, steps: Sequence[Step]) -> list[Outcome]:
        """Preprocesses the sources, and returns the outcomes of those that failed."""
        failures = (found for found in self._read_headers(steps) if isinstance(found, Outcome))
        return sorted(failures, key=lambda failure: failure.step.label)

    def observe(self, steps: Sequence[Step]) -> None:
        """Preprocesses the sources, which fills `observed` as compiling them would."""
        jobs = self.plan.jobs_for((0.3, 1) for _ in steps)
        with self._in_parallel(_observe, steps, jobs) as results:
            list(results)


def _observe(context: Context, step: Step) -> None:
    _prepare(context, step)
    with contextlib.suppress(CannotKeyError):
        if step.kind == "cuda":
            cuda_snapshot(context, step, stages_of(context, step))
        else:
            host_snapshot(context, step)
    shutil.rmtree(context.view.path(step.scratch))


def _prepare(context: Context, step: Step) -> None:
    """Removes a step's old output, and writes its scratch folder, side files and start mark."""
    output, scratch = (Path(context.view.path(name)) for name in (step.output, step.scratch))
    output.unlink(missing_ok=True)
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir(parents=True)
    for name, text in step.side_files.items():
        mode = 0o755 if text.startswith("#!") else None
        write_atomically(Path(context.view.path(name)), os.fsencode(text), mode)
    Path(context.view.path(step.start_mark)).touch()


def _perform(context: Context, step: Step) -> Outcome:
    _prepare(context, step)
    with building_pruner_for(context, step):
        outcome = _PERFORM[step.kind](context, step)
    # An uncached step's scratch folder may hold files that the project's flags asked for.
    if not outcome.not_cached:
        shutil.rmtree(context.view.path(step.scratch), ignore_errors=True)
    return outcome


def _headers(context: Context, step: Step) -> set[str] | Outcome:
    _prepare(context, step)
    try:
        return (cuda_headers if step.kind == "cuda" else host_headers)(context, step)
    except CannotKeyError as reason:
        return Outcome(step, 1, f"error: {reason}")


@contextlib.contextmanager
def open_runner(plan: Plan, needs_headers: bool = True) -> Iterator[Runner]:
    """Claims a build folder and yields a runner for one build. Afterwards it trims the cache."""
    plan.require_installed()
    if needs_headers and (error := plan.tools.missing_headers()):
        raise error
    with claim_folder(plan.build_dir) as folder, open_view(plan, folder) as view:
        runner = Runner(plan, folder, view)
        runner.log.write_text("")
        try:
            yield runner
        finally:
            if runner.ran:
                runner.cache.trim(plan.settings.cache_size * 1e9)
