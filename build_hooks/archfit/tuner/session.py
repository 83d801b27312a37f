"""One tuning run: which tunables, on which devices, and from there to their winners."""

import threading
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from archfit.compiling.runner import Runner
from archfit.config.declarations import Case
from archfit.config.from_table import convert
from archfit.config.lock import Choice, Measured
from archfit.config.validation import check_cases
from archfit.planning.candidates import Candidate, TunableOnTarget, on_each_target
from archfit.planning.plan import Plan
from archfit.support.console import describe, progress, say
from archfit.support.errors import unknown
from archfit.support.files import digest_of, read_toml
from archfit.tuner.libraries import compile_candidates
from archfit.tuner.measurement_cache import MeasurementCache
from archfit.tuner.report import Report
from archfit.tuner.results import (
    SKIPPED,
    TargetResult,
    Trial,
    Trials,
    conclude,
    failures_in,
    list_failures,
)
from archfit.tuner.scheduler import spread
from archfit.tuner.slots import LocalSlot, Slot
from archfit.tuner.strategy import CaseRun, search_set

ExtraCases = Mapping[str, Sequence[Case]]


@dataclass
class Job:
    case: Case
    timed: bool
    trials: Trials | None


@dataclass
class Search:
    """One tunable on one model of device."""

    on_target: TunableOnTarget
    slots: list[Slot]
    cache: MeasurementCache
    candidates: list[Candidate]
    jobs: list[Job] = field(default_factory=list)

    @property
    def device(self) -> str:
        return self.slots[0].model

    @property
    def pending(self) -> list[Job]:
        return [job for job in self.jobs if job.trials is None]

    def failures(self) -> Trials:
        return failures_in(job.trials or {} for job in self.jobs)

    def redo_skipped_cases(self) -> None:
        """Measures a case again if it skipped a candidate for a failure that no longer counts."""
        failures = self.failures()
        for job in self.jobs:
            trials = job.trials or {}
            if any(t.outcome == SKIPPED and s not in failures for s, t in trials.items()):
                job.trials = None
                self.redo_skipped_cases()
                return


def local_slots(plan: Plan) -> list[Slot]:
    where = plan.environment.python, plan.environment.variables, plan.project.root
    gpus: list[Slot] = [LocalSlot(*where, gpu.name, gpu) for gpu in plan.gpus]
    return [*gpus, LocalSlot(*where, plan.limits.cpu_model, None)]


def tune_plan(
    runner: Runner,
    hide_source_path: bool,
    slots: Sequence[Slot] | None = None,
    extra_cases: ExtraCases | None = None,
) -> Report:
    """Measures what the plan's `tune` level asks for and its lock does not hold."""
    plan, started = runner.plan, time.monotonic()
    slots = local_slots(plan) if slots is None else slots
    cases = _all_cases(plan, extra_cases or {})
    tuning = defaultdict(dict, {name: dict(tables) for name, tables in plan.tuning.items()})
    searches = []
    for on_target in _to_tune(plan):
        locked = plan.tuning.get(on_target.name, {}).get(on_target.key)
        kept = [choice.case for choice in locked.choices] if locked else []
        added = [case for case in cases[on_target.name] if case not in kept]
        if locked and locked.timed_cases == kept + added and not plan.settings.retune:
            continue
        cache = MeasurementCache(runner.store, plan, on_target)
        if own := _slots_for(on_target, slots):
            searches.append(_open_search(plan, on_target, own, cache, kept + added))
        elif locked:
            say(f"no {on_target.key} GPU to measure on: {on_target.name} keeps the lock's choices")
        elif cached := cache.last_winners():
            say(
                f"no {on_target.key} GPU: {on_target.name} takes the choices cached for {cached.device}"
            )
            tuning[on_target.name][on_target.key] = cached
        else:
            say(f"no {on_target.key} GPU to measure on: {on_target.name} keeps its defaults")
    results = []
    try:
        unfinished = [
            (search.on_target, search.candidates) for search in searches if search.pending
        ]
        libraries, uncompiled = compile_candidates(runner, unfinished, hide_source_path)
        spent: dict[str, float] = defaultdict(float)
        for search in searches:
            began = time.monotonic()
            _run(
                search,
                libraries,
                uncompiled,
                began + plan.settings.tune_budget - spent[search.device],
            )
            spent[search.device] += time.monotonic() - began
            if result := _conclude(search):
                results.append(result)
                choices = tuple(
                    Choice(found.case, found.chosen.params, bool(found.trials))
                    for found in result.cases
                )
                measured = Measured(search.device, search.cache.source, choices)
                search.cache.remember_winners(measured)
                tuning[search.on_target.name][search.on_target.key] = measured
    finally:
        for slot in slots:
            slot.close()
    return Report(plan, results, dict(tuning), time.monotonic() - started)


def _all_cases(plan: Plan, extra: ExtraCases) -> dict[str, list[Case]]:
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


def _slots_for(on_target: TunableOnTarget, slots: Sequence[Slot]) -> list[Slot]:
    fitting = [
        slot for slot in slots if (slot.gpu.target if slot.gpu else None) == on_target.target
    ]
    for model in dict.fromkeys(slot.model for slot in fitting if slot.model != fitting[0].model):
        say(f"{on_target.name} is measured on {fitting[0].model}; {model} shares its choices")
    return [slot for slot in fitting if slot.model == fitting[0].model]


def _open_search(
    plan: Plan,
    on_target: TunableOnTarget,
    slots: list[Slot],
    cache: MeasurementCache,
    cases: list[Case],
) -> Search:
    candidates = search_set(on_target, plan.settings.tune_samples, plan.settings.tune_seed)
    search = Search(on_target, slots, cache, candidates)
    for timed, group in ((False, on_target.tunable.checks), (True, cases)):
        for case in group:
            job = Job(case, timed, None)
            if not plan.settings.retune:
                job.trials = cache.recall(search.device, case, timed, candidates)
            search.jobs.append(job)
    search.redo_skipped_cases()
    return search


def _run(
    search: Search, libraries: Mapping[str, Path], uncompiled: Trials, deadline: float
) -> None:
    if not search.pending:
        return
    symbols = {candidate.symbol for candidate in search.candidates}
    reporting = threading.Lock()
    with progress(
        f"measured {search.on_target.name} on {search.device}:", len(search.pending)
    ) as report:

        def do(slot: Slot, job: Job) -> None:
            if job.timed and time.monotonic() > deadline:
                return
            out = dict.fromkeys(search.failures(), Trial(SKIPPED))
            out |= {symbol: trial for symbol, trial in uncompiled.items() if symbol in symbols}
            passing = [candidate for candidate in search.candidates if candidate.symbol not in out]
            run = CaseRun(slot, search.on_target, job.case, libraries)
            job.trials = out | (run.measure(passing) if job.timed else run.check(passing))
            search.cache.remember(search.device, job.case, job.timed, job.trials)
            with reporting:
                report(describe(job.case))

        for timed in (False, True):  # verify before timing
            spread(search.slots, [job for job in search.pending if job.timed == timed], do)


def _conclude(search: Search) -> TargetResult | None:
    name, timed = search.on_target.name, [job for job in search.jobs if job.timed]
    if late := len(search.pending):
        say(f"tune-budget ran out: {late} of {len(timed)} cases of {name} keep their defaults")
    if late == len(timed):
        return None
    for line in list_failures(search.candidates, search.failures()):
        say(f"{name}: {line}")
    measured = [(job.case, job.trials or {}) for job in timed]
    return conclude(search.on_target, search.device, search.candidates, search.failures(), measured)
