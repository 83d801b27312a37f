"""Builds the dispatch tables, which say which candidate runs for each case and on which GPUs."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass, replace

from archfit.config.declarations import Case
from archfit.config.lock import Choice, TuningTable
from archfit.gpu.compatibility import Reach, reach_of_any
from archfit.gpu.hardware import hardware_of
from archfit.gpu.targets import Target
from archfit.planning.candidates import Candidate, TunableOnTarget, on_each_target
from archfit.planning.render_plan import RenderPlan


@dataclass(frozen=True)
class Row:
    case: Case
    candidate: Candidate


@dataclass(frozen=True)
class Table:
    on_target: TunableOnTarget
    rows: tuple[Row, ...]
    measured_on: str | None = None
    toolkit_version: str | None = None

    @property
    def capability(self) -> int:
        return self.on_target.target.number if self.on_target.target else 0

    @property
    def candidates(self) -> list[Candidate]:
        return list(dict.fromkeys(row.candidate for row in self.rows))

    @property
    def reach(self) -> Reach:
        """The GPUs that can run all the table's kernels, except those older than its target."""
        reaches = (reach_of_any(c.archs, self.toolkit_version).gpus for c in self.candidates)
        plain = [replace(self.on_target.target, ptx=True)] if self.on_target.target else []
        needed = max((candidate.shared_memory for candidate in self.candidates), default=0)
        gpus = reach_of_any(plain).gpus.intersection(*reaches)
        return Reach(frozenset(gpu for gpu in gpus if _shared_memory_of(gpu) >= needed))


@functools.cache
def _shared_memory_of(gpu: int) -> int:
    return hardware_of(Target(*divmod(gpu, 10))).max_shared_memory


def _table(
    render_plan: RenderPlan,
    on_target: TunableOnTarget,
    choices: Iterable[Choice],
    measured_on: str | None = None,
) -> Table:
    # A fixed order of keys and rows makes a lock render the same text as the run that wrote it.
    rows = [
        Row(
            {key: choice.case[key] for key in on_target.tunable.dimensions},
            on_target.candidate(choice.params),
        )
        for choice in choices
    ]
    rows.sort(key=lambda row: tuple(row.case.values()))
    return Table(on_target, tuple(rows), measured_on, render_plan.toolkit_version)


def _misses_later_gpus(table: Table) -> bool:
    """Returns whether the build's targets run on GPUs that the table's kernels do not."""
    built_for = reach_of_any(table.on_target.targets, table.toolkit_version)
    missed = Reach(built_for.gpus - table.reach.gpus)
    return missed.is_open_ended or any(
        hardware_of(Target(*divmod(number, 10))).known for number in missed.gpus
    )


def tables_of(render_plan: RenderPlan, name: str) -> list[Table]:
    """Returns a tunable's dispatch table for each target.

    A target gets a second table, of portable defaults, if it also covers GPUs that cannot run the
    first table's kernels.
    """
    if name not in render_plan.active_tunables():
        return []
    tables = []
    for on_target in on_each_target(render_plan.project.config, name, render_plan.targets):
        measured = render_plan.tuning.get(name, {}).get(on_target.key)
        table = (
            _table(render_plan, on_target, measured.choices, measured.device)
            if measured
            else _table(render_plan, on_target, on_target.defaults())
        )
        tables.append(table)
        if _misses_later_gpus(table) and (portable := on_target.defaults(portable=True)):
            fallback = _table(render_plan, on_target, portable)
            tables += [fallback] if fallback.reach.gpus - table.reach.gpus else []
    return tables


def tuned_tables(render_plan: RenderPlan) -> list[tuple[TunableOnTarget, TuningTable]]:
    """Returns the measured tables of this build's tunables and targets."""
    return [
        (on_target, measured)
        for name in render_plan.active_tunables()
        for on_target in on_each_target(render_plan.project.config, name, render_plan.targets)
        if (measured := render_plan.tuning.get(name, {}).get(on_target.key))
    ]
