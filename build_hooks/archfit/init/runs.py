"""Runs setup.py on simulated machines, in a copy of the project, through `child/survey.py`."""

import os
import shlex
from collections.abc import Generator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from archfit.gpu.targets import parse_target, parse_targets
from archfit.init.modules import Module, PathRewriter, read_module
from archfit.install.builders.gencode import codes_for
from archfit.install.builders.script import ScriptBuilder, device_of
from archfit.install.builders.variables import ARCH_LIST
from archfit.install.channel import TimeLimit, Topics
from archfit.planning.plan import Plan
from archfit.support.errors import ArchfitError
from archfit.support.files import write_atomically

T = TypeVar("T")
_DIED = {"error": "its process ended before it called setup()"}


@dataclass(frozen=True)
class Scenario:
    """A simulated machine, described by how it differs from this one."""

    without_cuda: bool = False
    without_gpu: bool = False
    toolkit: str | None = None
    torch: str | None = None
    gpu: str | None = None
    variables: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Run:
    """The result of running setup.py once. Two runs are equal if they would build the same."""

    modules: Mapping[str, Module]
    metadata: Mapping[str, Any]
    failed: bool
    error: str = field(default="", compare=False)
    seen: Mapping[str, Any] = field(default_factory=dict, compare=False)  # the child's full report


# Such a generator yields each scenario to try, and is sent the resulting run.
ScenarioGenerator = Generator[Scenario, Run, T]


def _replaced(value: Any, old: str, new: str) -> Any:
    if isinstance(value, dict):
        return {key: _replaced(item, old, new) for key, item in value.items()}
    if isinstance(value, list):
        return [_replaced(item, old, new) for item in value]
    return value.replace(old, new) if isinstance(value, str) else value


class Surveyor(ScriptBuilder):
    """Runs a project's setup.py in one scenario after another, without compiling."""

    backend = "_archfit_child.survey"

    @cached_property
    def plan(self) -> Plan:
        return self.node.plan(has_cuda_sources=True, announces=False)

    def run_scenarios(self, scenarios: ScenarioGenerator[T]) -> T:
        """Runs setup.py for each scenario that the generator yields, and returns its result.

        The child process drives the loop by asking for its next scenario, so the caller cannot use
        plain calls.
        """
        self.runs: list[Run] = []
        results: list[T] = []
        reports: list[dict[str, Any]] = []
        current: dict[str, Any] | None = None

        def next_machine() -> dict[str, Any] | None:
            nonlocal current
            try:
                if current is not None:
                    self.runs.append(self._read(current, reports.pop() if reports else _DIED))
                current = self._for_child(
                    scenarios.send(self.runs[-1]) if current else next(scenarios)
                )
            except StopIteration as end:
                results.append(end.value)
                return None
            return current

        self._topics = {"next": next_machine, "ran": lambda **found: reports.append(found)}
        self.time_limit = TimeLimit(self.node.settings.script_timeout, restarted_by="next")
        self.call("survey")
        return results[0]

    def topics(self) -> Topics:
        return {"require": self._require, **self._topics}

    def _toolkit_with_version(self, release: str, real: Path) -> Path:
        """Returns a mirror of the toolkit `real`, whose `nvcc --version` reports `release`."""
        root = self.node.new_folder()
        for entry in (*real.iterdir(), *(real / "bin").iterdir()):
            if entry.name not in ("bin", "nvcc"):
                (root / entry.relative_to(real)).parent.mkdir(exist_ok=True)
                (root / entry.relative_to(real)).symlink_to(entry)
        nvcc = shlex.quote(str(real / "bin" / "nvcc"))
        rewrite = f"s/release .*/release {release}, V{release}.0/; s/cuda_.*/cuda_{release}/"
        script = (
            f'#!/bin/sh\ncase "$1" in -V|--version) {nvcc} -V | sed "{rewrite}"; exit ;; esac\n'
            f'exec {nvcc} "$@"\n'
        )
        write_atomically(root / "bin" / "nvcc", os.fsencode(script), 0o755)
        return root

    def _for_child(self, scenario: Scenario) -> dict[str, Any]:
        """Returns the scenario as the variables, devices and versions that the child applies."""
        torch, toolkit, machine = self.plan.torch, self.plan.toolkit, self.planned_machine()
        assert torch, "a script's plan has a torch"
        variables: dict[str, str | None] = dict(scenario.variables)
        if scenario.without_cuda:
            machine = {"cuda_home": None, "devices": []}
            variables |= dict.fromkeys((ARCH_LIST, "CUDA_HOME", "CUDA_PATH", "FORCE_CUDA"))
        if scenario.without_gpu:
            machine["devices"] = []
            variables |= {ARCH_LIST: None, "FORCE_CUDA": "1"}
        if scenario.toolkit and toolkit:
            home = machine["cuda_home"] = self._toolkit_with_version(scenario.toolkit, toolkit.root)
            path = f"{home / 'bin'}{os.pathsep}{self.variables()['PATH']}"
            variables |= {"CUDA_HOME": str(home), "CUDA_PATH": str(home), "PATH": path}
        if scenario.gpu:
            machine["devices"] = [device_of(parse_target(scenario.gpu, "a GPU"))]
            variables[ARCH_LIST] = scenario.gpu
        return {
            "variables": variables,
            "machine": machine,
            "version": f"{scenario.torch}.0" if scenario.torch else torch.version,
            "cuda": None if scenario.without_cuda else scenario.toolkit or torch.cuda,
        }

    def _read(self, scenario: Mapping[str, Any], report: Mapping[str, Any]) -> Run:
        """Converts the child's report on one scenario to a Run."""
        if "error" in report:
            return Run({}, {}, True, report["error"], report)
        torch = self.plan.torch
        assert torch and torch.root, "a script's plan has an installed torch"
        supplied = [torch.root, self.plan.tools.python_include, *torch.include_dirs]
        supplied += [*torch.nvidia_include_dirs, *torch.nvidia_library_dirs]
        extensions, toolkit = report["extensions"], self.plan.toolkit
        if toolkit and (home := scenario["machine"]["cuda_home"]):
            supplied += [toolkit.root / name for name in ("include", "lib", "lib64", "targets")]
            extensions = _replaced(extensions, str(home), str(toolkit.root))
        rewriter = PathRewriter(
            self.tree.root, self.folder / "source", supplied, self.original.root
        )
        tag = report["metadata"]["py_limited_api"]
        modules = {raw["name"]: read_module(raw, rewriter, tag) for raw in extensions}
        if listed := report["exported"].get(ARCH_LIST, "").replace("native", ""):
            try:
                codes = tuple(codes_for(parse_targets(listed, f"the script's {ARCH_LIST}")))
            except ArchfitError as error:
                return Run({}, {}, True, error.problem, report)
            modules = {name: replace(m, codes=m.codes or codes) for name, m in modules.items()}
        sources = {source for module in modules.values() for source in module.sources}
        if self.runs:  # only the first run's generated files are saved, so others would be missing
            known = {
                source for module in self.runs[0].modules.values() for source in module.sources
            }
            for source in sorted(sources - known):
                if not (self.original.root / source).is_file():
                    return Run({}, {}, True, f"{source} is not in the project", report)
        return Run(modules, report["metadata"], False, "", report)
