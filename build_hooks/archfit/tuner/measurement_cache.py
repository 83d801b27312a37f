"""Caches measurements case by case, so that an interrupted run resumes.

Each is stored under the hash of the binary that ran, with the hashes of the project's files that
its worker read.
"""

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict

from archfit.compiling.cache.entries import Entry
from archfit.compiling.runner import Runner
from archfit.config.declarations import Case
from archfit.config.lock import Choice
from archfit.planning.candidates import Candidate, TunableOnTarget
from archfit.planning.source_files import tuning_modules
from archfit.support.files import digest_bytes, digest_of, digest_source
from archfit.tuner.libraries import Libraries, compile_to_same_digests
from archfit.tuner.provenance import required_checks
from archfit.tuner.results import Trial, Trials
from archfit.tuner.strategy import CaseRun


class MeasurementCache:
    """The cached measurements of one tunable on one target, for its current reference."""

    def __init__(self, runner: Runner, on_target: TunableOnTarget) -> None:
        self._runner, self._cache, self._on_target = runner, runner.cache, on_target
        project, tunable = runner.plan.project, on_target.tunable
        modules = list(map(digest_source, tuning_modules(project, on_target.name)))
        self._key = digest_of(
            on_target.name,
            on_target.key,
            required_checks(tunable).reference,
            tunable.timeout,
            modules,
        )
        # The hashes of the files that workers read, over all measurements stored or recalled here.
        self._files_read: dict[str, str] = {}
        self._digest = functools.cache(self._digest_now)

    def _digest_now(self, name: str) -> str | None:
        path = self._runner.plan.project.root / name
        return digest_bytes(path.read_bytes()) if path.is_file() else None

    def _entries(self, key: str) -> Iterator[Entry]:
        """Yields the entries under `key` whose workers read no file that has changed since."""
        for entry in self._cache.entries("tuning", key):
            if all(self._digest(name) == digest for name, digest in entry.header["read"].items()):
                yield entry

    def _case_key(self, device: str, case: Case, timed: bool) -> str:
        # The key holds the default, since a run only keeps its own default until the last round.
        default = timed and self._on_target.default_for(case).symbol
        return digest_of(self._key, device, case, default)

    def _code_identity(self, candidate: Candidate, libraries: Libraries) -> str:
        """Identifies a candidate's code: its library's hash, or its Python function and torch."""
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
        """Returns the trials of a cached run that covered all these candidates, or None.

        Runs are never combined, since times from two runs are not comparable.
        """
        names = {c.symbol: self._code_identity(c, libraries) for c in candidates}
        for entry in self._entries(self._case_key(device, case, timed)):
            stored = entry.header["trials"]
            if all(name in stored for name in names.values()):
                self._cache.mark_used(entry)
                self._files_read |= entry.header["read"]
                return {symbol: Trial(**stored[name]) for symbol, name in names.items()}
        return None

    def remember(
        self, run: CaseRun, timed: bool, candidates: Sequence[Candidate], trials: Trials
    ) -> None:
        self._files_read |= run.files_read
        stored = {
            self._code_identity(c, run.libraries): asdict(trials[c.symbol]) for c in candidates
        }
        self._cache.put(
            "tuning",
            self._case_key(run.slot.model, run.case, timed),
            digest_of(sorted(stored)),
            {"trials": stored, "read": run.files_read},
        )

    def _winners_key(self) -> str:
        return digest_of(self._key, "winners", self._on_target.tunable.checks)

    def last_winners(self) -> tuple[str, tuple[Choice, ...]] | None:
        """Returns a cached device model and its choices, if they compile to the same binaries.

        This serves a machine without the GPU, which cannot look up measurements by model.
        """
        on_target = self._on_target
        for entry in self._entries(self._winners_key()):
            choices = tuple(Choice(**choice) for choice in entry.header["choices"])
            groups = entry.header["libraries"]
            tried = [*(c.params for c in choices), *(p for g in groups.values() for p in g)]
            if any(map(on_target.why_no_candidate, tried)):
                continue
            digests = {digest: list(map(on_target.candidate, g)) for digest, g in groups.items()}
            if compile_to_same_digests(self._runner, on_target, digests):
                return entry.header["device"], choices
        return None

    def remember_winners(
        self, device: str, choices: Iterable[Choice], digests: dict[str, Sequence[Candidate]]
    ) -> None:
        stored = {
            "device": device,
            "read": self._files_read,
            "choices": list(map(asdict, choices)),
            "libraries": {digest: [c.params for c in group] for digest, group in digests.items()},
        }
        self._cache.put("tuning", self._winners_key(), digest_of(device), stored)
