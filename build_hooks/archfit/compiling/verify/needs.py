"""Finds every source, header and library that a build is missing, without compiling."""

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

_PLACEHOLDERS = f"{OBJECTS}/absent"


def _absent_headers(runner: Runner, steps: Sequence[Step]) -> Iterator[tuple[str, Outcome]]:
    """Yields each missing header with its failure, or "" with a failure of another kind.

    A preprocessor stops at the first missing header. So each gets an empty placeholder, and the
    preprocessor runs again.
    """
    steps = [replace(step, flags=(*step.flags, "-isystem", _PLACEHOLDERS)) for step in steps]
    absent: set[str] = set()
    while steps:
        by_output = {step.output: step for step in steps}
        known, steps = set(absent), []
        for failure in runner.preprocess(
            list(map(runner.repair_tracker.applied_to, by_output.values()))
        ):
            headers = missing_headers(failure.printed)
            if runner.repair_tracker.can_repair(failure):
                runner.repair_tracker.learn(failure)
            elif not headers or headers[0] in known:
                if not known:  # otherwise a placeholder may have caused the error
                    yield "", failure
                continue
            elif headers[0] not in absent:
                absent.add(headers[0])
                yield headers[0], failure
                if not {"/", ".."} & set(PurePath(headers[0]).parts):
                    write_atomically(runner.real_path(_PLACEHOLDERS) / headers[0], b"")
            steps.append(by_output[failure.step.output])


def missing_needs(runner: Runner) -> Iterator[ArchfitError]:
    """Yields an error for each missing source, header and library."""
    plan = runner.plan
    units = units_of(plan)
    runner.render(plan, units)
    runner.stub_driver()
    # A template's files include the same headers, so check only one of each, for one target.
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
