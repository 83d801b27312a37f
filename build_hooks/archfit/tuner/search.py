"""Measures one tunable on one device model, reusing cached measurements."""

import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass

from archfit.compiling.runner import Runner
from archfit.config.declarations import Case
from archfit.planning.candidates import TunableOnTarget
from archfit.support.console import describe, progress, say
from archfit.tuner.libraries import Libraries
from archfit.tuner.measurement_cache import MeasurementCache
from archfit.tuner.results import (
    SKIPPED,
    TargetResult,
    Trial,
    Trials,
    conclude,
    failures_in,
    list_failures,
)
from archfit.tuner.scheduler import run_on_slots
from archfit.tuner.slots import Slot
from archfit.tuner.strategy import CaseRun, search_set


@dataclass
class _Job:
    case: Case
    timed: bool
    trials: Trials | None = None


class Search:
    def __init__(
        self,
        runner: Runner,
        on_target: TunableOnTarget,
        slots: Sequence[Slot],
        cases: Sequence[Case],
    ) -> None:
        self._settings = settings = runner.plan.settings
        self.on_target, self.device = on_target, slots[0].model
        self.cache = MeasurementCache(runner, on_target)
        self.candidates = search_set(on_target, settings.tune_samples, settings.tune_seed)
        self._slots = [slot for slot in slots if slot.model == self.device]
        for model in dict.fromkeys(slot.model for slot in slots if slot.model != self.device):
            say(f"{on_target.name} is measured on {self.device}; {model} shares its choices")
        self._jobs = [_Job(case, False) for case in on_target.tunable.checks]
        self._jobs += [_Job(case, True) for case in cases]

    def _pending(self) -> list[_Job]:
        return [job for job in self._jobs if job.trials is None]

    def _failures(self) -> Trials:
        return failures_in(job.trials or {} for job in self._jobs)

    def _redo_skipped_cases(self) -> None:
        """Measures a case again if it skipped a candidate for a failure that no longer counts."""
        failures = self._failures()
        for job in self._jobs:
            trials = job.trials or {}
            if any(t.outcome == SKIPPED and s not in failures for s, t in trials.items()):
                job.trials = None
                self._redo_skipped_cases()
                return

    def run(self, libraries: Libraries, uncompiled: Trials, deadline: float) -> TargetResult | None:
        """Checks and times the cases. Returns None if the deadline passed before any was timed."""
        name, reporting = self.on_target.name, threading.Lock()
        compiled = [c for c in self.candidates if c.symbol not in uncompiled]
        if not self._settings.retune:
            for job in self._jobs:
                job.trials = self.cache.recall(
                    self.device, job.case, job.timed, compiled, libraries
                )
            self._redo_skipped_cases()

        with progress(f"measured {name} on {self.device}:", len(self._pending())) as report:

            def run_job(slot: Slot, job: _Job) -> None:
                if job.timed and time.monotonic() > deadline:
                    return
                skipped = dict.fromkeys(self._failures(), Trial(SKIPPED))
                passing = [candidate for candidate in compiled if candidate.symbol not in skipped]
                run = CaseRun(slot, self.on_target, job.case, libraries)
                job.trials = skipped | (run.measure(passing) if job.timed else run.check(passing))
                self.cache.remember(run, job.timed, compiled, job.trials)
                with reporting:
                    report(describe(job.case))

            for timed in (False, True):  # verify before timing
                run_on_slots(
                    self._slots, [job for job in self._pending() if job.timed == timed], run_job
                )
        own = {c.symbol: uncompiled[c.symbol] for c in self.candidates if c not in compiled}
        return self._conclude(own | self._failures())

    def _conclude(self, failures: Trials) -> TargetResult | None:
        name, timed = self.on_target.name, [job for job in self._jobs if job.timed]
        if late := len(self._pending()):
            say(f"tune-budget ran out: {late} of {len(timed)} cases of {name} keep their defaults")
        if late == len(timed):
            return None
        for line in list_failures(self.candidates, failures):
            say(f"{name}: {line}")
        measured = [(job.case, job.trials or {}) for job in timed]
        return conclude(self.on_target, self.device, self.candidates, failures, measured)
