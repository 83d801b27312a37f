"""Runs the tuner: decides what to measure on which devices, and collects the winners."""

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from archfit.compiling.runner import Runner
from archfit.config.declarations import Case
from archfit.config.from_table import convert
from archfit.config.lock import Choice, TuningTable
from archfit.config.validation import check_cases
from archfit.planning.candidates import TunableOnTarget, on_each_target
from archfit.planning.plan import Plan
from archfit.support.console import say
from archfit.support.errors import ArchfitError, unknown
from archfit.support.files import digest_of, read_toml
from archfit.tuner.libraries import Libraries, compile_candidates, compile_to_same_digests
from archfit.tuner.measurement_cache import MeasurementCache
from archfit.tuner.provenance import required_checks, table_for
from archfit.tuner.report import Report
from archfit.tuner.results import (
    TargetResult,
)
from archfit.tuner.search import Search
from archfit.tuner.slots import Slot, slots_for

ExtraCases = Mapping[str, Sequence[Case]]


def tune_plan(
    runner: Runner, slots: Sequence[Slot], extra_cases: ExtraCases | None = None
) -> Report:
    """Measures the tunables of the plan's `tune` level that its lock lacks or has stale."""
    plan, started = runner.plan, time.monotonic()
    cases = _all_cases(plan, extra_cases or {})
    tuning = defaultdict(dict, {name: dict(tables) for name, tables in plan.tuning.items()})
    stale = {(old.name, old.key): old.table for old in plan.stale}
    searches = []
    for old in plan.stale:
        say(f"{'dropped from the lock' if old.is_gone else 'stale'}: {old}")
    for on_target in _to_tune(plan):
        name, key = on_target.name, on_target.key
        locked = plan.tuning.get(name, {}).get(key)
        earlier = locked or stale.get((name, key))
        kept = (
            [c.case for c in earlier.choices if on_target.tunable.is_case(c.case)]
            if earlier
            else []
        )
        wanted = kept + [case for case in cases[name] if case not in kept]
        if locked and locked.timed_cases == wanted and not plan.settings.retune:
            continue
        if own := slots_for(on_target, slots):
            searches.append(Search(runner, on_target, own, wanted))
        elif locked:
            say(f"no {key} GPU to measure on: {name} keeps the lock's choices")
        elif cached := _cached_table(runner, on_target):
            say(f"no {key} GPU: {name} takes the choices cached for {cached.device}")
            tuning[name][key] = cached
        else:
            fate = "stays stale" if earlier else "keeps its defaults"
            say(f"no {key} GPU to measure on: {name} {fate}")

    libraries, uncompiled = compile_candidates(
        runner, [(s.on_target, s.candidates) for s in searches]
    )
    results, spent = [], defaultdict[str, float](float)
    for search in searches:
        began = time.monotonic()
        result = search.run(
            libraries, uncompiled, began + plan.settings.tune_budget - spent[search.device]
        )
        spent[search.device] += time.monotonic() - began
        if result:
            result, table = _record_winners(runner, search.cache, result, libraries)
            results.append(result)
            tuning[result.on_target.name][result.on_target.key] = table
    return Report(plan, results, dict(tuning), time.monotonic() - started)


def _verified_table(
    runner: Runner, on_target: TunableOnTarget, device: str, choices: Sequence[Choice]
) -> TuningTable:
    table = table_for(runner, on_target, device, choices)
    return replace(table, verified=required_checks(on_target.tunable))


def _cached_table(runner: Runner, on_target: TunableOnTarget) -> TuningTable | None:
    found = MeasurementCache(runner, on_target).last_winners()
    return _verified_table(runner, on_target, *found) if found else None


def _record_winners(
    runner: Runner, cache: MeasurementCache, result: TargetResult, libraries: Libraries
) -> tuple[TargetResult, TuningTable]:
    """Caches a result's winners, and returns the result and its table for the lock.

    Raises unless the current sources compile to the binaries that were measured.
    """
    on_target = result.on_target
    choices = [
        Choice(found.case, found.chosen.params, bool(found.trials)) for found in result.cases
    ]
    table = _verified_table(runner, on_target, result.device, choices)
    used = (libraries[found.chosen.symbol] for found in result.cases if not found.chosen.python)
    digests = {library.digest: library.candidates for library in used}
    if not compile_to_same_digests(runner, on_target, digests):
        raise ArchfitError(
            f"the winners of {on_target.name} no longer compile to the binaries that were measured",
            "if a source changed meanwhile, tune again; else remove what differs from one "
            "compile to the next, such as __TIME__",
        )
    cache.remember_winners(result.device, choices, digests)
    return replace(result, binaries=frozenset(digests)), table


def _all_cases(plan: Plan, extra: ExtraCases) -> dict[str, list[Case]]:
    """Returns each tunable's own cases, followed by those of `tune-cases` and of `extra`."""
    tunables, path = plan.project.config.tunables, plan.settings.tune_cases
    cases = {name: list(tunable.cases) for name, tunable in tunables.items()}
    for where, table in ((str(path), read_toml(path) if path else {}), ("cases", extra)):
        for name, more in convert(dict[str, tuple[Case, ...]], table, where).items():
            if name not in tunables:
                raise unknown("tunable", name, tunables, where)
            cases[name] = list({digest_of(case): case for case in (*cases[name], *more)}.values())
            check_cases(name, tunables[name], cases[name])
    return cases


def _to_tune(plan: Plan) -> list[TunableOnTarget]:
    config = plan.project.config
    return [
        on_target
        for name in plan.active_tunables()
        if plan.settings.tune in ("full", config.tunables[name].level)
        for on_target in on_each_target(config, name, plan.targets)
    ]
