"""`archfit doctor`: every probe and every conflict, with a failed probe as one more finding."""

import os
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from archfit.config.loading import is_project, load_project, require_installable
from archfit.config.project import Project
from archfit.config.settings import FIELDS, Given, variable_of
from archfit.planning.choose_toolkit import choose_toolkit, toolkit_conflict
from archfit.planning.choose_torch import driver_conflict
from archfit.planning.inputs import Inputs, gather
from archfit.planning.planner import make_plan
from archfit.probes.compiler import Compiler
from archfit.probes.toolkit import Toolkit
from archfit.support.console import show_table
from archfit.support.errors import ArchfitError
from archfit.tuner.lock_review import review_without_building

T = TypeVar("T")


@dataclass
class Diagnosis:
    facts: dict[str, Any] = field(default_factory=dict)
    rows: list[tuple[str, str]] = field(default_factory=list)
    problems: list[ArchfitError] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)

    def add(self, error: ArchfitError | None) -> None:
        if error and str(error) not in map(str, self.problems):
            self.problems.append(error)

    def attempt(self, probe: Callable[[], T]) -> T | None:
        try:
            return probe()
        except ArchfitError as error:
            self.add(error)
            return None

    def as_json(self) -> dict[str, Any]:
        # "mend" is the fix; scripts read it under that key.
        problems = [{"problem": error.problem, "mend": error.fix} for error in self.problems]
        return {**self.facts, "problems": problems, "notices": self.notices}

    def show(self) -> None:
        show_table("archfit doctor", ("part", "found"), self.rows)
        for notice in self.notices:
            print(f"note: {notice}")
        for error in self.problems:
            print(f"problem: {error}")
        if not self.problems:
            print("no problems found")


def diagnose(root: Path, given: Given) -> Diagnosis:
    diagnosis = Diagnosis()
    if not root.is_dir():
        raise ArchfitError(f"{root} is not a directory", "correct --project")
    project = diagnosis.attempt(lambda: load_project(root) if is_project(root) else None)
    inputs = diagnosis.attempt(lambda: gather(project or Project(root.resolve()), given))
    if inputs is None:  # a bad setting; the machine is still worth a look
        inputs, project = gather(Project(root.resolve()), {}, _without_settings()), None
    _examine(diagnosis, inputs)
    if project:
        diagnosis.attempt(lambda: require_installable(root))
    if project and (plan := diagnosis.attempt(lambda: review_without_building(make_plan(inputs)))):
        diagnosis.notices = list(dict.fromkeys([*diagnosis.notices, *plan.notices]))
    return diagnosis


def _without_settings() -> dict[str, str]:
    variables = {v for key, f in FIELDS.items() for v in (variable_of(key), *f.metadata["also"])}
    return {name: value for name, value in os.environ.items() if name not in variables}


def _examine(diagnosis: Diagnosis, inputs: Inputs) -> None:
    machine, facts, rows = inputs.machine, diagnosis.facts, diagnosis.rows

    driver = diagnosis.attempt(lambda: machine.driver)
    gpus = driver.gpus if driver else ()
    facts["driver"] = driver and driver.version
    facts["gpus"] = [{"name": gpu.name, "capability": str(gpu.target)} for gpu in gpus]
    rows.append(("driver", f"for CUDA up to {facts['driver']}" if facts["driver"] else "none"))
    rows += [(f"GPU {gpu.index}", str(gpu)) for gpu in gpus]
    rows += [("GPU", f"none: {driver.absence}")] if driver and not gpus else []

    torch = diagnosis.attempt(lambda: machine.torch)
    facts["torch"] = torch and {
        **asdict(torch.identity),
        "version": torch.version,
        "path": str(torch.root),
    }
    rows.append(
        ("torch", f"{torch.identity} in {torch.root}" if torch else "none that can be read")
    )
    diagnosis.add(driver_conflict(facts["driver"], torch))
    if torch and not torch.cuda and (gpus or torch.hip):
        problem = f"torch {torch.version} is a {'ROCm' if torch.hip else 'CPU-only'} build"
        diagnosis.add(ArchfitError(problem, "install a CUDA build of torch"))

    facts["toolkits"] = [{"version": t.version, "nvcc": str(t.nvcc)} for t in machine.toolkits]
    rows += [("toolkit", f"{t.version} in {t.root}") for t in machine.toolkits] or [
        ("toolkit", "none")
    ]
    for toolkit in machine.toolkits:
        diagnosis.add(toolkit_conflict(toolkit, None))
    chosen = diagnosis.attempt(lambda: choose_toolkit(inputs, torch))
    diagnosis.notices += chosen.notices if chosen else ()

    compiler = diagnosis.attempt(lambda: machine.compiler)
    for_nvcc = diagnosis.attempt(lambda: machine.cuda_host_compiler)
    compilers = list(dict.fromkeys(filter(None, (compiler, for_nvcc))))
    facts["compilers"] = [{"version": c.version, "path": c.executable} for c in compilers]
    rows += [("compiler", f"{c.version} at {c.executable}") for c in compilers]
    if chosen and chosen.value and for_nvcc:
        diagnosis.add(_compiler_conflict(chosen.value, for_nvcc))

    limits = machine.limits
    facts["limits"] = {"cpus": limits.cpus, "memory": limits.memory}
    rows.append(("limits", f"{limits.cpus} cores, {limits.memory / 1e9:.1f} GB of memory"))
    rows.append(("cache", str(machine.cache_dir)))
    diagnosis.add(machine.tools.missing_headers())


def _compiler_conflict(toolkit: Toolkit, compiler: Compiler) -> ArchfitError | None:
    kind, _, version = compiler.version.partition(" ")
    major = version.partition(".")[0]
    if kind != "gcc" or not (toolkit.max_gcc and major.isdigit()) or int(major) <= toolkit.max_gcc:
        return None
    return ArchfitError(
        f"nvcc {toolkit.version} accepts gcc up to {toolkit.max_gcc}, and this is {version}",
        f"install g++-{toolkit.max_gcc} and set CUDAHOSTCXX to it",
    )
