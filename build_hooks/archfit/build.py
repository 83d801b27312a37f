"""Runs the steps that every build goes through: plan, tune, render, compile, link and check."""

import contextlib
import functools
import json
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from archfit.compiling.diagnostics import is_in_own_code, ran_out_of_resources
from archfit.compiling.link_jobs import link_jobs
from archfit.compiling.linking import check_symbols, link_with_runtime
from archfit.compiling.read_ahead import read_ahead
from archfit.compiling.repairs.tracker import repair_names
from archfit.compiling.runner import Runner, open_runner
from archfit.compiling.schedule import Team
from archfit.compiling.step import Outcome, Step
from archfit.compiling.verify.limited_api import stable_symbols
from archfit.compiling.verify.load_check import Binary, Loader
from archfit.compiling.verify.promises import check_declared_abis, cuda_needs
from archfit.compiling.verify.toolchain_check import (
    build_whole_trial,
    check_before_compiling,
    check_toolchain,
)
from archfit.compiling.view import OBJECTS, OUTSIDE
from archfit.config.binary_interface import require_capable_python
from archfit.config.declarations import Extension
from archfit.planning.inputs import Inputs
from archfit.planning.plan import Plan
from archfit.planning.planner import make_plan
from archfit.planning.replay import refuse_stale
from archfit.planning.summary import plan_rows, show_plan
from archfit.planning.units import Unit, units_of
from archfit.probes.libraries import Library
from archfit.rendering.record import record_text
from archfit.store.sharing import BuildResult, SharedBuild
from archfit.store.stand_ins import STAND_INS
from archfit.support.activity import ACTIVITY, phase
from archfit.support.console import display, plain_table, say, say_slowest_sources
from archfit.support.errors import ArchfitError
from archfit.support.files import write_if_changed
from archfit.support.secrets import masked
from archfit.tuner.lock_review import apply_review
from archfit.tuner.session import tune_plan
from archfit.tuner.slots import Slot, local_slots
from archfit.tuner.verification import verify_as_shipped

Linked = tuple[Extension, Outcome]

_CHECKING = "checking the binaries"


def build(inputs: Inputs) -> BuildResult:
    plan = make_plan(inputs)
    show_plan(plan)
    return carry_out(plan)


def carry_out(plan: Plan) -> BuildResult:
    """Builds a plan, or takes its binaries from the wheel store if that holds them."""
    with display(), open_runner(plan, needs_headers=STAND_INS not in plan.environ) as runner:
        if store := plan.settings.wheel_store:
            return SharedBuild(runner, store).take_or_build(_build)
        return _build(runner, Team())


def _build(runner: Runner, team: Team) -> BuildResult:
    plan, started, before = runner.plan, time.monotonic(), ACTIVITY.seconds()
    with (
        phase("preparing the build"),
        _checking_toolchain_on_failure(runner),
        Loader(plan, runner.real_path(OBJECTS)) as loader,
    ):
        runner.note(plain_table(("decision", "value", "from"), plan_rows(plan)))
        check_prerequisites(plan)
        read_ahead(plan)
        if plan.jobs > 1:  # with one job, there may be no spare memory to import torch early
            loader.start()
        check_before_compiling(runner)
        stubs = runner.stub_driver()
        with local_slots(plan) as slots:
            apply_review(runner, slots)
            measured = set() if plan.settings.tune == "off" else _tune(runner, slots)
            runner.render(runner.plan, units_of(runner.plan))
            record_text(runner.plan)  # raises any error in the record before the long compiles
            units = [unit for unit in units_of(runner.plan) if unit.is_compiled]
            compiled, links = _compile_with_path_fallback(runner, units, team)
            with phase(_CHECKING):
                verify_as_shipped(runner, list(zip(units, compiled, strict=True)), slots, measured)
        linked = _check(runner, links, stubs, loader)
        binaries = {binary.extension.name: binary.path.read_bytes() for binary in linked}
        steps = (outcome.step for outcome in (*compiled, *(outcome for _, outcome in links)))
        repairs = {step.output: list(step.repairs) for step in steps if step.repairs}
        needs = cuda_needs(linked) if plan.project.config.torch_stable_abi else None
        record = record_text(runner.plan, needs, repair_names(repairs))
    for extension in plan.project.config.extensions:
        if extension.name not in binaries:
            say(f"{extension.name} is left out: nothing in it matches this build")
    say(
        f"built {', '.join(binaries) or 'nothing'} in {time.monotonic() - started:.1f} s: "
        f"{runner.ran} steps ran, {runner.reused} came from the cache"
        + (f" ({len(team.taken)} from other nodes)" if team.taken else "")
    )
    say(f"its time: {ACTIVITY.spent_since(before)}")
    timed = (outcome.step for outcome in compiled if outcome.step.output in runner.seconds)
    say_slowest_sources({step.label: runner.seconds[step.output] for step in timed})
    return BuildResult(binaries, record, repairs)


@contextlib.contextmanager
def _checking_toolchain_on_failure(runner: Runner) -> Iterator[None]:
    """Runs a trial build after a step fails, and raises the trial's error if that fails too."""
    try:
        yield
    except ArchfitError:
        if step := _possible_toolchain_failure(runner):
            sees_torch = any(f"{OUTSIDE}/torch" in flag for flag in step.flags)
            build_whole_trial(runner, sees_torch, with_cuda=step.kind == "cuda")
        raise


def _possible_toolchain_failure(runner: Runner) -> Step | None:
    """Returns the step that stopped the build, if the toolchain may be the cause.

    Returns None if the error is in the project's own code, or if disk or memory ran out.
    """
    failed = runner.failed
    return (
        failed.step
        if failed and not (ran_out_of_resources(failed) or is_in_own_code(failed))
        else None
    )


def check_prerequisites(plan: Plan) -> None:
    """Checks the limited API's requirements, which would otherwise fail only after compiling."""
    for extension in {extension.name: extension for extension, _ in plan.built_sources()}.values():
        if extension.py_limited_api:
            require_capable_python(extension.py_limited_api)
            stable_symbols()


@phase("tuning")
def _tune(runner: Runner, slots: Sequence[Slot]) -> set[str]:
    """Tunes, replaces `runner.plan` with the result, and returns the winning libraries' digests."""
    report = tune_plan(runner, slots)
    say(report.summary())
    refuse_stale(report.still_stale, runner.plan.settings)
    runner.plan = replace(runner.plan, tuning=report.tuning, stale=())
    return {digest for result in report.results for digest in result.binaries}


@phase("compiling")
def _compile_with_path_fallback(
    runner: Runner, units: list[Unit], team: Team
) -> tuple[list[Outcome], list[Linked]]:
    """Compiles and links, retrying without the option that hides source paths if nvcc rejects it.

    The trial that tests this option takes a second or two, so it runs only after a CUDA step fails.
    """
    try:
        return _compile_and_link(runner, units, team)
    except ArchfitError:
        step = _possible_toolchain_failure(runner)
        if not (step and step.kind in ("cuda", "device link") and runner.hides_source_path):
            raise
        failed, runner.failed = runner.failed, None
        check_toolchain(runner)
        if runner.hides_source_path:
            runner.failed = failed
            raise
    return _compile_and_link(runner, units, team)


def _compile_and_link(
    runner: Runner, units: list[Unit], team: Team
) -> tuple[list[Outcome], list[Linked]]:
    """Compiles and links, repeating until every source is compiled with the repairs it needs.

    A later failure can call for a repair to sources that were already compiled without it.
    """
    steps = list(map(runner.step_for, units))
    done: dict[str, Outcome] = {}

    def waiting() -> list[Step]:
        made = {output: outcome.step for output, outcome in done.items()}
        return [
            step
            for step in steps
            if made.get(step.output) != runner.repair_tracker.applied_to(step)
        ]

    while True:
        while pending := waiting():
            _write_compile_commands(runner, list(map(runner.repair_tracker.applied_to, steps)))
            done |= {each.step.output: each for each in runner.run(pending, "compiled", team)}
        compiled = [done[step.output] for step in steps]
        _write_compile_commands(runner, [outcome.step for outcome in compiled])
        try:
            return compiled, _link(runner, units, steps)
        except ArchfitError:
            if not waiting():
                raise
            runner.failed = None


@phase("linking")
def _link(runner: Runner, units: list[Unit], steps: list[Step]) -> list[Linked]:
    device_steps, links = link_jobs(runner.plan, units, steps)
    if device_steps:
        runner.run(device_steps, "linked")
    outcomes = link_with_runtime(runner.plan, links, lambda steps: runner.run(steps, "linked"))
    return [(job[0], outcome) for job, outcome in zip(links, outcomes, strict=True)]


@phase(_CHECKING)
def _check(
    runner: Runner, links: list[Linked], stubs: Mapping[str, Library], loader: Loader
) -> list[Binary]:
    """Checks each linked binary's use of the stable ABIs, its symbols, and that it loads."""
    plan, binaries = runner.plan, []
    for extension, outcome in links:
        binaries.append(Binary(extension, runner.real_path(outcome.step.output)))
        check_declared_abis(plan, binaries[-1])
        check_symbols(plan, extension, binaries[-1].path.read_bytes(), outcome.printed)
    with_stubs = replace(plan, cuda_libraries={**plan.cuda_libraries, **stubs})
    for notice in loader.check(with_stubs, binaries):
        say(notice)
    return binaries


def _write_compile_commands(runner: Runner, steps: list[Step]) -> None:
    # This is cached because most arguments are the same in every command.
    shown = functools.cache(lambda word: masked(runner.view.reveal(word)))
    entries = [
        {
            "directory": str(runner.plan.project.root),
            "file": str(runner.real_path(step.inputs[0])),
            "output": str(runner.real_path(step.output)),
            "arguments": list(map(shown, step.command)),
        }
        for step in steps
    ]
    write_if_changed(runner.folder / "compile_commands.json", json.dumps(entries, indent=1))
