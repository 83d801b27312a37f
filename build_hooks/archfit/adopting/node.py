"""The machine and environment of one `archfit install`. Each part is probed when first needed.

A node that finds every wheel in the store never asks for a plan, and so needs no compiler.
"""

import contextlib
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from archfit.adopting.build_environment import BuildEnvironment
from archfit.adopting.interpreter import Interpreter, find_interpreter
from archfit.adopting.pip_runner import Pip
from archfit.config.declarations import Config, Extension
from archfit.config.lock import Lock, read_lock
from archfit.config.project import Project
from archfit.config.settings import Settings
from archfit.gpu.targets import Target
from archfit.planning.choose_targets import choose_targets
from archfit.planning.choose_toolkit import best_installed, choose_toolkit
from archfit.planning.decision import Decision
from archfit.planning.inputs import Inputs
from archfit.planning.plan import Plan
from archfit.planning.planner import make_plan
from archfit.planning.requirements import build_requirements
from archfit.planning.summary import announce
from archfit.probes.compiler import named_for_nvcc
from archfit.probes.environments import Environment
from archfit.probes.machine import BuildTools, Machine
from archfit.support.console import say
from archfit.support.errors import ArchfitError

_SEARCH_PATHS = ("CPATH", "CPLUS_INCLUDE_PATH", "C_INCLUDE_PATH", "LIBRARY_PATH")
# Stands for every package: one plan serves them all.
_ANY_PACKAGE = Config(torch="", extensions=(Extension("any", (), libraries=("cudart",)),))


class _MachineOf(Machine):
    """The interpreter may be another Python than archfit's own."""

    def __init__(
        self, settings: Settings, environ: Mapping[str, str], interpreter: Interpreter
    ) -> None:
        super().__init__(settings, environ, Project(Path.cwd()))
        python = interpreter.executable
        self.environment = Environment(
            python, environ, python, interpreter.torch, interpreter.abi, interpreter.prefix
        )
        self.tools = BuildTools(interpreter.abi, interpreter.include, None)

    def add_site(self, folder: Path) -> None:
        self._site_dirs.append(folder)
        vars(self).pop("toolkits", None)


class Node:
    def __init__(
        self,
        settings: Settings,
        environ: Mapping[str, str],
        scratch: Path,
        index_options: Sequence[str] = (),
    ) -> None:
        self.settings, self.environ, self.scratch = settings, dict(environ), scratch
        self.interpreter = find_interpreter(settings.python, environ)
        self.machine = _MachineOf(settings, environ, self.interpreter)
        self.lock = read_lock(settings.lock) if settings.lock else None
        self.pip = Pip(self.interpreter, environ, index_options, scratch)
        self._plans: dict[bool, Plan] = {}
        self._fetched: dict[tuple[str, ...], Path] = {}

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch))

    @cached_property
    def _common_lock(self) -> Lock | None:
        """What a lock fixes for every package: its options and tuning belong to one project."""
        if self.lock is None:
            return None
        here = self.machine.torch.identity if self.machine.torch else None
        return replace(
            self.lock, torch=self.lock.torch or here, cutlass=None, options={}, tuning={}
        )

    @cached_property
    def _inputs(self) -> Inputs:
        project = Project(self.scratch, "these packages", _ANY_PACKAGE)
        return Inputs(project, self.settings, self.machine, self._common_lock)

    @cached_property
    def asked(self) -> Decision[tuple[Target, ...]]:
        """The targets that the settings or the GPUs name, if any do. It needs no toolkit."""
        settings, lock = self.settings, self.lock
        if settings.cuda == "off" or (lock and not lock.targets):
            return Decision(())
        if not (settings.archs or lock or self.machine.driver.gpus):
            return Decision(())
        says_all = "all" in (settings.archs or "").lower()
        toolkit = best_installed(self._inputs, self.machine.torch) if says_all else None
        return choose_targets(self._inputs, toolkit)

    def require_torch(self) -> None:
        if self.machine.torch is None:
            raise ArchfitError(
                f"it is built against torch, and {self.interpreter.executable} has none",
                "install torch first (pip install torch), or name the environment with --python",
            )

    def plan(self, has_cuda_sources: bool, announces: bool = True) -> Plan:
        """A package with no CUDA source can do without a target."""
        self.require_torch()
        may_use_cuda = has_cuda_sources or bool(self.asked.value) or self.settings.cuda == "on"
        if may_use_cuda not in self._plans:
            inputs = self._inputs
            if not may_use_cuda:
                project = replace(inputs.project, config=Config(torch=""))
                inputs = replace(inputs, project=project)
            elif self.asked.value and (wheels := build_requirements(inputs)):
                self.machine.compiler  # noqa: B018 - without one, fail before the download
                self.fetch_toolkit(wheels)
            self._plans[may_use_cuda] = make_plan(inputs)
            if announces:
                announce(self._plans[may_use_cuda])
        return self._plans[may_use_cuda]

    def fetch_toolkit(self, wheels: Sequence[str]) -> Path:
        """Its root. It gets an environment of its own: beside torch, pip would leave parts out."""
        if tuple(wheels) not in self._fetched:
            say(f"fetching a CUDA toolkit: {' '.join(wheels)}")
            environment = BuildEnvironment(self.new_folder(), self.interpreter, self.pip, False)
            environment.require(wheels, "the compiler")
            self.machine.add_site(environment.site)
            self._fetched[tuple(wheels)] = next(environment.site.glob("nvidia/cu[0-9]*"))
        return self._fetched[tuple(wheels)]

    def named_toolchain(self) -> dict[str, str]:
        """The parts that this node insists on. One that it lacks, it cannot insist on."""
        named = {name: self.environ[name] for name in _SEARCH_PATHS if self.environ.get(name)}
        if self.lock and self.lock.toolkit:
            named["toolkit"] = self.lock.toolkit
        elif self.settings.cuda_home:
            with contextlib.suppress(ArchfitError):
                if toolkit := choose_toolkit(self._inputs, self.machine.torch).value:
                    named["toolkit"] = toolkit.version
        with contextlib.suppress(ArchfitError):
            if self.environ.get("CXX", "").strip():
                named["compiler"] = self.machine.compiler.version
        with contextlib.suppress(ArchfitError):
            for_nvcc = named_for_nvcc(self.environ, self._inputs.project)
            if for_nvcc and for_nvcc[0] != "CXX":
                named["nvcc's host compiler"] = self.machine.cuda_host_compiler.version
        return named
