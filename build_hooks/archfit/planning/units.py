"""Lists the files that a build renders and compiles."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

from archfit.config.declarations import Extension, Source, suffix_of
from archfit.config.flag_groups import with_flags_of
from archfit.config.validation import COMPILED_SUFFIXES
from archfit.gpu.targets import Target
from archfit.planning.candidates import Candidate, TunableOnTarget, in_groups
from archfit.planning.dispatch import tables_of
from archfit.planning.render_plan import RenderPlan
from archfit.support.files import digest_of

CUTLASS_GB = 5.6  # the memory to compile a source with CUTLASS's Hopper kernels
WITH_TORCH_AND_CUDA_GB = 3.3


@dataclass(frozen=True)
class Unit:
    """One file to compile, or one header to render. A for-each template gives several."""

    extension: Extension  # with this source's own flags
    source: Source
    targets: tuple[Target, ...]
    tag: str = ""  # tells apart the files of one for-each template
    context: Mapping[str, Any] = field(default_factory=dict)  # template variables of this file only

    @property
    def suffix(self) -> str:
        return suffix_of(self.source.path)

    @property
    def is_compiled(self) -> bool:
        return self.suffix in COMPILED_SUFFIXES

    @property
    def name(self) -> str:
        """The unit's path in the project or, for a template, the rendered file's name."""
        if not self.source.is_template:
            return self.source.path
        stem = PurePath(self.source.path.removesuffix(".j2")).stem
        return f"{stem}{'.' + self.tag if self.tag else ''}{self.suffix}"


def candidate_unit(
    extension: Extension, source: Source, on_target: TunableOnTarget, group: Sequence[Candidate]
) -> Unit:
    tag = group[0].symbol
    if len(group) > 1:
        tag = f"{tag.rpartition('_')[0]}_{digest_of(*(c.symbol for c in group))[:10]}"
    context = {"tunable": on_target.name, "target": on_target.target, "candidates": group}
    return Unit(extension, source, group[0].archs, tag, context)


def _expand(render_plan: RenderPlan, extension: Extension, source: Source) -> Iterator[Unit]:
    targets, name = render_plan.targets_of(extension, source), source.for_each
    if name is None:
        yield Unit(extension, source, targets)
    elif name in render_plan.options:
        entries = list({digest_of(entry): entry for entry in render_plan.options[name]}.values())
        size = source.group or 1
        for items in (entries[i : i + size] for i in range(0, len(entries), size)):
            context = {"items": items, **({} if source.group else {"item": items[0]})}
            yield Unit(extension, source, targets, digest_of(items)[:10], context)
    else:
        for _, same_target in itertools.groupby(
            tables_of(render_plan, name), lambda t: t.on_target.key
        ):
            tables = list(same_target)
            on_target = tables[0].on_target
            if on_target.target and not any(on_target.target == target.plain for target in targets):
                continue
            winners = (candidate for table in tables for candidate in table.candidates)
            for group in in_groups(winners, source.group or on_target.tunable.group):
                yield candidate_unit(extension, source, on_target, group)


def units_of(render_plan: RenderPlan) -> list[Unit]:
    """Returns the build's units. An entry that two lists give to one template is compiled once."""
    units = {
        (extension.name, source.path, unit.tag): unit
        for extension, source in render_plan.built_sources()
        for unit in _expand(render_plan, with_flags_of(source, extension), source)
    }
    return list(units.values())


def rendered_headers(render_plan: RenderPlan) -> list[Unit]:
    return [unit for unit in units_of(render_plan) if not unit.is_compiled]


def memory_of(render_plan: RenderPlan, unit: Unit, is_lean: bool) -> float:
    """Returns the GB that compiling a unit takes: as declared, or else typical of its kind."""
    if unit.source.memory:
        return unit.source.memory
    with_torch = bool(render_plan.torch) and unit.source.torch
    if unit.suffix != ".cu":
        return (1.1 if is_lean else 1.8) if with_torch else 0.5
    if render_plan.project.config.cutlass is not None and any(t.number >= 90 for t in unit.targets):
        return CUTLASS_GB
    return (1.6 if is_lean else WITH_TORCH_AND_CUDA_GB) if with_torch else 1.0
