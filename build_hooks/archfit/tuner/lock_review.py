"""Holds a lock's choices to today's sources and checks. The planner has seen to the constraints."""

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from archfit.compiling.runner import Runner, open_runner
from archfit.config.lock import Measured, Verified
from archfit.planning.candidates import TunableOnTarget, on_each_target
from archfit.planning.plan import Plan, Stale
from archfit.planning.replay import refuse_stale
from archfit.support.console import describe, say
from archfit.support.errors import ArchfitError
from archfit.tuner.libraries import compile_candidates
from archfit.tuner.provenance import reference_hash, table_for, what_changed
from archfit.tuner.results import TIMED_OUT, list_failures
from archfit.tuner.slots import Slot, slots_for
from archfit.tuner.verification import first_failure

# These say more about this machine than about the choice: a build host may be slow, or older.
_INCONCLUSIVE = ("Illegal instruction", TIMED_OUT)


class _StaleError(Exception):
    pass


def _unverified(verified: Verified | None, wanted: Verified) -> str | None:
    if verified is None:
        return "a format-1 lock does not say which checks its choices passed"
    if verified.reference != wanted.reference:
        return "its reference, inputs or tolerances have changed"
    new = [case for case in wanted.checks if case not in verified.checks]
    return f"the check {describe(new[0])} is new" if new else None


def _run_checks(runner: Runner, on_target: TunableOnTarget, table: Measured, slot: Slot) -> None:
    winners = list(map(on_target.candidate, table.winners))
    libraries, uncompiled = compile_candidates(runner, [(on_target, winners)])
    failure = next(iter(list_failures(winners, uncompiled)), None)
    if failure := failure or first_failure(runner, on_target, table, libraries, slot):
        if any(sign in failure for sign in _INCONCLUSIVE):
            raise ArchfitError(f"they cannot be checked here ({failure})")
        raise _StaleError(failure)


def _review(
    runner: Runner, on_target: TunableOnTarget, table: Measured, slots: Sequence[Slot]
) -> tuple[Measured, str | None]:
    """The table as it now stands, and a notice about it."""
    now = None
    if table.files is not None:
        try:
            now = table_for(runner, on_target, table.device, table.choices)
        except ArchfitError as error:
            raise _StaleError(error.problem) from error
        if change := what_changed(table, now):
            raise _StaleError(change)
    wanted = Verified(reference_hash(runner.plan.project, on_target.name), on_target.tunable.checks)
    if (doubt := _unverified(table.verified, wanted)) is None:
        return table, None
    obstacle = "there is no such GPU in use to check them on"
    if own := slots_for(on_target, slots):
        try:
            _run_checks(runner, on_target, table, own[0])
        except ArchfitError as error:
            obstacle = error.problem.partition("\n")[0]
        else:
            now = now or table_for(runner, on_target, table.device, table.choices)
            return replace(now, verified=wanted), None
    elif on_target.target is None:
        return table, f"{doubt}; a build will check the choices"
    if table.verified is None:  # such locks have always been replayed as they are
        return table, f"{doubt}, and {obstacle}; `archfit tune --lock` records that"
    raise _StaleError(f"{doubt}, and {obstacle}")


def _reviewed(runner: Runner, slots: Sequence[Slot]) -> Plan:
    """The runner's plan, with the tables that no longer hold moved from `tuning` to `stale`."""
    plan = runner.plan
    tuning = {name: dict(tables) for name, tables in plan.tuning.items()}
    stale, notices = list(plan.stale), list(plan.notices)
    for name in filter(tuning.__contains__, plan.active_tunables()):
        for on_target in on_each_target(plan.project.config, name, plan.targets):
            if table := tuning[name].pop(key := on_target.key, None):
                try:
                    tuning[name][key], notice = _review(runner, on_target, table, slots)
                    notices += [f"{name} on {key}: {notice}"] if notice else []
                except _StaleError as reason:
                    stale.append(Stale(name, key, table, str(reason)))
    kept = {name: tables for name, tables in tuning.items() if tables}
    return replace(plan, tuning=kept, stale=tuple(stale), notices=tuple(notices))


def apply_review(runner: Runner, slots: Sequence[Slot]) -> None:
    """Gives the runner the reviewed plan. Without tuning to replace them, stale tables stop it."""
    said = len(runner.plan.notices)
    runner.plan = _reviewed(runner, slots)
    for notice in runner.plan.notices[said:]:
        say(notice)
    if runner.plan.settings.tune == "off":
        refuse_stale(runner.plan.stale, runner.plan.settings)


def review_without_building(plan: Plan, enforce: bool = True) -> Plan:
    """For commands that compile nothing. It only preprocesses, and leaves no file behind."""
    if plan.tuning and not plan.missing and not plan.tools.missing_headers():
        with (
            tempfile.TemporaryDirectory(prefix="archfit-") as folder,
            open_runner(replace(plan, build_dir=Path(folder, "review"))) as runner,
        ):
            plan = replace(_reviewed(runner, ()), build_dir=plan.build_dir)
    if enforce and plan.settings.tune == "off":
        refuse_stale(plan.stale, plan.settings)
    return replace(plan, notices=(*plan.notices, *(f"stale: {table}" for table in plan.stale)))
