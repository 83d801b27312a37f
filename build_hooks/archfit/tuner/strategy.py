"""Selects the candidates to try, and measures them on one case by successive halving."""

import math
import random
from collections.abc import Sequence
from dataclasses import replace

from archfit.config.declarations import Case
from archfit.planning.candidates import Candidate, TunableOnTarget
from archfit.support.console import describe
from archfit.support.errors import ArchfitError
from archfit.support.timing import median_and_error
from archfit.tuner.libraries import Libraries
from archfit.tuner.results import OK, RUN_FAILED, TIMED_OUT, WRONG_RESULT, Trial, Trials
from archfit.tuner.slots import Message, Slot

MAX_CANDIDATES = 2000
FINALISTS = 4
FIRST_REPEATS, FINAL_REPEATS = 5, 31
_PREPARE_TIMEOUT = 600


def search_set(on_target: TunableOnTarget, samples: int | None, seed: int) -> list[Candidate]:
    """Returns the defaults and the vote's baseline, then all other candidates or a sample."""
    fixed = list(map(on_target.candidate, on_target.always_tried()))
    others = sorted(
        set(on_target.candidates()) - set(fixed), key=lambda candidate: candidate.symbol
    )
    if samples is not None and samples < len(others):
        others = random.Random(seed).sample(others, samples)
    if len(others) > MAX_CANDIDATES:
        raise ArchfitError(
            f"{on_target.name} has {len(others)} candidates; the limit is {MAX_CANDIDATES}",
            "add constraints, or try a sample of them with tune-samples",
        )
    return list(dict.fromkeys(fixed + others))


class CaseRun:
    """Checks and times candidates for one case on one slot."""

    def __init__(
        self, slot: Slot, on_target: TunableOnTarget, case: Case, libraries: Libraries
    ) -> None:
        self.slot, self._on_target, self.case, self.libraries = slot, on_target, case, libraries
        self.files_read: dict[str, str] = {}  # the hashes of project files that the worker read
        self._prepared = False
        self._seconds: dict[str, float] = {}  # how long each candidate took when it was checked

    def _prepare(self) -> None:
        tunable = self._on_target.tunable
        keys = ("inputs", "reference", "bind", "rtol", "atol", "on_gpu")
        described = {key: getattr(tunable, key) for key in keys}
        request = {"do": "prepare", "tunable": described, "case": self.case}
        reply = self.slot.call(request, _PREPARE_TIMEOUT)
        self.files_read |= reply.get("read", {})
        if "error" in reply or "timeout" in reply:
            raise ArchfitError(
                f"cannot set up {self._on_target.name} for {describe(self.case)}: "
                f"{reply.get('error') or reply['timeout']}\n{reply.get('trace', '')}".strip(),
                f"check {tunable.inputs} and {tunable.reference}, and what they import",
            )

    def _call(self, request: Message, timeout: float) -> Message | Trial:
        """Returns the worker's reply, or a failed trial. A new worker is given the case first."""
        if not self._prepared:
            self._prepare()
        reply = self.slot.call(request, timeout)
        self.files_read |= reply.get("read", {})
        self._prepared = False
        place = f" at {describe(self.case)}"
        if "timeout" in reply:
            return Trial(TIMED_OUT, reply["timeout"] + place)
        if "error" in reply:
            return Trial(RUN_FAILED, reply["error"].partition("\n")[0] + place)
        if reply.get("wrong"):
            return Trial(WRONG_RESULT, ", ".join(reply["wrong"]) + " differs" + place)
        self._prepared = True
        return reply

    def _describe(self, candidate: Candidate) -> Message:
        library = None if candidate.python else str(self.libraries[candidate.symbol].path)
        return {"symbol": candidate.symbol, "library": library, "python": candidate.python}

    def check(self, candidates: Sequence[Candidate]) -> Trials:
        trials = {}
        for candidate in candidates:
            request = {"do": "check", "candidate": self._describe(candidate)}
            reply = self._call(request, self._on_target.tunable.timeout)
            if isinstance(reply, Trial) and reply.outcome == RUN_FAILED:
                # Retry once, since another program may have filled the GPU's memory.
                reply = self._call(request, self._on_target.tunable.timeout)
            trials[candidate.symbol] = reply if isinstance(reply, Trial) else Trial()
            self._seconds[candidate.symbol] = 0 if isinstance(reply, Trial) else reply["seconds"]
        return trials

    def _time(self, candidates: Sequence[Candidate], repeats: int) -> Trials:
        request = {
            "do": "time",
            "candidates": list(map(self._describe, candidates)),
            "repeats": repeats,
        }
        expected = (repeats + 1) * sum(self._seconds[candidate.symbol] for candidate in candidates)
        reply = self._call(request, self._on_target.tunable.timeout + 3 * expected)
        if not isinstance(reply, Trial):
            medians = map(median_and_error, reply["samples"])
            return {c.symbol: Trial(OK, "", *m) for c, m in zip(candidates, medians, strict=True)}
        if len(candidates) == 1:
            return {candidates[0].symbol: reply}
        # Some candidate fails only when repeated. Time each alone, then interleave the rest again.
        alone = {c.symbol: self._time([c], repeats)[c.symbol] for c in candidates}
        rest = [candidate for candidate in candidates if alone[candidate.symbol].outcome == OK]
        return alone | (self._time(rest, repeats) if 0 < len(rest) < len(candidates) else {})

    def measure(self, candidates: Sequence[Candidate]) -> Trials:
        """Checks the candidates, then times the correct ones in rounds.

        Each round drops the slower half, but never the default. A vote needs every candidate's
        time, so it has a single round.
        """
        trials, default = self.check(candidates), self._on_target.default_for(self.case)
        remaining, rounds = [c for c in candidates if trials[c.symbol].outcome == OK], 0
        while remaining:
            is_final = len(remaining) <= FINALISTS + 1 or self._on_target.tunable.vote is not None
            rounds += 1
            repeats = FINAL_REPEATS if is_final else FIRST_REPEATS + 2 * (rounds - 1)
            timed = self._time(remaining, repeats)
            trials |= {symbol: replace(trial, rounds=rounds) for symbol, trial in timed.items()}
            if is_final:
                break
            remaining = [
                candidate for candidate in remaining if trials[candidate.symbol].outcome == OK
            ]
            remaining.sort(key=lambda candidate: trials[candidate.symbol].rank)
            kept = max(FINALISTS, math.ceil(len(remaining) / 2))
            remaining = remaining[:kept] + [
                candidate for candidate in remaining[kept:] if candidate == default
            ]
        return trials
