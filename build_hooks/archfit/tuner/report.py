"""Shows a tuning run's results in a terminal or a notebook, and writes them to a lock."""

import html
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from archfit.config.lock import Tuning
from archfit.config.lock_writing import write_lock
from archfit.planning.plan import Plan, StaleTable
from archfit.planning.replay import lock_of
from archfit.support.console import Rows, describe, plain_table, say
from archfit.tuner.results import OK, TargetResult, Trial


@dataclass(frozen=True, repr=False)
class Report:
    plan: Plan
    results: Sequence[TargetResult]
    tuning: Tuning  # this run's winners, and those taken from the lock or the cache
    seconds: float

    @property
    def still_stale(self) -> list[StaleTable]:
        """The lock's stale tables that this run neither replaced nor dropped."""
        stale = (old for old in self.plan.stale if not old.is_gone)
        return [old for old in stale if old.key not in self.tuning.get(old.name, {})]

    def records(self) -> list[dict[str, Any]]:
        """Returns a dict for each candidate on each case, ready for `pandas.DataFrame`."""
        return [
            {
                "tunable": result.on_target.name,
                "device": result.device,
                "case": found.case,
                "params": candidate.params,
                "outcome": trial.outcome,
                "detail": trial.detail,
                "microseconds": trial.microseconds,
                "default": candidate == found.default,
                "chosen": candidate == found.chosen,
            }
            for result in self.results
            for found in result.cases
            for candidate in result.candidates
            if (
                trial := result.failures.get(candidate.symbol) or found.trials.get(candidate.symbol)
            )
        ]

    def table(self, everything: bool = False) -> tuple[Sequence[str], Rows]:
        """Returns a header and a row for each winner, or with `everything` for each candidate."""
        rows = []
        for result in self.results:
            for found in result.cases:
                trials = found.trials | result.failures
                default = trials.get(found.default.symbol, Trial()).microseconds
                shown = result.candidates if everything else [found.chosen]
                for candidate in sorted(shown, key=lambda c: trials.get(c.symbol, Trial()).rank):
                    trial = trials.get(candidate.symbol, Trial("not timed"))
                    time = trial.microseconds
                    rows.append((
                        f"{result.on_target.name} on {result.on_target.key}",
                        describe(found.case),
                        describe(candidate.params),
                        f"{time:.1f}" if time else "",
                        f"{default / time:.2f}x" if time and default else "",
                        "chosen" if time and candidate == found.chosen else trial.outcome,
                    ))  # fmt: skip
        return ("tunable", "case", "candidate", "us", "vs default", "outcome"), rows

    def summary(self) -> str:
        counts = Counter(
            result.failures.get(candidate.symbol, Trial(OK)).outcome
            for result in self.results
            for candidate in result.candidates
        )
        if not counts:
            return "nothing was measured"
        outcomes = ", ".join(f"{count} {outcome}" for outcome, count in counts.most_common())
        names = ", ".join(dict.fromkeys(result.on_target.name for result in self.results))
        return f"tuned {names} in {self.seconds:.1f} s; candidates: {outcomes}"

    def write_lock(self, path: str | Path, force: bool = False) -> None:
        lock = lock_of(replace(self.plan, tuning=self.tuning))
        write_lock(Path(path), lock, force, [stale.table for stale in self.plan.stale])
        say(f"wrote {path}")

    def __repr__(self) -> str:
        return f"{plain_table(*self.table())}\n{self.summary()}"

    def _repr_html_(self) -> str:
        def row(tag: str, cells: Sequence[str]) -> str:
            return "<tr>" + "".join(f"<{tag}>{html.escape(c)}</{tag}>" for c in cells) + "</tr>"

        header, rows = self.table()
        body = row("th", header) + "".join(row("td", cells) for cells in rows)
        return f"<table><caption>{html.escape(self.summary())}</caption>{body}</table>"
