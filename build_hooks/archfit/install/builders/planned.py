"""Builds a package that runs its own build system, with the planned tools and for the targets."""

import contextlib
import json
import re
import shutil
import time
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from importlib.metadata import Distribution
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_name

from archfit.check.installed import RECORD_IN_DIST_INFO, files_of, requirements_of
from archfit.compiling.repairs.catalogue import SCRIPT, advice_for, repairs_for
from archfit.compiling.step import Outcome, Step
from archfit.compiling.verify.dependencies import SHARED_LIBRARY
from archfit.config.project import Project
from archfit.config.submodules import empty_submodules_for, not_checked_out
from archfit.gpu.targets import normalize_targets
from archfit.install.builders.compile_server import CompileServer, open_compile_server
from archfit.install.builders.complete_toolkit import complete_toolkit
from archfit.install.builders.own_binaries import Binaries, check_binaries, libraries_of
from archfit.install.builders.plain import Builder
from archfit.install.builders.variables import (
    ARCH_LIST,
    arch_list_of,
    for_jobs,
    for_libraries,
    unset_switches,
    with_all_tools,
    with_toolkit,
)
from archfit.install.channel import NO_LIMIT
from archfit.packaging_.wheel_file import normalize_wheel
from archfit.planning.plan import Plan
from archfit.rendering.record import common_record_fields
from archfit.support.console import say
from archfit.support.errors import ArchfitError
from archfit.support.release import VERSION

_SOMETHING_IS_ABSENT = re.compile(
    r"No such file|not (found|exist|contain)|missing|annot find|submodule"
)
_WHEELS_OF_TOOLS = {"cmake": "cmake", "make": "ninja"}


class _BuilderWithPlan(Builder):
    @cached_property
    def plan(self) -> Plan:
        # In a package that does not use torch, CUDA is usually optional.
        uses_torch = self.original.uses_torch
        return self.node.plan(self.original.has_cuda_sources and uses_torch, needs_torch=uses_torch)

    @cached_property
    def complete_toolkit_plan(self) -> Plan:
        """Returns the plan, with its toolkit in the layout of NVIDIA's installer."""
        return replace(self.plan, toolkit=complete_toolkit(self.plan, self.node.scratch))

    def with_all_tools(self) -> dict[str, str]:
        """Returns the environment for a build that runs the compilers itself."""
        plan, complete = self.plan, self.complete_toolkit_plan.toolkit
        variables = with_all_tools(self.node.environ, self.complete_toolkit_plan)
        if plan.toolkit and complete and complete != plan.toolkit:
            folders = (
                *(plan.torch.nvidia_library_dirs if plan.torch else ()),
                *plan.toolkit.library_dirs,
            )
            lasting = (folder for folder in folders if not folder.is_relative_to(self.node.scratch))
            variables |= for_libraries(variables, complete.library_dirs[0], lasting)
        return variables


class AsIsBuilder(_BuilderWithPlan):
    """Names the planned tools and targets in variables, and lets the package build itself."""

    sees_torch = True

    def variables(self) -> dict[str, str]:
        node, tree = self.node, self.original
        if node.asked_targets.value and tree.may_compile and (tree.uses_torch or tree.may_use_cuda):
            try:
                return self.with_all_tools()
            except ArchfitError:  # The package may download its binaries, and need no tools.
                if node.settings.origin("cuda-home") == "cuda-home":
                    raise
        given = for_jobs(node.settings.jobs) if node.settings.jobs else {}
        given |= (
            {ARCH_LIST: arch_list_of(node.asked_targets.value)} if node.asked_targets.value else {}
        )
        return super().variables() | given


class PlannedBuilder(_BuilderWithPlan):
    """Runs CMake's compiles through archfit, and checks the binaries whatever built them."""

    is_machine_specific = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.sees_torch = self.original.uses_torch
        self.runs_compilers = True  # the package's build runs them, directly or through CMake
        self.repairs: set[str] = set()
        self._compile_server: CompileServer | None = None
        self._release, self._said, self._dependencies = "", set[str](), set[str]()

    @property
    def build_dir(self) -> Path:
        return (
            (self.plan.settings.build_dir or self.logs) / "archfit" / canonicalize_name(self.name)
        )

    def say_once(self, notice: str) -> None:
        if notice not in self._said:
            self._said.add(notice)
            say(f"{self.name}: {notice}")

    def _lacks(self, program: str) -> bool:
        return not shutil.which(program, path=self.node.environ.get("PATH"))

    def variables(self) -> dict[str, str]:
        if not self.runs_compilers:
            return with_toolkit(self.node.environ, self.plan)
        return ({"CMAKE_GENERATOR": "Ninja"} if self._lacks("make") else {}) | self.with_all_tools()

    def empty_submodules(self) -> list[ArchfitError]:
        root = self.original.root
        return [not_checked_out(root, submodule) for submodule in empty_submodules_for(root)]

    def metadata(self, directory: Path) -> str | None:
        self._release = super().metadata(directory) or ""
        needed = requirements_of(Distribution.at(directory / self._release))
        self._dependencies = {str(canonicalize_name(each.name)) for each in needed} - {"torch"}
        if self.node.pip.options.dry_run and (self.runs_compilers or self.missing):
            self.missing += self.empty_submodules()
        return self._release or None

    def dependency_files(self) -> tuple[Path, ...]:
        """Returns the binary wheels and installed libraries of the package's dependencies."""
        pending, installed = self.node.pending_wheels, self.node.installed()
        wheels = [pending[name] for name in sorted(self._dependencies & pending.keys())]
        present = (installed[name] for name in sorted(self._dependencies & installed.keys()))
        return (
            *(wheel for wheel in wheels if not wheel.name.endswith("-none-any.whl")),
            *(file for each in present for file in files_of(each, SHARED_LIBRARY)),
        )

    def recovers_from(self, printed: str) -> bool:
        """Applies known repairs after a failed hook, and returns whether any was new.

        They change the script's environment, or the sources if a link that CMake ran has failed.
        """
        cures = repairs_for(SCRIPT, printed) if self.plan.settings.repairs else []
        new = [cure for cure in cures if cure.name not in self.repairs]
        for cure in new:
            say(f"repairing the build of {self.name} with {cure.name}: {cure.cause}")
            self.repairs.add(cure.name)
            self.environment.require(cure.requires, self.name)
            self.node = self.node.changed(cure.variables) if cure.variables else self.node
        if (
            self._compile_server
            and self._compile_server.sources
            and not self._compile_server.failure
        ):
            link = Outcome(Step(self.name, "link", (), (), (), ""), 1, printed)
            return self._compile_server.runner.repair_tracker.learn(link) or bool(new)
        return bool(new)

    def compile_failure(self, printed: str) -> ArchfitError | None:
        """Returns the error of a compile that archfit ran, if that is what ended the build."""
        return self._compile_server.failure if self._compile_server else None

    def failure(self, status: int | None, printed: str, log: Path) -> ArchfitError:
        if not (error := self.compile_failure(printed)):
            error, is_on = super().failure(status, printed, log), self.plan.settings.repairs
            advice = (advice_for(kind, printed, is_on) for kind in (SCRIPT, "link", "cuda"))
            error.fix = next(filter(None, advice), error.fix)
        # The build may not need an empty submodule, so mention one only if a file is missing.
        if _SOMETHING_IS_ABSENT.search(error.problem):
            causes = (f"{cause.problem}: {cause.fix}" for cause in self.empty_submodules())
            error.fix = "\n  and: ".join(filter(None, [*causes, error.fix]))
        return error

    def running(self) -> contextlib.AbstractContextManager[Mapping[str, str]]:
        return (
            self._compile_server.serving(self.node.new_folder())
            if self._compile_server
            else super().running()
        )

    @contextlib.contextmanager
    def _intercepting_cmake(self) -> Iterator[None]:
        self.time_limit = NO_LIMIT  # The script's run includes the compiles.
        if self.original.has_cmake_files:
            wheels = [wheel for tool, wheel in _WHEELS_OF_TOOLS.items() if self._lacks(tool)]
            self.environment.require(wheels, self.name)
        project = Project(self.node.new_folder(), self.name)
        plan = replace(
            self.complete_toolkit_plan, project=project, build_dir=self.build_dir / "cmake"
        )
        folders = {"source": self.tree.root, "tools": self.environment.folder}
        with (
            self.keeping_logs(),
            open_compile_server(plan, self._release, folders) as self._compile_server,
        ):
            yield
        self.repairs |= self._compile_server.repairs

    def linked_by_archfit(self) -> Binaries:
        """Returns the binaries that archfit linked, as opposed to the package's build system."""
        return Binaries()

    def build(self) -> Path:
        started, own = time.time(), Binaries()
        with self._intercepting_cmake() if self.runs_compilers else contextlib.nullcontext():
            wheel = super().build()
        if self.runs_compilers:
            folder, checkout = self.node.new_folder(), self.tree.root if self.editable else None
            plan = replace(self.plan, dependency_files=self.dependency_files())
            own = check_binaries(
                plan, libraries_of(wheel, folder, checkout, started), folder, self.name, started
            )
        ours = self.linked_by_archfit()
        if not (targets := normalize_targets([*ours.targets, *own.targets])):
            self.warn_of_no_kernels()
        record = {
            "archfit": VERSION,
            **common_record_fields(self.plan, targets),
            **({} if ours.use_torch or own.use_torch else {"torch": None}),
            "lacks_kernels": self.original.has_cuda_sources and not self.plan.cuda,
            "binaries": own.digests | ours.digests,
            "repairs": sorted(self.repairs),
        }
        text = json.dumps(record, indent=1, sort_keys=True).encode()
        # Compressing a large binary takes many seconds, and an install unpacks it at once.
        is_kept = bool(self.node.pip.options.wheel_dir)
        normalize_wheel(wheel, {RECORD_IN_DIST_INFO: text} if record["binaries"] else {}, is_kept)
        return wheel

    def warn_of_no_kernels(self) -> None:
        if self.original.has_kernel_sources and self.plan.cuda:
            self.say_once("warning: it has CUDA sources, but its build compiles none of them")
            if unset := unset_switches(self.variables_read, self.node.environ):
                self.say_once(f"its script read these variables, which are not set: {unset}")
