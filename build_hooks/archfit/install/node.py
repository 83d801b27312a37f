"""Describes the machine and environment of one `archfit install`, probing each part on demand."""

import contextlib
import copy
import os
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from importlib.metadata import Distribution
from pathlib import Path

from archfit.check.installed import distributions_in
from archfit.config.declarations import ANY_CUDA_EXTENSION, Config
from archfit.config.lock import Lock, read_lock
from archfit.config.project import Project
from archfit.config.settings import FIELDS, Given, Settings, resolve_settings
from archfit.gpu.targets import Target, normalize_targets
from archfit.install.build_environment import BuildEnvironment
from archfit.install.hook_process import HookProcesses
from archfit.install.pip_runner import Pip
from archfit.planning.choose_targets import choose_targets
from archfit.planning.choose_toolkit import best_installed
from archfit.planning.decision import Decision
from archfit.planning.inputs import Inputs
from archfit.planning.plan import Plan
from archfit.planning.planner import make_plan
from archfit.planning.requirements import build_requirements
from archfit.planning.summary import show_plan
from archfit.probes.environments import Environment, named_environment
from archfit.probes.machine import BuildTools, Machine
from archfit.store.stand_ins import STAND_INS
from archfit.support.console import say
from archfit.support.errors import ArchfitError
from archfit.support.processes import Lifeline, remove_when_cut


class MissingModuleError(ArchfitError):
    """Reports that a build script imports a module that is not installed."""

    def __init__(self, problem: str, fix: str, module: str) -> None:
        super().__init__(problem, fix)
        self.module = module


class _UserMachine(Machine):
    """Probes the machine for the user's interpreter, which may not be the one that runs archfit."""

    def __init__(self, settings: Settings, environ: Mapping[str, str], user: Environment) -> None:
        super().__init__(settings, environ, Project(Path.cwd()))
        self.environment, self.tools = user, BuildTools(user.abi, user.include, None)

    def add_site(self, folder: Path) -> None:
        """Adds a site-packages folder to those that are searched for toolkits."""
        if folder not in self._site_dirs:
            self._site_dirs.append(folder)
            vars(self).pop("toolkits", None)


class Node:
    """Holds what the builds of one command share: the settings, the machine, pip and the plans."""

    def __init__(
        self, settings: Settings, environ: Mapping[str, str], scratch: Path, given: Given
    ) -> None:
        """`given` holds the settings from the command line, which no variable overrides."""
        self._given = given
        self.settings, self.environ, self.scratch = settings, dict(environ), scratch
        self.user = named_environment(settings.python or sys.executable, self.environ)
        if self.user.version < (3, 10):
            raise ArchfitError(f"{self.user.python} is older than Python 3.10", "use a newer one")
        self.machine = _UserMachine(settings, environ, self.user)
        self.lock = read_lock(settings.lock) if settings.lock else None
        self.pip = Pip(self.user, bool(settings.python), scratch)
        self.hooks = HookProcesses()
        self._plans: dict[tuple[bool, bool], Plan] = {}
        # These are the prebuilt wheels that pip is about to install, by package name.
        self.pending_wheels: dict[str, Path] = {}
        self._fetched: dict[tuple[str, ...], Path] = {}

    def changed(self, variables: Mapping[str, str], **settings: str) -> "Node":
        """Returns a copy of this node with these variables and settings."""
        origins = {key: key for key, field in FIELDS.items() if field.name in settings}
        other = copy.copy(self)
        other.settings = replace(self.settings, origins={**self.settings.origins, **origins})
        other.settings = replace(other.settings, **settings)  # type: ignore[arg-type]
        other.environ, other._plans = {**self.environ, **variables}, {}
        other.machine = _UserMachine(other.settings, other.environ, self.user)
        for probed in ("inputs", "asked_targets"):
            vars(other).pop(probed, None)
        return other

    def with_variables(self, variables: Mapping[str, str]) -> "Node":
        """Returns a newly probed node, as if the command had been run with these variables too."""
        environ = {**self.environ, **variables}
        settings = resolve_settings(Project(Path.cwd()), self._given, environ, Path.cwd())
        other = Node(
            replace(settings, python=self.settings.python), environ, self.scratch, self._given
        )
        other.pip, other._fetched = self.pip.for_environment(other.user), self._fetched
        other.pending_wheels, other.hooks = self.pending_wheels, self.hooks
        return other

    def installed(self) -> dict[str, Distribution]:
        return distributions_in(*self.user.path)

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch))

    @cached_property
    def _common_lock(self) -> Lock | None:
        """Returns the lock without its CUTLASS, options and tuning, which belong to one project."""
        if self.lock is None:
            return None
        here = self.machine.torch.identity if self.machine.torch else None
        return replace(
            self.lock, torch=self.lock.torch or here, cutlass=None, options={}, tuning={}
        )

    @cached_property
    def inputs(self) -> Inputs:
        """Returns the planner's inputs for a placeholder project that stands for every package."""
        config = Config(torch="", extensions=(ANY_CUDA_EXTENSION,))
        project = Project(self.scratch, "these packages", config)
        return Inputs(project, self.settings, self.machine, self._common_lock)

    @cached_property
    def asked_targets(self) -> Decision[tuple[Target, ...]]:
        """Returns the targets that the settings, the lock or the GPUs name. It needs no toolkit."""
        settings, lock = self.settings, self.lock
        if settings.cuda == "off" or (lock and not lock.targets):
            return Decision(())
        if not (settings.archs or lock or self.machine.driver.gpus):
            return Decision(())
        says_all = "all" in (settings.archs or "").lower()
        toolkit = best_installed(self.inputs, self.machine.torch) if says_all else None
        return choose_targets(self.inputs, toolkit)

    @property
    def asked_gpus(self) -> tuple[Target, ...]:
        return normalize_targets(target.plain for target in self.asked_targets.value)

    def require_torch(self) -> None:
        if self.machine.torch is None:
            raise MissingModuleError(
                f"it is built against torch, and {self.user.python} has none",
                "add torch to this command, or name the environment with --python",
                "torch",
            )

    def plan(
        self, has_cuda_sources: bool, announces: bool = True, needs_torch: bool = True
    ) -> Plan:
        """Returns the plan for a package, after fetching a toolkit if one is needed.

        A package with no CUDA source needs no target. One that does not need torch still gets a
        toolkit and libraries that match the installed torch, if that has CUDA.
        """
        if needs_torch:
            self.require_torch()
        may_use_cuda = (
            has_cuda_sources or bool(self.asked_targets.value) or self.settings.cuda == "on"
        )
        with_torch = needs_torch or bool(self.machine.torch and self.machine.torch.cuda)
        if (key := (may_use_cuda, with_torch)) not in self._plans:
            extensions = (ANY_CUDA_EXTENSION,) if may_use_cuda else ()
            config = Config(torch="" if with_torch else None, extensions=extensions)
            inputs = replace(self.inputs, project=replace(self.inputs.project, config=config))
            if self.asked_targets.value and (wheels := build_requirements(inputs)):
                self.machine.compiler  # noqa: B018 - without one, fail before the download
                self.fetch_toolkit(wheels)
            self._plans[key] = make_plan(inputs)
            if announces and STAND_INS not in self.environ:
                show_plan(self._plans[key])
        return self._plans[key]

    def fetch_toolkit(self, wheels: Sequence[str]) -> Path:
        """Installs NVIDIA's toolkit wheels, and returns the toolkit's root.

        They get an isolated environment, because pip would skip those that torch has installed.
        """
        if tuple(wheels) not in self._fetched:
            say(f"fetching a CUDA toolkit: {' '.join(wheels)}")
            environment = BuildEnvironment(self.new_folder(), self.user, self.pip, False)
            environment.require(wheels, "the compiler", takes_any_wheel=True)
            self._fetched[tuple(wheels)] = environment.site
        self.machine.add_site(site := self._fetched[tuple(wheels)])
        return next(site.glob("nvidia/cu[0-9]*"))


@contextlib.contextmanager
def open_node(
    given: Given, environ: Mapping[str, str] = os.environ, with_lock: bool = True
) -> Iterator[Node]:
    """Yields a node whose scratch folder is removed at the end, even if archfit is killed."""
    known = {key: value for key, value in given.items() if key in FIELDS}
    settings = resolve_settings(Project(Path.cwd()), known, environ, Path.cwd())
    settings = settings if with_lock else replace(settings, lock=None)
    scratch = Path(tempfile.mkdtemp(prefix="archfit-")).resolve()
    with Lifeline() as lifeline, remove_when_cut(scratch, lifeline):
        try:
            node = Node(settings, environ, scratch, known)
            with contextlib.closing(node.hooks):
                yield node
        finally:
            lifeline.cut()
