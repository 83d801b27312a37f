"""What a plan is made from."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from archfit.config.loading import load_project
from archfit.config.lock import Lock, read_lock
from archfit.config.project import Project
from archfit.config.settings import Given, Settings, resolve_settings
from archfit.probes.machine import Machine


@dataclass(frozen=True)
class Inputs:
    project: Project
    settings: Settings
    machine: Machine
    lock: Lock | None


def gather(
    project: Project | Path, given: Given, environ: Mapping[str, str] | None = None
) -> Inputs:
    environ = os.environ if environ is None else environ
    if not isinstance(project, Project):
        project = load_project(project)
    settings = resolve_settings(project, given, environ, Path.cwd())
    lock = read_lock(settings.lock) if settings.lock else None
    return Inputs(project, settings, Machine(settings, environ, project.root), lock)
