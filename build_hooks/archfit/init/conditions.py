"""Derives the `when` and `archs` conditions of an extension, source or flag from a survey."""

import itertools
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from archfit.config.validation import RESERVED_NAMES
from archfit.init.runs import Run
from archfit.init.survey import Axis

GPUS = "archs"  # the only key of a condition that is not written under `when`
Condition = dict[str, Any]
# Tells whether an item (an extension, source or flag) is in a run, or None if the run cannot tell.
Presence = Callable[[Run], bool | None]


def ranges_where(holds: Mapping[str, bool]) -> list[str]:
    """Returns the version ranges in which `holds` is true, such as [">=12.4,<13.2"].

    The keys of `holds` are versions in rising order. A range that includes the first or the last
    version has no bound on that side.
    """
    starts = [(key, next(same)) for key, same in itertools.groupby(holds, holds.__getitem__)]
    ranges = []
    for index, (is_in, start) in enumerate(starts):
        lower = [f">={start}"] if index else []
        upper = [f"<{after}" for _, after in starts[index + 1 : index + 2]]
        ranges += [",".join([*lower, *upper])] if is_in else []
    return ranges


def option_names(variables: Iterable[str], project: str) -> dict[str, str]:
    """Returns a unique option name for each variable: DEMO_WITH_FP8 in demo becomes with-fp8."""
    names: dict[str, str] = {}
    prefix = re.sub(r"[\W_]+", "-", project.lower()) + "-"
    for variable in variables:
        whole = variable.lower().replace("_", "-")
        taken = {*RESERVED_NAMES, *names.values()}
        tries = itertools.chain(
            [whole.removeprefix(prefix), whole], (f"{whole}-{n}" for n in itertools.count(2))
        )
        names[variable] = next(name for name in tries if name not in taken)
    return names


def _on_axis(axis: Axis, presence: Presence, options: Mapping[str, str]) -> Condition | None:
    """Returns the condition on this axis under which an item is present.

    The result is {} if the item is present for every value, and None if it is present for none.
    """
    found = {value: presence(run) for value, run in axis.runs.items() if not run.failed}
    holds = {value: is_there for value, is_there in found.items() if is_there is not None}
    if len(set(holds.values())) < 2:
        return {} if any(holds.values()) else None
    if axis.kind in ("cuda", "switch"):
        return {options.get(axis.variable, "cuda"): holds[True]}
    ranges = ranges_where(holds)
    if axis.kind == "gpu":
        return {GPUS: ranges}
    return {axis.kind: ranges if len(ranges) > 1 else ranges[0]}


def conditions_for(
    presence: Presence, baseline: Run, axes: Iterable[Axis], options: Mapping[str, str]
) -> list[Condition]:
    """Returns the conditions under which an item is present. Any one of them is enough."""
    found = [c for axis in axes if (c := _on_axis(axis, presence, options)) is not None]
    # If the item is there by default, the conditions of all axes must hold together.
    if presence(baseline):
        return [{key: value for condition in found for key, value in condition.items()}]
    return [{}] if {} in found else found
