"""Measurements in the cache, case by case, so that an interrupted run resumes."""

from collections.abc import Sequence
from dataclasses import asdict

from archfit.compiling.store import Store
from archfit.config.declarations import Case
from archfit.config.lock import Choice, Measured
from archfit.planning.candidates import Candidate, TunableOnTarget
from archfit.planning.fingerprint import source_hash
from archfit.planning.plan import Plan
from archfit.planning.source_files import tuning_modules
from archfit.support.files import digest_bytes, digest_of
from archfit.tuner.results import Trial, Trials


class MeasurementCache:
    """What is known about one tunable on one target, with these sources and this toolkit."""

    def __init__(self, store: Store, plan: Plan, on_target: TunableOnTarget) -> None:
        self._store, self._on_target = store, on_target
        self.source = source_hash(plan.project, on_target.name, plan.options)
        tunable = on_target.tunable
        self._key = digest_of(
            on_target.name,
            on_target.key,
            self.source,
            plan.toolkit.version if plan.toolkit and tunable.on_gpu else plan.compiler.version,
            plan.cutlass.version if plan.cutlass else None,
            [
                digest_bytes(path.read_bytes())
                for path in tuning_modules(plan.project, on_target.name)
            ],
            plan.flags.nvcc if tunable.on_gpu else plan.flags.cxx,
            [tunable.rtol, tunable.atol, tunable.timeout],
        )

    def _case_key(self, device: str, case: Case, timed: bool) -> str:
        # The default is part of it: only the default is sure to meet the winner in the final.
        return digest_of(
            self._key, device, case, timed and self._on_target.default_for(case).symbol
        )

    def recall(
        self, device: str, case: Case, timed: bool, candidates: Sequence[Candidate]
    ) -> Trials | None:
        """Only a run that covered all these candidates: times from two runs do not compare."""
        for entry in self._store.entries("tuning", self._case_key(device, case, timed)):
            stored = entry.header
            if all(candidate.symbol in stored for candidate in candidates):
                self._store.mark_used(entry)
                return {c.symbol: Trial(**stored[c.symbol]) for c in candidates}
        return None

    def remember(self, device: str, case: Case, timed: bool, trials: Trials) -> None:
        stored = {symbol: asdict(trial) for symbol, trial in trials.items()}
        self._store.put(
            "tuning", self._case_key(device, case, timed), digest_of(sorted(stored)), stored
        )

    def last_winners(self) -> Measured | None:
        """For a machine that has no such GPU to ask for its model."""
        for _, stored, _ in self._store.entries("tuning", self._key):
            choices = tuple(Choice(**choice) for choice in stored["choices"])
            return Measured(stored["device"], stored["source"], choices)
        return None

    def remember_winners(self, measured: Measured) -> None:
        self._store.put("tuning", self._key, digest_of(measured.device), asdict(measured))
