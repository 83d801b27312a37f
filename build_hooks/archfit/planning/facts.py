"""Implements `archfit.facts()`, which tells a setup.py about the build without importing torch."""

import os
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from archfit.config.declarations import ANY_CUDA_EXTENSION
from archfit.config.loading import read_table
from archfit.config.lock import read_lock
from archfit.config.settings import resolve_settings
from archfit.gpu.targets import Target
from archfit.planning.choose_targets import choose_targets
from archfit.planning.choose_toolkit import choose_toolkit, expected_toolkit
from archfit.planning.choose_torch import choose_cuda, choose_torch
from archfit.planning.inputs import ACTIVE_SETTINGS, Inputs
from archfit.planning.render_plan import choose_options
from archfit.planning.views import target_views, toolkit_view, torch_view
from archfit.probes.machine import Machine
from archfit.probes.platform import LINUX, platform_of
from archfit.probes.toolkit import Toolkit
from archfit.probes.torch import Torch
from archfit.support.errors import ArchfitError


class Facts:
    """The build's platform, options, torch, toolkit and targets.

    Each attribute is decided as the build will decide it, and only when it is first read.
    """

    def __init__(self, inputs: Inputs) -> None:
        self._inputs = inputs

    @cached_property
    def platform(self) -> str:
        return platform_of(self._inputs.project, self._inputs.machine)

    @cached_property
    def options(self) -> dict[str, Any]:
        return choose_options(self._inputs).value

    @cached_property
    def torch(self) -> SimpleNamespace | None:
        return torch_view(self._torch) if self._torch else None

    @cached_property
    def cuda(self) -> bool:
        return choose_cuda(self._inputs, self._torch).value

    @cached_property
    def toolkit(self) -> SimpleNamespace | None:
        if not self.cuda:
            return None
        return toolkit_view(expected_toolkit(self._inputs, self._torch, self._toolkit))

    @cached_property
    def targets(self) -> list[SimpleNamespace]:
        return target_views(self._inputs.project.config, self._targets)

    @cached_property
    def archs(self) -> list[str]:
        return list(map(str, self._targets))

    @cached_property
    def _torch(self) -> Torch | None:
        if self.platform != LINUX:
            raise ArchfitError(
                f"on {self.platform}, archfit.facts() knows only the platform and the options",
                'ask for the others only if facts.platform == "linux"',
            )
        return choose_torch(self._inputs).value

    @cached_property
    def _toolkit(self) -> Toolkit | None:
        return choose_toolkit(self._inputs, self._torch).value

    @cached_property
    def _targets(self) -> tuple[Target, ...]:
        return choose_targets(self._inputs, self._toolkit).value if self.cuda else ()


def facts() -> Facts:
    """Returns the facts for the project in the current directory, where a setup.py runs."""
    given, environ, directory = ACTIVE_SETTINGS.get(({}, os.environ, Path.cwd()))
    project = read_table(Path.cwd())
    settings = resolve_settings(project, given, environ, directory)
    machine = Machine(settings, environ, project)
    # The script has not declared its extensions yet, so assume that one of them uses CUDA.
    config = replace(project.config, extensions=(ANY_CUDA_EXTENSION,))
    lock = read_lock(settings.lock) if settings.lock and settings.lock.exists() else None
    return Facts(Inputs(replace(project, config=config), settings, machine, lock))
