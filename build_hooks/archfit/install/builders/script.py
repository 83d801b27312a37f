"""Builds another project's setup.py: the script decides what to compile, and archfit compiles."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from archfit.build import carry_out
from archfit.compiling.read_ahead import read_ahead
from archfit.compiling.repairs.tracker import repair_names
from archfit.compiling.runner import open_runner
from archfit.compiling.verify.needs import missing_needs
from archfit.config.declarations import Config, Extension
from archfit.config.project import Project
from archfit.gpu.hardware import hardware_of
from archfit.gpu.targets import Target, normalize_targets
from archfit.install.build_environment import parse_requirement
from archfit.install.builders.extensions import CapturedExtension, stable_names, to_extension
from archfit.install.builders.own_binaries import Binaries
from archfit.install.builders.planned import PlannedBuilder
from archfit.install.builders.review import ExtensionReview
from archfit.install.builders.variables import ARCH_LIST
from archfit.install.channel import TimeLimit, Topics
from archfit.planning.plan import Plan
from archfit.planning.planner import raised_standards, with_project
from archfit.planning.submodules import check_submodules
from archfit.store.stand_ins import STAND_INS
from archfit.support.errors import ArchfitError
from archfit.support.files import digest_bytes, write_atomically

_FAILED = "archfit could not build"


def device_of(target: Target) -> dict[str, Any]:
    """Returns the properties that torch should report for a GPU of this target."""
    return {
        "name": f"NVIDIA GPU of compute capability {target.plain}",
        "major": target.major,
        "minor": target.minor,
        "warp_size": 32,
        "shared_memory_per_block_optin": hardware_of(target).max_shared_memory,
    }


class ScriptBuilder(PlannedBuilder):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # `_distribution` may set this once the extensions are known.
        self.runs_compilers = self.original.script_runs_cmake
        self.sees_torch = True
        self.time_limit = TimeLimit(self.node.settings.script_timeout)
        self._digests: dict[str, str] = {}  # each binary's hash, by extension name
        self._failures: dict[str, ArchfitError] = {}  # by extension name

    @cached_property
    def _review(self) -> ExtensionReview:
        return ExtensionReview(self.name, self.plan, self.say_once)

    def prepare(self) -> None:
        if not (self.plan.cuda or self.original.has_cuda_sources or self.node.asked_targets.value):
            self.say_once("its setup.py sees no GPU; if it can use one, pass --archs")
        if not self.original.build_system.build_backend.startswith("setuptools."):
            super().prepare()  # setuptools' own backend asks through `_require` instead.

    def declared_requirements(self) -> list[str]:
        declared = list(self.original.build_system.requires)
        if b"pkg_resources" in self.original.setup_script:
            declared.append("setuptools<81")  # Later releases may lack pkg_resources.
        wanted = (r for r in map(parse_requirement, declared) if r.name.lower() == "setuptools")
        # setuptools 71 and later bundle wheel and packaging, which scripts import undeclared.
        is_recent = all(requirement.specifier.contains("75") for requirement in wanted)
        return [*declared, *(["setuptools>=71"] if is_recent else ["setuptools", "wheel"])]

    def planned_machine(self) -> dict[str, Any]:
        toolkit = (self.complete_toolkit_plan if self.runs_compilers else self.plan).toolkit
        targets = normalize_targets(target.plain for target in self.plan.targets)
        return {"cuda_home": toolkit and toolkit.root, "devices": list(map(device_of, targets))}

    def while_running(self, hook: str) -> None:
        is_build_next = hook.startswith("prepare_metadata") and not self.node.pip.options.dry_run
        if is_build_next and self.plan.jobs > 1 and not self.runs_compilers:
            self.node.hooks.start_ahead(self.launch({}))
            read_ahead(self.plan)

    def topics(self) -> Topics:
        return {
            "require": self._require,
            "distribution": self._distribution,
            "compile": self._dry_run_compile if self.node.pip.options.dry_run else self._compile,
        }

    def _require(self, requirements: list[str]) -> list[str]:
        """Installs a script's `setup_requires`. Returns the packages whose plugins may load."""
        self.environment.require(requirements, self.name)
        return self.environment.required_closure()

    def _distribution(self, **details: Any) -> bool:
        """Reviews the extensions that the script has declared.

        Returns True in a dry run that should also run `build_ext`, to find what a build would lack.
        """
        self._review.before_building(**details)
        self.runs_compilers |= self._review.runs_compilers
        can_inspect = not (self.runs_compilers or STAND_INS in self.node.environ)
        return bool(self.node.pip.options.dry_run and can_inspect)

    def metadata(self, directory: Path) -> str | None:
        name = super().metadata(directory)
        if not (self._review.has_kernels or self.runs_compilers):
            self.warn_of_no_kernels()
        return name

    def _plan_with(self, extensions: Sequence[Extension], environ: Mapping[str, str]) -> Plan:
        project = Project(self.tree.root, self.name, Config(torch="", extensions=tuple(extensions)))
        return replace(
            with_project(self.plan, project, environ),
            settings=replace(self.plan.settings, tune="off"),
            build_dir=self.build_dir,
            dependency_files=self.dependency_files(),
        )

    def _plan_for(self, extensions: list[dict[str, Any]], environ: Mapping[str, str]) -> Plan:
        captured = sorted(
            (CapturedExtension(**extension) for extension in extensions), key=lambda c: c.name
        )
        selections = {c.name: self._review.select(c, environ.get(ARCH_LIST, "")) for c in captured}
        self._review.compiled |= selections
        rename = stable_names(self.tree.root, self.folder)

        def plan_with(threads: int) -> Plan:
            adopted = [
                to_extension(c, selections[c.name], threads, rename, environ) for c in captured
            ]
            return self._plan_with(adopted, environ)

        cuda_sources = sum(len(extension.cuda_sources) for extension in captured)
        others = sum(len(extension.sources) for extension in captured) - cuda_sources
        plan = plan_with(threads=(plan_with(1).jobs - others) // max(cuda_sources, 1))
        for notice in raised_standards(plan):
            self.say_once(notice)
        return plan

    def _dry_run_compile(
        self, extensions: list[dict[str, Any]], environ: dict[str, str]
    ) -> dict[str, Any]:
        """Replaces `_compile` in a dry run: notes what is missing, and returns empty binaries."""
        plan, folder = self._plan_for(extensions, environ), self.node.new_folder()
        with open_runner(plan) as runner:
            self.missing += missing_needs(runner)
        for extension in extensions:
            (folder / extension["name"]).touch()
        return {"binaries": {path.name: path for path in folder.iterdir()}}

    def _compile(self, extensions: list[dict[str, Any]], environ: dict[str, str]) -> dict[str, Any]:
        """Compiles extensions for the script's process.

        Returns the path of each binary, or an error that is raised in the script, which may catch
        it.
        """
        plan, names = self._plan_for(extensions, environ), [each["name"] for each in extensions]
        try:
            with self.keeping_logs():
                self._require_inputs(plan)
                built = carry_out(plan)
        except ArchfitError as error:
            if STAND_INS in plan.environ:
                raise
            self._failures |= dict.fromkeys(names, error)
            self._last_failure = error
            return {"error": f"{_FAILED} {', '.join(names)}"}
        self.repairs.update(repair_names(built.repairs))
        folder = self.node.new_folder()
        for name, binary in built.binaries.items():
            write_atomically(folder / name, binary, 0o755)
            self._digests[name] = digest_bytes(binary)
        return {"binaries": {name: folder / name for name in built.binaries}}

    def _require_inputs(self, plan: Plan) -> None:
        """Raises before any compile if a source, header or library is missing.

        The search costs seconds for each source, so it runs only if a submodule is empty or a
        source file is absent.
        """
        sources = (plan.project.root / source.path for _, source in plan.built_sources())
        if check_submodules(plan) or not all(map(Path.is_file, sources)):
            with open_runner(plan) as runner:
                if missing := next(missing_needs(runner), None):
                    raise missing

    def compile_failure(self, printed: str) -> ArchfitError | None:
        is_uncaught = _FAILED in "".join(printed.splitlines()[-3:])
        return self._last_failure if is_uncaught else super().compile_failure(printed)

    def linked_by_archfit(self) -> Binaries:
        for name in sorted(self._failures.keys() - self._digests.keys()):
            del self._review.compiled[name]
            self.say_once(
                f"warning: {name} is LEFT OUT. It failed, and the package's script went on "
                f"without it: {self._failures[name]}"
            )
        if not (self._digests or self._failures or self.runs_compilers):
            self._review.require_nothing_declared()
            if self.plan.settings.wheel_store:
                # A node with no compiler learns from the store that there is nothing to compile.
                carry_out(self._plan_with((), self.variables()))
        return Binaries(self._digests, self._review.compiled_for(), bool(self._digests))
