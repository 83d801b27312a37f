"""Merges locks that were tuned on different kinds of GPU."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path

from archfit.config.lock import Lock, TuningTable, differences, read_lock
from archfit.gpu.targets import normalize_targets
from archfit.support.console import say
from archfit.support.errors import ArchfitError


def _sources_differ(first: TuningTable, second: TuningTable) -> bool:
    """Returns whether two tables show that they were measured on different sources.

    Tables of different formats cannot be compared. That is safe, since a build checks each table
    against the project.
    """
    if first.files is None or second.files is None:
        return first.files == second.files and first.source != second.source
    return any(first.files.get(name, digest) != digest for name, digest in second.files.items())


def merge_locks(paths: Sequence[Path]) -> Lock:
    merged = read_lock(paths[0])
    for path in paths[1:]:
        other = read_lock(path)
        conflicts = differences(merged, other, ("before", f"in {path}"))
        if merged.options != other.options:
            conflicts.append(f"options: {merged.options} before, {other.options} in {path}")
        tuning = {name: dict(tables) for name, tables in merged.tuning.items()}
        for name, tables in other.tuning.items():
            ours = tuning.setdefault(name, {})
            if any(_sources_differ(*pair) for pair in product(ours.values(), tables.values())):
                conflicts.append(f"{name}: {path} was measured on other kernel sources")
            for target, table in tables.items():
                if (kept := ours.setdefault(target, table)) is not table:
                    say(
                        f"{name} on {target}: kept the first choices ({kept.device}), "
                        f"not those of {path} ({table.device})"
                    )
        if conflicts:
            raise ArchfitError(
                "\n  ".join([f"cannot merge {path}:", *conflicts]),
                "tune every node from one checkout with the same options, and bring the locks to "
                "one torch and toolkit with `archfit lock --update --lock FILE`",
            )
        targets = normalize_targets(merged.parsed_targets + other.parsed_targets)
        merged = replace(merged, targets=tuple(map(str, targets)), tuning=tuning)
    return merged
