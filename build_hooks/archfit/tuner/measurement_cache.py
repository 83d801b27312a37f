"""Measurements in the cache, case by case, so that an interrupted run resumes.

Each is stored under the hash of the binary that ran. Nothing else says whether it still holds.
"""

from collections.abc import Iterable, Sequence
from dataclasses import asdict

from archfit.compiling.runner import Runner
from archfit.config.declarations import Case
from archfit.config.lock import Choice
from archfit.planning.candidates import Candidate, TunableOnTarget
from archfit.support.files import digest_of
from archfit.tuner.libraries import Libraries, come_out_the_same
from archfit.tuner.provenance import reference_hash
from archfit.tuner.results import Trial, Trials


class MeasurementCache:
    """What is known about one tunable on one target, with today's reference."""

    def __init__(self, runner: Runner, on_target: TunableOnTarget) -> None:
        self._runner, self._store, self._on_target = runner, runner.store, on_target
        self.reference = reference_hash(runner.plan.project, on_target.name)
        self._key = digest_of(
            on_target.name, on_target.key, self.reference, on_target.tunable.timeout
        )

    def _case_key(self, device: str, case: Case, timed: bool) -> str:
        # The default is part of it: only the default is sure to meet the winner in the final.
        return digest_of(
            self._key, device, case, timed and self._on_target.default_for(case).symbol
        )

    def _what_runs(self, candidate: Candidate, libraries: Libraries) -> str:
        if not candidate.python:
            return f"{candidate.symbol} {libraries[candidate.symbol].digest}"
        torch = self._runner.plan.torch
        return f"{candidate.symbol} {candidate.python} {torch and torch.version}"

    def recall(
        self,
        device: str,
        case: Case,
        timed: bool,
        candidates: Sequence[Candidate],
        libraries: Libraries,
    ) -> Trials | None:
        """Only a run that covered all these candidates: times from two runs do not compare."""
        names = {c.symbol: self._what_runs(c, libraries) for c in candidates}
        for entry in self._store.entries("tuning", self._case_key(device, case, timed)):
            if all(name in entry.header for name in names.values()):
                self._store.mark_used(entry)
                return {symbol: Trial(**entry.header[name]) for symbol, name in names.items()}
        return None

    def remember(
        self,
        device: str,
        case: Case,
        timed: bool,
        candidates: Sequence[Candidate],
        libraries: Libraries,
        trials: Trials,
    ) -> None:
        stored = {self._what_runs(c, libraries): asdict(trials[c.symbol]) for c in candidates}
        self._store.put(
            "tuning", self._case_key(device, case, timed), digest_of(sorted(stored)), stored
        )

    def _winners_key(self) -> str:
        return digest_of(self._key, "winners", self._on_target.tunable.checks)

    def last_winners(self) -> tuple[str, tuple[Choice, ...]] | None:
        """A device and its choices, for a machine that has no such GPU to ask for its model."""
        on_target = self._on_target
        for entry in self._store.entries("tuning", self._winners_key()):
            choices = tuple(Choice(**choice) for choice in entry.header["choices"])
            groups = entry.header["libraries"]
            tried = [*(c.params for c in choices), *(p for g in groups.values() for p in g)]
            if any(map(on_target.why_no_candidate, tried)):
                continue
            digests = {digest: list(map(on_target.candidate, g)) for digest, g in groups.items()}
            if come_out_the_same(self._runner, on_target, digests):
                return entry.header["device"], choices
        return None

    def remember_winners(
        self, device: str, choices: Iterable[Choice], digests: dict[str, Sequence[Candidate]]
    ) -> None:
        stored = {
            "device": device,
            "choices": list(map(asdict, choices)),
            "libraries": {digest: [c.params for c in group] for digest, group in digests.items()},
        }
        self._store.put("tuning", self._winners_key(), digest_of(device), stored)
