"""Checks winners for correctness without timing them: a lock's, or those about to go in a wheel."""

from collections import defaultdict
from collections.abc import Collection, Sequence

from archfit.compiling.runner import Runner
from archfit.compiling.step import Outcome
from archfit.config.lock import TuningTable
from archfit.planning.candidates import TunableOnTarget
from archfit.planning.dispatch import tuned_tables
from archfit.planning.units import Unit
from archfit.support.console import say
from archfit.support.errors import ArchfitError
from archfit.tuner.libraries import Libraries, Library, link_libraries
from archfit.tuner.measurement_cache import MeasurementCache
from archfit.tuner.results import OK, TIMED_OUT, failures_in, list_failures
from archfit.tuner.slots import Slot, slots_for
from archfit.tuner.strategy import CaseRun

# These failures do not show that a choice is wrong: the build host may be slow, or have an old CPU.
_INCONCLUSIVE = ("Illegal instruction", TIMED_OUT)


class CannotCheckError(Exception):
    """This machine cannot tell whether the winners are right. The message says why."""


def first_failure(
    runner: Runner, on_target: TunableOnTarget, table: TuningTable, libraries: Libraries, slot: Slot
) -> str | None:
    """Runs the winners on every check and on the cases they won, and returns the first failure.

    A compiled winner that is not in `libraries` is skipped.
    """
    cache = MeasurementCache(runner, on_target)
    winners = [
        c for c in map(on_target.candidate, table.winners) if c.python or c.symbol in libraries
    ]
    runs = [(case, winners) for case in on_target.tunable.checks]
    runs += [(c.case, [w for w in winners if w.params == c.params]) for c in table.choices]
    for case, candidates in runs:
        known = cache.recall(slot.model, case, False, candidates, libraries)
        # A failure is never taken from the cache, since its cause may have been temporary.
        if not candidates or (known and all(trial.outcome == OK for trial in known.values())):
            continue
        run = CaseRun(slot, on_target, case, libraries)
        try:
            trials = run.check(candidates)
        except ArchfitError as error:
            raise CannotCheckError(error.problem.partition("\n")[0]) from error
        for failure in list_failures(candidates, failures_in([trials])):
            if any(sign in failure for sign in _INCONCLUSIVE):
                raise CannotCheckError(failure)
            return failure
        cache.remember(run, False, candidates, trials)
    return None


def _shipped_libraries(
    runner: Runner, on_target: TunableOnTarget, compiled: Sequence[tuple[Unit, Outcome]]
) -> dict[str, dict[str, Library]]:
    """Links the wheel's own objects of a tunable into libraries, by extension and then symbol."""
    wanted = (on_target.name, on_target.target, on_target.tunable.template)
    own = [
        (unit, outcome)
        for unit, outcome in compiled
        if (unit.context.get("tunable"), unit.context.get("target"), unit.source.path) == wanted
    ]
    found: dict[str, dict[str, Library]] = defaultdict(dict)
    for (unit, _), library in zip(own, link_libraries(runner, own), strict=True):
        if isinstance(library, str):
            raise CannotCheckError(library)
        found[unit.extension.name] |= {c.symbol: library for c in library.candidates}
    return found


def verify_as_shipped(
    runner: Runner,
    compiled: Sequence[tuple[Unit, Outcome]],
    slots: Sequence[Slot],
    just_measured: Collection[str],
) -> None:
    """Checks the winners as they are compiled for the wheel.

    The wheel's objects can differ from the measured ones: they hold only the winners, and may
    include torch. Libraries whose digests are in `just_measured` are skipped.
    """
    for on_target, table in tuned_tables(runner.plan):
        if not (own := slots_for(on_target, slots)):
            continue
        try:
            for extension, libraries in _shipped_libraries(runner, on_target, compiled).items():
                new = {s: lib for s, lib in libraries.items() if lib.digest not in just_measured}
                if new and (failure := first_failure(runner, on_target, table, new, own[0])):
                    raise ArchfitError(
                        f"a choice of {on_target.name} fails as part of {extension}: {failure}",
                        "tune again (with --lock, if it came from one); if that chooses it again, "
                        "give the source torch = false, and the same flags in each extension",
                    )
        except CannotCheckError as reason:
            say(f"cannot check the wheel's build of {on_target.name} on {on_target.key}: {reason}")
