"""Holds a lock's choices to today's sources and checks. The planner has seen to the constraints."""

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from archfit.compiling.runner import Runner, open_runner
from archfit.config.lock import Measured, Verified
from archfit.planning.candidates import TunableOnTarget
from archfit.planning.dispatch import tuned_tables
from archfit.planning.plan import Plan, Stale
from archfit.planning.replay import refuse_stale
from archfit.support.console import describe, say
from archfit.support.errors import ArchfitError
from archfit.tuner.libraries import compile_candidates
from archfit.tuner.provenance import rules_of, table_for, what_changed
from archfit.tuner.results import list_failures
from archfit.tuner.slots import Slot, slots_for
from archfit.tuner.verification import CannotCheckError, first_failure


class _StaleError(Exception):
    pass


def _doubt(verified: Verified | None, wanted: Verified) -> str | None:
    if verified is None:
        return "a format-1 lock does not say which checks its choices passed"
    if verified.reference != wanted.reference:
        return "its tuning functions or tolerances have changed"
    new = [case for case in wanted.checks if case not in verified.checks]
    return f"the check {describe(new[0])} is new" if new else None


def _as_it_is_now(runner: Runner, on_target: TunableOnTarget, table: Measured) -> Measured:
    try:
        return table_for(runner, on_target, table.device, table.choices)
    except ArchfitError as error:
        cause = " ".join(error.problem.splitlines()[:2])  # not the log, which may be temporary
        raise _StaleError(f"its winners no longer compile: {cause}") from error


def _run_checks(
    runner: Runner, on_target: TunableOnTarget, table: Measured, slots: Sequence[Slot]
) -> None:
    if not slots:
        raise CannotCheckError("there is no such GPU in use")
    winners = list(map(on_target.candidate, table.winners))
    libraries, uncompiled = compile_candidates(runner, [(on_target, winners)])
    failure = next(iter(list_failures(winners, uncompiled)), None)
    if failure := failure or first_failure(runner, on_target, table, libraries, slots[0]):
        raise _StaleError(failure)


def _review(
    runner: Runner, on_target: TunableOnTarget, table: Measured, slots: Sequence[Slot]
) -> tuple[Measured, str | None]:
    """The table as it now stands, and a notice about it."""
    now = None if table.files is None else _as_it_is_now(runner, on_target, table)
    if now and (change := what_changed(table, now)):
        raise _StaleError(change)
    settings, wanted = runner.plan.settings, rules_of(on_target.tunable)
    doubt = _doubt(table.verified, wanted)
    # A lock cannot see a changed library or reference, so tuning checks its choices regardless.
    is_tuning = bool(slots) and settings.tune in ("full", on_target.tunable.level)
    if (is_tuning and settings.retune) or not (doubt or is_tuning):
        return table, None
    if not slots and on_target.target is None:
        return table, f"{doubt}; a build will check the choices"
    try:
        _run_checks(runner, on_target, table, slots)
    except CannotCheckError as obstacle:
        problem = f"the choices cannot be checked here ({obstacle})" + (
            f", and {doubt}" if doubt else ""
        )
        if doubt and table.verified:  # format 1 has always been replayed as it is
            raise _StaleError(problem) from obstacle
        return table, problem
    return replace(now or _as_it_is_now(runner, on_target, table), verified=wanted), None


def _reviewed(runner: Runner, slots: Sequence[Slot]) -> Plan:
    """The runner's plan, with the tables that no longer hold moved from `tuning` to `stale`."""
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
