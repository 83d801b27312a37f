"""Gathers the inputs of a plan: the project, the settings, the machine and the lock."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, replace
from pathlib import Path

from archfit.config.loading import load_project
from archfit.config.lock import Lock, read_lock
from archfit.config.project import Project
from archfit.config.settings import PYPROJECT, Given, Settings, resolve_settings
from archfit.probes.machine import Machine
from archfit.support.errors import ArchfitError


@dataclass(frozen=True)
class Inputs:
    project: Project
    settings: Settings
    machine: Machine
    lock: Lock | None
    rewrites_lock: bool = False  # if true, the lock is only a starting point


# While a setup.py runs, `archfit.facts()` finds the user's settings, environment and cwd here.
ACTIVE_SETTINGS: ContextVar[tuple[Given, Mapping[str, str], Path]] = ContextVar("settings")


@contextlib.contextmanager
def active_settings(given: Given, environ: Mapping[str, str]) -> Iterator[None]:
    """Makes these settings visible to `archfit.facts()` for the duration of the block."""
    token = ACTIVE_SETTINGS.set((given, environ, Path.cwd()))
    try:
        yield
    finally:
        ACTIVE_SETTINGS.reset(token)


def gather_inputs(
    project: Project | Path,
    given: Given,
    environ: Mapping[str, str] | None = None,
    with_lock: bool = True,
) -> Inputs:
    environ = os.environ if environ is None else environ
    if not isinstance(project, Project):
        with active_settings(given, environ):
            project = load_project(project)
    settings = resolve_settings(project, given, environ, Path.cwd())
    lock = read_lock(settings.lock) if settings.lock and with_lock else None
    return Inputs(project, settings, Machine(settings, environ, project), lock)


def to_rewrite_lock(inputs: Inputs, out: Path | None = None, force: bool = False) -> Inputs:
    """Returns the inputs for a command that writes a lock to `out`, starting from the named lock.

    The named lock may be missing if it is `out` itself, or if pyproject.toml names it. If it is
    `out`, `force` also lets it be damaged.
    """
    path, lock = inputs.settings.lock, None
    is_output = path is not None and out is not None and path == out.resolve()
    may_be_absent = is_output or inputs.settings.origin("lock") == PYPROJECT
    if path and (path.exists() or not may_be_absent):
        with contextlib.suppress(*([ArchfitError] if is_output and force else [])):
            lock = read_lock(path)
    return replace(inputs, lock=lock, rewrites_lock=True)
