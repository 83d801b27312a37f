"""Tests whether a lock's tuning choices still hold for the current sources and checks.

The planner has already tested them against the constraints.
"""

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from archfit.compiling.runner import Runner, open_runner
from archfit.config.lock import TuningTable, Verified
from archfit.planning.candidates import TunableOnTarget
from archfit.planning.dispatch import tuned_tables
from archfit.planning.plan import Plan, StaleTable
from archfit.planning.replay import refuse_stale
from archfit.support.console import describe, say
from archfit.support.errors import ArchfitError
from archfit.tuner.libraries import compile_candidates
from archfit.tuner.provenance import required_checks, table_for, what_changed
from archfit.tuner.results import list_failures
from archfit.tuner.slots import Slot, slots_for
from archfit.tuner.verification import CannotCheckError, first_failure


class _StaleError(Exception):
    """The lock's table is out of date. The message says why."""


def _why_unverified(verified: Verified | None, wanted: Verified) -> str | None:
    """Returns why the lock's record of passed checks does not cover the current ones, or None."""
    if verified is None:
        return "a format-1 lock does not say which checks its choices passed"
    if verified.reference != wanted.reference:
        return "its tuning functions or tolerances have changed"
    new = [case for case in wanted.checks if case not in verified.checks]
    return f"the check {describe(new[0])} is new" if new else None


def _current_table(runner: Runner, on_target: TunableOnTarget, table: TuningTable) -> TuningTable:
    """Returns a table with the same choices and the hashes of the current sources."""
    try:
        return table_for(runner, on_target, table.device, table.choices)
    except ArchfitError as error:
        # The rest names the log, which may be temporary.
        cause = " ".join(error.problem.splitlines()[:2])
        raise _StaleError(f"its winners no longer compile: {cause}") from error


def _run_checks(
    runner: Runner, on_target: TunableOnTarget, table: TuningTable, slots: Sequence[Slot]
) -> None:
    if not slots:
        raise CannotCheckError("no GPU of that target is in use")
    winners = list(map(on_target.candidate, table.winners))
    libraries, uncompiled = compile_candidates(runner, [(on_target, winners)])
    failure = next(iter(list_failures(winners, uncompiled)), None)
    if failure := failure or first_failure(runner, on_target, table, libraries, slots[0]):
        raise _StaleError(failure)


def _review(
    runner: Runner, on_target: TunableOnTarget, table: TuningTable, slots: Sequence[Slot]
) -> tuple[TuningTable, str | None]:
    """Returns the table, updated if it was checked again, and any notice for the user.

    Raises `_StaleError` if the table is out of date.
    """
    now = None if table.files is None else _current_table(runner, on_target, table)
    if now and (change := what_changed(table, now)):
        raise _StaleError(change)
    settings, wanted = runner.plan.settings, required_checks(on_target.tunable)
    unverified = _why_unverified(table.verified, wanted)
    # A lock does not record linked libraries or the reference's code, so a tuning run always checks
    # its choices again.
    is_tuning = bool(slots) and settings.tune in ("full", on_target.tunable.level)
    if (is_tuning and settings.retune) or not (unverified or is_tuning):
        return table, None
    if not slots and on_target.target is None:
        return table, f"{unverified}; a build will check the choices"
    try:
        _run_checks(runner, on_target, table, slots)
    except CannotCheckError as error:
        problem = f"the choices cannot be checked here ({error})" + (
            f", and {unverified}" if unverified else ""
        )
        if unverified and table.verified:  # a format-1 lock is replayed even unchecked
            raise _StaleError(problem) from error
        return table, problem
    return replace(now or _current_table(runner, on_target, table), verified=wanted), None


def _reviewed(runner: Runner, slots: Sequence[Slot]) -> Plan:
    """Returns the runner's plan, with out-of-date tables moved from `tuning` to `stale`."""
    plan = runner.plan
    tuning = {name: dict(tables) for name, tables in plan.tuning.items()}
    stale, notices = list(plan.stale), list(plan.notices)
    for on_target, table in tuned_tables(plan):
        name, key = on_target.name, on_target.key
        try:
            tuning[name][key], notice = _review(
                runner, on_target, table, slots_for(on_target, slots)
            )
            notices += [f"{name} on {key}: {notice}"] if notice else []
        except _StaleError as reason:
            del tuning[name][key]
            stale.append(StaleTable(name, key, table, str(reason)))
    kept = {name: tables for name, tables in tuning.items() if tables}
    return replace(plan, tuning=kept, stale=tuple(stale), notices=tuple(notices))


def apply_review(runner: Runner, slots: Sequence[Slot]) -> None:
    """Replaces the runner's plan with the reviewed one.

    Raises if a table is stale and tuning is off, since nothing would replace that table.
    """
    shown = len(runner.plan.notices)
    runner.plan = _reviewed(runner, slots)
    for notice in runner.plan.notices[shown:]:
        say(notice)
    if runner.plan.settings.tune == "off":
        refuse_stale(runner.plan.stale, runner.plan.settings)


def review_without_building(plan: Plan, enforce: bool = True) -> Plan:
    """Returns the reviewed plan for a command that compiles nothing.

    It only runs the preprocessor, in a temporary folder. With `enforce`, a stale table is an error
    unless tuning is on.
    """
    if plan.tuning and not plan.missing and not plan.tools.missing_headers():
        with (
            tempfile.TemporaryDirectory(prefix="archfit-") as folder,
            open_runner(replace(plan, build_dir=Path(folder, "review"))) as runner,
        ):
            plan = replace(_reviewed(runner, ()), build_dir=plan.build_dir)
    if enforce and plan.settings.tune == "off":
        refuse_stale(plan.stale, plan.settings)
    return replace(plan, notices=(*plan.notices, *(f"stale: {table}" for table in plan.stale)))
