"""Builds another project's setup.py: the script decides what to compile, and archfit compiles."""

import json
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_name

from archfit.adopting.build_environment import parse_requirement
from archfit.adopting.extensions import (
    ARCH_LIST,
    Captured,
    arch_list_of,
    inputs_of,
    stable_names,
    to_extension,
)
from archfit.adopting.fitting_builder import FittingBuilder, Made
from archfit.adopting.records import RECORD_IN_DIST_INFO
from archfit.adopting.review import Review
from archfit.build import carry_out
from archfit.config.declarations import Config, Extension
from archfit.config.project import Project
from archfit.gpu.hardware import hardware_of
from archfit.gpu.targets import Target, tidy
from archfit.packaging_.wheel_file import normalize_wheel
from archfit.planning.plan import Plan
from archfit.planning.planner import raised_standards
from archfit.probes.machine import Machine
from archfit.support.files import write_atomically


def device_of(target: Target) -> dict[str, Any]:
    return {
        "name": f"NVIDIA GPU of compute capability {target.plain}",
        "major": target.major,
        "minor": target.minor,
        "warp_size": 32,
        "shared_memory_per_block_optin": hardware_of(target).max_shared_memory,
    }


class ScriptBuilder(FittingBuilder):
    @cached_property
    def plan(self) -> Plan:
        return self.node.plan(self.original.has_cuda_sources)

    @cached_property
    def _review(self) -> Review:
        return Review(self.name, self.plan, self.original.has_cuda_sources, bool(self.config))

    def prepare(self) -> None:
        self.made = Made(self.plan.targets)
        self.seconds = self.node.settings.script_timeout
        if not (self.plan.cuda or self.original.has_cuda_sources or self.node.asked.value):
            self._review.say_once("its setup.py sees no GPU; if it can use one, pass --archs")

    def declared_requirements(self) -> list[str]:
        declared = list(self.original.build_system.requires)
        if b"pkg_resources" in self.original.setup_script:
            declared.append("setuptools<81")  # the last that has it
        wanted = (r for r in map(parse_requirement, declared) if r.name.lower() == "setuptools")
        # From 71 on it brings wheel and packaging, which scripts import without saying so.
        is_recent = all(requirement.specifier.contains("75") for requirement in wanted)
        return [*declared, *(["setuptools>=71"] if is_recent else ["setuptools", "wheel"])]

    def variables(self) -> dict[str, str]:
        variables, toolkit = super().variables(), self.plan.toolkit
        if toolkit is None:
            unwanted = (ARCH_LIST, "CUDA_HOME", "CUDA_PATH", "FORCE_CUDA")
            return {name: value for name, value in variables.items() if name not in unwanted}
        return variables | {
            ARCH_LIST: arch_list_of(self.plan),
            "CUDA_HOME": str(toolkit.root),
            "CUDA_PATH": str(toolkit.root),
            "PATH": os.pathsep.join([str(toolkit.nvcc.parent), variables.get("PATH", os.defpath)]),
        }

    def planned_machine(self) -> dict[str, Any]:
        toolkit, targets = self.plan.toolkit, tidy(target.plain for target in self.plan.targets)
        return {"cuda_home": toolkit and toolkit.root, "devices": list(map(device_of, targets))}

    def topics(self) -> dict[str, Callable[..., object]]:
        return {
            "require": self._require,
            "distribution": self._review.before_building,
            "compile": self._compile,
        }

    def _require(self, requirements: list[str]) -> list[str]:
        self.environment.require(requirements, self.name)
        return self.environment.asked_for()

    def _plan_for(self, extensions: Sequence[Extension], environ: dict[str, str]) -> Plan:
        """A script may have changed the compiler or its flags in its own environment."""
        plan, root = self.plan, self.tree.root
        project = Project(root, self.name, Config(torch="", extensions=tuple(extensions)))
        machine = Machine(plan.settings, environ, project)
        return replace(
            plan,
            project=project,
            settings=replace(plan.settings, tune="off"),
            compiler=machine.compiler,
            cuda_host_compiler=machine.cuda_host_compiler,
            flags=machine.flags,
            cuda_libraries=machine.cuda_libraries(project, plan.toolkit, plan.torch),
            environ=environ,
            build_dir=(plan.settings.build_dir or self.logs)
            / "archfit"
            / canonicalize_name(self.name),
        )

    def _compile(
        self, extensions: list[dict[str, Any]], environ: dict[str, str]
    ) -> dict[str, Path]:
        """Returns the path of each binary."""
        captured = sorted((Captured(**extension) for extension in extensions), key=lambda c: c.name)
        selections = {c.name: self._review.select(c, environ.get(ARCH_LIST, "")) for c in captured}
        self._review.compiled |= selections
        rename = stable_names(self.tree.root, self.folder)

        def plan_with(threads: int) -> Plan:
            adopted = [
                to_extension(c, selections[c.name], threads, rename, environ) for c in captured
            ]
            return self._plan_for(adopted, environ)

        cuda_sources = sum(len(extension.cuda_sources) for extension in captured)
        others = sum(len(extension.sources) for extension in captured) - cuda_sources
        plan = plan_with(threads=(plan_with(1).jobs - others) // max(cuda_sources, 1))
        for notice in raised_standards(plan):
            self._review.say_once(notice)
        self._note_inputs(plan)
        folder = self.node.new_folder()
        binaries = carry_out(plan).binaries
        for name, binary in binaries.items():
            write_atomically(folder / name, binary, 0o755)
        return {name: folder / name for name in binaries}

    def _note_inputs(self, plan: Plan) -> None:
        made = self.made
        made.toolchain["compiler"] = plan.compiler.version
        made.toolchain["nvcc's host compiler"] = plan.cuda_host_compiler.version
        made.toolchain |= {"toolkit": plan.toolkit.version} if plan.toolkit else {}
        for extension in plan.project.config.extensions:
            made.flags += [*extension.cxx_flags, *extension.nvcc_flags]
            made.sources |= inputs_of(plan, extension)

    def build(self) -> Path:
        wheel = super().build()
        self.made.compiled_for = self._review.after_building()
        record = {RECORD_IN_DIST_INFO: self._record()} if self._review.compiled else {}
        normalize_wheel(wheel, record)
        return wheel

    def _record(self) -> bytes:
        """With the keys that `_archfit.py` has for the same facts."""
        plan = self.plan
        is_named = plan.cuda and plan.origins["targets"] != "gpus"
        settings = {"archs": ",".join(map(str, plan.targets))} if is_named else {}
        record = {
            "torch": plan.torch and plan.torch.as_recorded,
            "toolkit": plan.toolkit and {"version": plan.toolkit.version},
            "targets": list(map(str, plan.targets)),
            "compiled_for": list(map(str, self.made.compiled_for)),
            "lacks_kernels": self.original.has_cuda_sources and not plan.cuda,
            "settings": {"cuda": "off"} if plan.settings.cuda == "off" else settings,
        }
        return json.dumps(record, indent=1, sort_keys=True).encode()
