"""Finds every source, header and library that a build would miss, and compiles nothing."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import PurePath

from archfit.compiling.linking import link_step
from archfit.compiling.repairs.missing import missing_headers
from archfit.compiling.runner import Runner
from archfit.compiling.step import Outcome, Step
from archfit.compiling.view import OBJECTS
from archfit.planning.units import units_of
from archfit.support.errors import ArchfitError
from archfit.support.files import write_atomically

_STAND_INS = f"{OBJECTS}/absent"


def _absent_headers(runner: Runner, steps: Sequence[Step]) -> Iterator[tuple[str, Outcome]]:
    """A preprocessor stops at the first, so each gets an empty stand-in, and it runs again."""
    steps = [replace(step, flags=(*step.flags, "-isystem", _STAND_INS)) for step in steps]
    absent: set[str] = set()
    while steps:
        by_output = {step.output: step for step in steps}
        known, steps = set(absent), []
        for failure in runner.preprocess(list(map(runner.lessons.applied_to, by_output.values()))):
            headers = missing_headers(failure.printed)
            if runner.lessons.can_cure(failure):
                runner.lessons.learn(failure)
            elif not headers or headers[0] in known:
                if not known:  # else a stand-in may be the cause
                    yield "", failure
                continue
            elif headers[0] not in absent:
                absent.add(headers[0])
                yield headers[0], failure
                if not {"/", ".."} & set(PurePath(headers[0]).parts):
                    write_atomically(runner.real_path(_STAND_INS) / headers[0], b"")
            steps.append(by_output[failure.step.output])


def missing_needs(runner: Runner) -> Iterator[ArchfitError]:
    plan = runner.plan
    units = units_of(plan)
    runner.render(plan, units)
    runner.stub_driver()
    # One file of each template, for one target, includes what the others do.
    samples = {(u.extension.name, u.source.path): u for u in units if u.is_compiled}.values()
    steps = [runner.step_for(replace(unit, targets=unit.targets[:1])) for unit in samples]
    present = [step for step in steps if runner.real_path(step.inputs[0]).is_file()]
    for unit, step in zip(samples, steps, strict=True):
        if step not in present:
            yield ArchfitError(f"the source {unit.name} is missing")
    for header, outcome in _absent_headers(runner, present):
        failure = runner.failure(runner.record(outcome))
        problem = f"the header {header} is missing, which {outcome.step.inputs[0]} needs"
        yield ArchfitError(runner.view.reveal(problem), failure.fix) if header else failure
    for index, extension in enumerate({u.extension.name: u.extension for u in samples}.values()):
        link = link_step(plan, extension, [], f"{OBJECTS}/libraries{index}.so", with_torch=False)
        with runner.context() as context:
            outcome = runner.record(runner.perform_repairing(context, link))
        for line in outcome.printed.splitlines():
            if "cannot find" in line:
                library = line.partition("cannot find ")[2].partition(":")[0]
                fix = runner.failure(replace(outcome, printed=line)).fix
                yield ArchfitError(f"the linker cannot find {library}, for {extension.name}", fix)
