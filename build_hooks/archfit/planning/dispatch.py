"""Dispatch tables: which candidate serves each case, and on which GPUs."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum

from archfit.config.declarations import Case
from archfit.config.lock import Choice
from archfit.gpu.hardware import hardware_of
from archfit.gpu.targets import Target
from archfit.planning.blueprint import Blueprint
from archfit.planning.candidates import Candidate, TunableOnTarget, on_each_target


class Reach(IntEnum):
    """Which GPUs can run a target's code. Mirrored in archfit/dispatch.h."""

    EXACT = 0
    SAME_MAJOR = 1
    ALL_LATER = 2


def reach_of(targets: Iterable[Target]) -> Reach:
    def one(target: Target) -> Reach:
        if target.suffix == "a":
            return Reach.EXACT
        return Reach.ALL_LATER if target.ptx and not target.suffix else Reach.SAME_MAJOR

    return max(map(one, targets), default=Reach.ALL_LATER)


@dataclass(frozen=True)
class Row:
    case: Case
    candidate: Candidate


@dataclass(frozen=True)
class Table:
    on_target: TunableOnTarget
    rows: tuple[Row, ...]
    measured_on: str | None = None

    @property
    def capability(self) -> int:
        return self.on_target.target.number if self.on_target.target else 0

    @property
    def candidates(self) -> list[Candidate]:
        return list(dict.fromkeys(row.candidate for row in self.rows))

    @property
    def reach(self) -> Reach:
        return min(reach_of(candidate.archs) for candidate in self.candidates)


def _table(
    on_target: TunableOnTarget, choices: Iterable[Choice], measured_on: str | None = None
) -> Table:
    # Keys and rows in one order, so that a lock renders the same text as the run that wrote it.
    rows = [
        Row(
            {key: choice.case[key] for key in on_target.tunable.dimensions},
            on_target.candidate(choice.params),
        )
        for choice in choices
    ]
    return Table(
        on_target, tuple(sorted(rows, key=lambda row: tuple(row.case.values()))), measured_on
    )


def _serves_other_gpus(on_target: TunableOnTarget) -> bool:
    if on_target.target is None or (reach := reach_of(on_target.targets)) == Reach.EXACT:
        return False
    later = (
        Target(on_target.target.major, minor) for minor in range(on_target.target.minor + 1, 10)
    )
    return reach == Reach.ALL_LATER or any(hardware_of(target).known for target in later)


def tables_of(blueprint: Blueprint, name: str) -> list[Table]:
    """One table for each target, and a second for later GPUs that cannot run its kernels."""
    if name not in blueprint.active_tunables():
        return []
    tables = []
    for on_target in on_each_target(blueprint.project.config, name, blueprint.targets):
        measured = blueprint.tuning.get(name, {}).get(on_target.key)
        table = (
            _table(on_target, measured.choices, measured.device)
            if measured
            else _table(on_target, on_target.defaults())
        )
        tables.append(table)
        falls_short = table.reach < reach_of(on_target.targets) and _serves_other_gpus(on_target)
        if falls_short and (portable := on_target.defaults(portable=True)):
            tables.append(_table(on_target, portable))
    return tables
