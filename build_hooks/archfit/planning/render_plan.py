"""Defines the part of a plan that rendering needs, which has no compiler and no toolkit path."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from archfit.config.conditions import ConditionContext
from archfit.config.declarations import Extension, Source, suffix_of
from archfit.config.lock import Tuning
from archfit.config.options import check_option
from archfit.config.project import Project
from archfit.gpu.targets import Target, join, parse_target
from archfit.planning.decision import Decision
from archfit.planning.inputs import Inputs
from archfit.probes.torch import Torch
from archfit.support.errors import ArchfitError


@dataclass(frozen=True)
class RenderPlan:
    project: Project  # its extensions already include the groups of flags that apply
    options: Mapping[str, Any]
    torch: Torch | None
    targets: tuple[Target, ...]  # empty without CUDA
    tuning: Tuning  # tables from the tuner or the lock; a tunable without one uses its defaults
    notices: tuple[str, ...]
    expected_toolkit: str | None  # the version that is installed, or else would be fetched

    @property
    def cuda(self) -> bool:
        return bool(self.targets)

    @property
    def toolkit_version(self) -> str | None:
        """None, since no toolkit is chosen yet: assume only what holds for every release."""
        return None

    def targets_of(self, extension: Extension, source: Source) -> tuple[Target, ...]:
        if extension.has_complete_flags:
            return tuple(parse_target(a, source.path) for a in source.archs) or extension.targets
        select = self.project.config.select
        return select(source.archs, select(extension.archs, self.targets))

    @property
    def condition_context(self) -> ConditionContext:
        torch = self.torch.version if self.torch else None
        return ConditionContext(self.options, self.cuda, self.expected_toolkit, torch)

    def why_left_out(self, extension: Extension, source: Source) -> str | None:
        why_not = self.condition_context.why_not
        if reason := why_not(extension.when) or why_not(source.when):
            return reason
        needs_target = extension.archs or source.archs or suffix_of(source.path) == ".cu"
        if not needs_target or self.targets_of(extension, source):
            return None
        if not self.cuda:
            return why_not({"cuda": True})
        fits_extension = self.project.config.select(extension.archs, self.targets)
        archs = source.archs if fits_extension else extension.archs
        return f"it is for {' or '.join(archs)}, not for {join(self.targets)}"

    def built_sources(self) -> list[tuple[Extension, Source]]:
        return [
            (extension, source)
            for extension in self.project.config.extensions
            for source in extension.sources
            if not self.why_left_out(extension, source)
        ]

    def active_tunables(self) -> list[str]:
        """Returns the tunables that this build uses.

        It omits those whose sources are all left out, and GPU tunables in a build without CUDA.
        """
        config = self.project.config
        listed = {source.for_each for e in config.extensions for source in e.sources}
        built = {source.for_each for _, source in self.built_sources()}
        return [
            name
            for name, tunable in config.tunables.items()
            if (name in built or name not in listed) and (self.cuda or not tunable.on_gpu)
        ]


def choose_options(inputs: Inputs) -> Decision[dict[str, Any]]:
    """Takes each option from the settings, else from the lock, else from its default."""
    declared = inputs.project.config.options
    locked, notices = {}, []
    for name, value in (inputs.lock.options if inputs.lock else {}).items():
        try:
            if name not in declared:
                raise ArchfitError(
                    f"the lock sets the option {name!r}, which {inputs.project.name} does not have",
                    "use this project's lock, or bring this one up to date: archfit lock --update",
                )
            check_option(name, declared[name], value)
        except ArchfitError as error:
            if not inputs.rewrites_lock:
                raise
            notices.append(f"dropped from the lock: {error.problem}")
            continue
        locked[name] = value
        if inputs.settings.options.get(name, value) != value:
            notices.append(f"the option {name} overrides the lock's value, {value!r}")
    defaults = {name: option.default for name, option in declared.items()}
    return Decision({**defaults, **locked, **inputs.settings.options}, notices=tuple(notices))
