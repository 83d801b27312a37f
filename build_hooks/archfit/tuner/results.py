"""Holds the measurements, and picks the winners from them."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from archfit.config.declarations import Case
from archfit.planning.candidates import Candidate, TunableOnTarget
from archfit.support.console import describe
from archfit.support.errors import ArchfitError

OK = "ok"
COMPILE_FAILED = "compile failed"
RUN_FAILED = "run failed"
WRONG_RESULT = "wrong result"
TIMED_OUT = "timed out"
SKIPPED = "skipped"  # not run on this case, because it had failed on another

_MIN_RELATIVE_GAIN = 0.01


@dataclass(frozen=True)
class Trial:
    """The result of one candidate on one case. It has no time if the case was only checked."""

    outcome: str = OK
    detail: str = ""
    microseconds: float | None = None
    error: float = 0.0  # the standard error of `microseconds`, which is a median
    rounds: int = 0  # how many rounds of timing it reached

    @property
    def rank(self) -> tuple[int, float]:
        """A sort key that puts the best first: more rounds reached, then less time."""
        return -self.rounds, self.microseconds or math.inf


Trials = dict[str, Trial]  # by the candidate's symbol


@dataclass(frozen=True)
class CaseResult:
    case: Case
    trials: Trials
    default: Candidate
    chosen: Candidate


@dataclass(frozen=True)
class TargetResult:
    on_target: TunableOnTarget
    device: str
    candidates: Sequence[Candidate]
    failures: Trials
    cases: Sequence[CaseResult]
    binaries: frozenset[str] = frozenset()  # the digests of the winners' libraries


def failures_in(all_trials: Iterable[Trials]) -> Trials:
    """Returns the failed trials of all cases. A candidate that fails one case can win none."""
    return {
        s: trial
        for trials in all_trials
        for s, trial in trials.items()
        if trial.outcome not in (OK, SKIPPED)
    }


def beats(challenger: Trial, holder: Trial) -> bool:
    """Returns whether the challenger is faster by more than the noise of both measurements."""
    if challenger.microseconds is None or holder.microseconds is None:
        return False
    noise = max(
        2 * math.hypot(challenger.error, holder.error), _MIN_RELATIVE_GAIN * holder.microseconds
    )
    return holder.microseconds - challenger.microseconds > noise


def pick(trials: Trials, passing: Sequence[Candidate], default: Candidate) -> Candidate:
    """Returns the fastest candidate, or the default if the gain over it is within the noise."""
    best = min(passing, key=lambda candidate: trials.get(candidate.symbol, Trial()).rank)
    if default not in passing:
        return best
    return best if trials and beats(trials[best.symbol], trials[default.symbol]) else default


def vote(
    on_target: TunableOnTarget, timed: Sequence[Trials], passing: Sequence[Candidate]
) -> Candidate:
    """Returns one winner for all cases: the candidate that beats the baseline most often.

    The baseline wins if that candidate's share of the cases is below the vote's threshold.
    """
    rule = on_target.tunable.vote
    assert rule
    baseline = on_target.candidate(rule.baseline)
    if baseline not in passing:
        return passing[0]
    wins = {c: sum(t[c.symbol].rank < t[baseline.symbol].rank for t in timed) for c in passing}
    best = max(wins, key=wins.__getitem__)
    return best if wins[best] / len(timed) >= rule.share else baseline


def conclude(
    on_target: TunableOnTarget,
    device: str,
    candidates: Sequence[Candidate],
    failures: Trials,
    measured: Sequence[tuple[Case, Trials]],
) -> TargetResult:
    """Picks each case's winner. A case that the budget left unmeasured keeps its default."""
    passing = [candidate for candidate in candidates if candidate.symbol not in failures]
    if not passing:
        raise ArchfitError(
            "\n  ".join(
                [
                    f"every candidate of {on_target.name} failed:",
                    *list_failures(candidates, failures)[:5],
                ]
            ),
            "correct the template, the reference or the timeout; the build log has compile errors",
        )
    timed = [trials for _, trials in measured if trials]
    winner = vote(on_target, timed, passing) if on_target.tunable.vote and timed else None
    cases = []
    for case, trials in measured:
        default = on_target.default_for(case)
        # An unmeasured case whose default failed is left to the nearest timed case.
        if trials or winner or default in passing:
            cases.append(
                CaseResult(case, trials, default, winner or pick(trials, passing, default))
            )
    return TargetResult(on_target, device, candidates, failures, cases)


def list_failures(candidates: Iterable[Candidate], failures: Mapping[str, Trial]) -> list[str]:
    return [
        f"{describe(candidate.params)}: {trial.outcome} ({trial.detail})"
        for candidate in candidates
        if (trial := failures.get(candidate.symbol))
    ]
