"""Makes a lock from a plan, and checks a build against a lock."""

import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from archfit.config.lock import HOST, Lock, Tuning, TuningTable, differences
from archfit.config.project import Project
from archfit.config.settings import Settings
from archfit.gpu.targets import Target
from archfit.planning.candidates import TunableOnTarget, on_each_target
from archfit.planning.format_1 import source_hash
from archfit.planning.inputs import Inputs
from archfit.planning.plan import Plan, StaleTable
from archfit.support.errors import ArchfitError


def lock_of(plan: Plan) -> Lock:
    """Returns the lock that records this plan.

    A stale table that nothing has replaced is kept, so that a machine with that GPU can retune it.
    """
    tuning = {name: dict(tables) for name, tables in plan.tuning.items()}
    for stale in plan.stale:
        if not stale.is_gone:
            tuning.setdefault(stale.name, {}).setdefault(stale.key, stale.table)
    return Lock(
        tuple(map(str, plan.targets)),
        plan.torch.identity if plan.torch else None,
        plan.toolkit.version if plan.toolkit else None,
        plan.cutlass.version if plan.cutlass else None,
        plan.compiler.version,
        dict(plan.options),
        tuning,
    )


def _why_stale(
    project: Project, options: Mapping[str, Any], on_target: TunableOnTarget, table: TuningTable
) -> str | None:
    """Returns why a table is stale, as far as that shows without a compiler, or None.

    tuner/lock_review.py makes the checks that need a compiler.
    """
    if table.files is None and table.source != source_hash(project, on_target.name, options):
        return "its sources or flags changed"
    if not table.choices or not all(on_target.tunable.is_case(c.case) for c in table.choices):
        return "its cases do not have the tunable's dimensions"
    reasons = (on_target.why_no_candidate(params) for params in table.winners)
    return next(filter(None, reasons), None)


def locked_tuning(
    inputs: Inputs, targets: tuple[Target, ...], options: Mapping[str, Any]
) -> tuple[Tuning, tuple[StaleTable, ...]]:
    """Returns the lock's tables for these targets: the valid ones, then the stale ones."""
    config, stale = inputs.project.config, []
    tuning: Tuning = {}
    for name, tables in (inputs.lock.tuning if inputs.lock else {}).items():
        for key, table in tables.items():
            spellings = tuple(target for target in targets if str(target.plain) == key)
            if not spellings and key != HOST:
                continue
            on_target = TunableOnTarget(config, name, spellings)
            if name not in config.tunables or on_target not in on_each_target(
                config, name, targets
            ):
                stale.append(
                    StaleTable(name, key, table, "the project no longer tunes it", is_gone=True)
                )
            elif reason := _why_stale(inputs.project, options, on_target, table):
                stale.append(StaleTable(name, key, table, reason))
            else:
                tuning.setdefault(name, {})[key] = table
    return tuning, tuple(stale)


def refuse_stale(stale: Sequence[StaleTable], settings: Settings) -> None:
    if stale:
        lock = shlex.quote(str(settings.lock))
        problem = "the lock is stale; it was tuned with other kernel sources or declarations:"
        raise ArchfitError(
            "\n  ".join([problem, *map(str, stale)]),
            f"on each of those targets, run: archfit tune --lock {lock} --out {lock}; "
            "or check out the sources and options that the lock was made with",
        )


def check_against_lock(inputs: Inputs, lock: Lock, plan: Plan) -> tuple[str, ...]:
    """Raises if torch, the toolkit or CUTLASS differs from the lock's.

    Another host compiler only gives a warning, which is returned.
    """
    here = lock_of(plan)
    unknowable = () if plan.cuda and not plan.missing else ("toolkit", "cutlass")
    found = [
        line
        for line in differences(lock, here, ("in the lock", "here"))
        if not line.startswith(unknowable)
    ]
    if found:
        raise ArchfitError(
            "\n  ".join([f"this build differs from the lock {inputs.settings.lock}:", *found]),
            "install the lock's versions, or move the lock to these and keep its tuning: "
            f"archfit lock --update --lock {shlex.quote(str(inputs.settings.lock))}",
        )
    if lock.compiler == here.compiler:
        return ()
    return (
        f"warning: the host compiler is {here.compiler} and the lock's was {lock.compiler}; "
        "the wheel's bytes will differ",
    )
