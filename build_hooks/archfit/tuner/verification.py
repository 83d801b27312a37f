"""Checks winners without timing them: a lock's, or those that are about to ship."""

from collections import defaultdict
from collections.abc import Sequence

from archfit.compiling.runner import Runner
from archfit.compiling.step import Outcome
from archfit.config.lock import Measured
from archfit.planning.candidates import TunableOnTarget
from archfit.planning.units import Unit
from archfit.support.console import say
from archfit.support.errors import ArchfitError
from archfit.tuner.libraries import Libraries, Library, link_libraries
from archfit.tuner.measurement_cache import MeasurementCache
from archfit.tuner.report import Report
from archfit.tuner.results import SKIPPED, failures_in, list_failures
from archfit.tuner.slots import Slot, slots_for
from archfit.tuner.strategy import CaseRun


def first_failure(
    runner: Runner, on_target: TunableOnTarget, table: Measured, libraries: Libraries, slot: Slot
) -> str | None:
    """Runs the winners that have a library here: on every check, and on the cases they won."""
    cache = MeasurementCache(runner, on_target)
    winners = [
        c for c in map(on_target.candidate, table.winners) if c.python or c.symbol in libraries
    ]
    runs = [(case, winners) for case in on_target.tunable.checks]
    runs += [(c.case, [w for w in winners if w.params == c.params]) for c in table.choices]
    for case, candidates in filter(lambda run: run[1], runs):
        what = (slot.model, case, False, candidates, libraries)
        trials = None if runner.plan.settings.retune else cache.recall(*what)
        if trials is None or any(trial.outcome == SKIPPED for trial in trials.values()):
            trials = CaseRun(slot, on_target, case, libraries).check(candidates)
            cache.remember(*what, trials)
        if failures := list_failures(candidates, failures_in([trials])):
            return failures[0]
    return None


def verify_as_shipped(
    runner: Runner,
    report: Report,
    units: Sequence[Unit],
    compiled: Sequence[Outcome],
    slots: Sequence[Slot],
) -> None:
    """The wheel's objects are not the measured ones: they hold only winners, maybe with torch."""
    for result in report.results:
        on_target = result.on_target
        table = report.tuning[on_target.name][on_target.key]
        wanted = (on_target.name, on_target.target, on_target.tunable.template)
        shipped = [
            (unit, outcome)
            for unit, outcome in zip(units, compiled, strict=True)
            if (unit.context.get("tunable"), unit.context.get("target"), unit.source.path) == wanted
        ]
        by_extension: dict[str, dict[str, Library]] = defaultdict(dict)
        for (unit, _), library in zip(shipped, link_libraries(runner, shipped), strict=True):
            if isinstance(library, str):
                say(f"warning: {unit.name} cannot be verified as it ships: {library}")
            elif library.digest not in result.binaries:
                by_extension[unit.extension.name] |= {c.symbol: library for c in library.candidates}
        slot = slots_for(on_target, slots)[0]
        for extension, libraries in by_extension.items():
            if failure := first_failure(runner, on_target, table, libraries, slot):
                raise ArchfitError(
                    f"{on_target.name} passed the tuner, but not as {extension} compiles it: "
                    + failure,
                    "if a source changed during the build, build again; else give the source "
                    "torch = false, and the same flags in each extension that lists it",
                )
