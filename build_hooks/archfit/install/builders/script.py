"""Builds another project's setup.py: the script decides what to compile, and archfit compiles."""

import json
import os
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_name

from archfit.build import carry_out
from archfit.check.installed import RECORD_IN_DIST_INFO
from archfit.config.declarations import Config, Extension
from archfit.config.project import Project
from archfit.gpu.hardware import hardware_of
from archfit.gpu.targets import Target, tidy
from archfit.install.build_environment import parse_requirement
from archfit.install.builders.extensions import (
    ARCH_LIST,
    Captured,
    arch_list_of,
    stable_names,
    to_extension,
)
from archfit.install.builders.plain import Builder
from archfit.install.builders.review import Review
from archfit.install.channel import Topics
from archfit.packaging_.wheel_file import normalize_wheel
from archfit.planning.plan import Plan
from archfit.planning.planner import raised_standards, with_project
from archfit.rendering.record import facts_of
from archfit.support.files import digest_bytes, write_atomically


def device_of(target: Target) -> dict[str, Any]:
    return {
        "name": f"NVIDIA GPU of compute capability {target.plain}",
        "major": target.major,
        "minor": target.minor,
        "warp_size": 32,
        "shared_memory_per_block_optin": hardware_of(target).max_shared_memory,
    }


class ScriptBuilder(Builder):
    fits_the_machine = sees_torch = True

    @cached_property
    def plan(self) -> Plan:
        return self.node.plan(self.original.has_cuda_sources)

    @cached_property
    def _review(self) -> Review:
        return Review(self.name, self.plan, self.original.has_cuda_sources)

    def prepare(self) -> None:
        self.seconds = self.node.settings.script_timeout
        self._digests: dict[str, str] = {}  # of each binary, by its extension
        if not (self.plan.cuda or self.original.has_cuda_sources or self.node.asked.value):
            self._review.say_once("its setup.py sees no GPU; if it can use one, pass --archs")
        if self.original.build_system.backend_path:  # setuptools' own asks through `_require`
            super().prepare()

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

    def topics(self) -> Topics:
        return {
            "require": self._require,
            "distribution": self._review.before_building,
            "compile": self._compile,
        }

    def _require(self, requirements: list[str]) -> list[str]:
        self.environment.require(requirements, self.name)
        return self.environment.asked_for()

    def _plan_for(self, extensions: Sequence[Extension], environ: dict[str, str]) -> Plan:
        project = Project(self.tree.root, self.name, Config(torch="", extensions=tuple(extensions)))
        folder = (self.plan.settings.build_dir or self.logs) / "archfit"
        return replace(
            with_project(self.plan, project, environ),
            settings=replace(self.plan.settings, tune="off"),
            build_dir=folder / canonicalize_name(self.name),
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
        folder = self.node.new_folder()
        binaries = carry_out(plan).binaries
        for name, binary in binaries.items():
            write_atomically(folder / name, binary, 0o755)
            self._digests[name] = digest_bytes(binary)
        return {name: folder / name for name in binaries}

    def build(self) -> Path:
        wheel = super().build()
        record = {
            **facts_of(self.plan, self._review.after_building()),
            "lacks_kernels": self.original.has_cuda_sources and not self.plan.cuda,
            "binaries": self._digests,
        }
        if not self._digests and self.plan.settings.wheel_store:
            # A node with no compiler learns from the store that there is nothing to compile.
            carry_out(self._plan_for((), self.variables()))
        text = json.dumps(record, indent=1, sort_keys=True).encode()
        normalize_wheel(wheel, {RECORD_IN_DIST_INFO: text} if self._digests else {})
        return wheel
