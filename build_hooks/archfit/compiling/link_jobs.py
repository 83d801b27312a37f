"""Groups compiled units by extension, for linking."""

from collections import defaultdict
from collections.abc import Sequence

from archfit.compiling.commands import device_links
from archfit.compiling.linking import LinkJob
from archfit.compiling.step import Step
from archfit.compiling.view import OBJECTS
from archfit.planning.plan import Plan
from archfit.planning.units import Unit


def link_jobs(
    plan: Plan, units: Sequence[Unit], steps: Sequence[Step]
) -> tuple[list[Step], list[LinkJob]]:
    """Returns the device links, which must run first, and one link job for each extension."""
    parts: dict[str, list[tuple[Unit, Step]]] = defaultdict(list)
    for unit, step in zip(units, steps, strict=True):
        parts[unit.extension.name].append((unit, step))
    device_steps: list[Step] = []
    jobs: list[LinkJob] = []
    for index, members in enumerate(parts.values()):
        extension, objects = members[0][0].extension, [step for _, step in members]
        own = device_links(plan, extension, objects)
        device_steps += own
        with_torch = any(unit.source.torch for unit, _ in members)
        jobs.append((extension, [*objects, *own], f"{OBJECTS}/extension{index}.so", with_torch))
    return device_steps, jobs
