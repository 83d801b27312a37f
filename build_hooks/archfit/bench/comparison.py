"""Tabulates a suite's results, and finds regressions against saved runs."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from archfit.bench.suite import Result, Suite, normalize_name
from archfit.support.console import Rows, describe

SavedRuns = Mapping[str, Sequence[Result]]


@dataclass(frozen=True)
class Comparison:
    title: str
    unit: str
    columns: dict[str, dict[str, Result]]  # by function, then by case
    own: Sequence[str]  # the columns that are neither baselines nor saved
    reference: str  # the column that speed-ups are relative to

    @property
    def cases(self) -> list[str]:
        return list(self.columns[self.reference])

    def speedup(self, column: str, case: str) -> float | None:
        ours, theirs = self.columns[column].get(case), self.columns[self.reference][case]
        return (
            theirs.microseconds / ours.microseconds
            if ours and ours.microseconds and theirs.microseconds
            else None
        )

    def _cell(self, column: str, case: str) -> str:
        result, speedup = self.columns[column].get(case), self.speedup(column, case)
        if result is None or result.microseconds is None:
            return "skipped" if result else ""
        ratio = f" ({speedup:.2f}x)" if speedup and column != self.reference else ""
        return f"{result.microseconds:.1f}{ratio}"

    def _mean(self, column: str) -> str:
        speedups = [self.speedup(column, case) for case in self.cases]
        if column == self.reference or None in speedups:  # a mean of some cases would mislead
            return ""
        return f"{statistics.geometric_mean(filter(None, speedups)):.2f}x"

    def table(self) -> tuple[list[str], Rows]:
        extras = [
            (f"{column} {unit}", column, field)
            for column in self.own
            for field, unit in (("throughput", self.unit), ("peak_mb", "peak MB"))
            if any(getattr(result, field) is not None for result in self.columns[column].values())
        ]
        rows = []
        for case in self.cases:
            values = (getattr(self.columns[column][case], field) for _, column, field in extras)
            figures = ("" if v is None else f"{v:.0f}" if v >= 100 else f"{v:.3g}" for v in values)
            rows.append([case, *(self._cell(column, case) for column in self.columns), *figures])
        if len(rows) > 1 and any(means := list(map(self._mean, self.columns))):
            rows.append(["geometric mean", *means, *[""] * len(extras)])
        return ["case", *self.columns, *(heading for heading, _, _ in extras)], rows

    def markdown(self) -> str:
        header, rows = self.table()
        lines = [header, ["---", *["---:"] * (len(header) - 1)], *rows]
        cells = (" | ".join(cell.replace("|", r"\|") for cell in line) for line in lines)
        return "\n".join([f"**{self.title}**\n", *(f"| {line} |" for line in cells), ""])


def compare(suite: Suite, results: Sequence[Result], saved: SavedRuns) -> Comparison:
    columns: dict[str, dict[str, Result]] = {}
    for result in results:
        columns.setdefault(result.function, {})[result.case] = result
    own = [name for name in columns if name in suite.functions]
    reference = next((name for name in suite.baselines if name in columns), next(iter(columns)))
    by_key = {result.key: result for result in results if result.function in own}
    for label, run in saved.items():
        for before in run:
            if now := by_key.get(before.key):
                columns.setdefault(f"{now.function} [{label}]", {})[now.case] = before
    title = f"{suite.name}, {results[0].mode}: microseconds, and speed-up over {reference}"
    return Comparison(title, suite.unit, columns, own, reference)


def regressions(
    results: Sequence[Result], saved: SavedRuns, absolute: float, relative: float
) -> tuple[int, list[str]]:
    """Returns how many results have a saved counterpart, and a message for each regression."""
    current = {result.key: result for result in results}
    compared, worse = 0, []
    for label, run in saved.items():
        for before in run:
            now = current.get(before.key)
            if now is None or before.microseconds is None:
                continue
            compared += 1
            was = f"{' '.join(now.key)}: {before.microseconds:.1f} us in {label}"
            if now.microseconds is None:
                worse.append(f"{was}, now {now.skipped}")
            elif now.microseconds > before.microseconds * (1 + relative) + absolute:
                worse.append(f"{was}, now {now.microseconds:.1f} us")
    return compared, worse


def removed_results(suites: Sequence[Suite], saved: SavedRuns) -> list[str]:
    """Returns a message for each saved result whose case or function has left its suite.

    Such a result would otherwise pass the regression check unmeasured.
    """
    known = {
        (normalize_name(suite.name), normalize_name(describe(case)), normalize_name(function))
        for suite in suites
        for case in suite.cases
        for function in (*suite.functions, *suite.baselines)
    }
    names = {normalize_name(suite.name) for suite in suites}
    return [
        f"{suite} {mode} {case} {function} is in {label}, but no longer in the suite"
        for label, run in saved.items()
        for suite, mode, case, function in (result.key for result in run)
        if suite in names and (suite, case, function) not in known
    ]
