"""`archfit doctor`: reports what the machine has and what conflicts, and runs a trial build.

A probe that fails is listed as a problem, and the other probes still run.
"""

import os
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from archfit.build import check_prerequisites
from archfit.compiling.runner import open_runner
from archfit.compiling.verify.load_check import check_loading
from archfit.compiling.verify.needs import missing_needs
from archfit.compiling.verify.toolchain_check import (
    build_whole_trial,
    check_toolchain,
)
from archfit.config.declarations import ANY_CUDA_EXTENSION, Config, Source
from archfit.config.loading import is_project, load_project, require_installable
from archfit.config.project import Project
from archfit.config.settings import FIELDS, Given, variable_of
from archfit.gpu.compatibility import reach_of_any
from archfit.planning.choose_toolkit import choose_toolkit, toolkit_conflict
from archfit.planning.choose_torch import driver_conflict
from archfit.planning.inputs import Inputs, active_settings, gather_inputs
from archfit.planning.plan import Plan
from archfit.planning.planner import make_plan
from archfit.planning.requirements import index_requirement_warning
from archfit.support.console import show_table
from archfit.support.errors import ArchfitError
from archfit.support.release import VERSION
from archfit.support.versions import major_minor
from archfit.tuner.lock_review import review_without_building

T = TypeVar("T")


@dataclass
class Diagnosis:
    """What doctor found. `facts` is for the JSON output, and `rows` is for the printed table."""

    facts: dict[str, Any] = field(default_factory=dict)
    rows: list[tuple[str, str]] = field(default_factory=list)
    problems: list[ArchfitError] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    untried: list[str] = field(default_factory=list)  # unchecked, so a build could fail on these

    def add(self, error: ArchfitError | None) -> None:
        if error and str(error) not in map(str, self.problems):
            self.problems.append(error)

    def attempt(self, probe: Callable[[], T]) -> T | None:
        """Returns the probe's result, or records its error as a problem and returns None."""
        try:
            return probe()
        except ArchfitError as error:
            self.add(error)
            return None

    def as_json(self) -> dict[str, Any]:
        problems = [{"problem": error.problem, "fix": error.fix} for error in self.problems]
        return {
            **self.facts,
            "problems": problems,
            "notices": self.notices,
            "untried": self.untried,
        }

    def show(self) -> None:
        show_table("archfit doctor", ("part", "found"), self.rows)
        for notice in self.notices:
            print(f"note: {notice}")
        for reason in self.untried:
            print(f"not tried: {reason}")
        for error in self.problems:
            print(f"problem: {error}")
        if not self.problems:
            print("the checks that could run passed" if self.untried else "no problems found")


def diagnose(root: Path, given: Given) -> Diagnosis:
    diagnosis = Diagnosis()
    if not root.is_dir():
        raise ArchfitError(f"{root} is not a directory", "correct --project")
    with active_settings(given, os.environ):
        project = diagnosis.attempt(lambda: load_project(root) if is_project(root) else None)
    inputs = diagnosis.attempt(lambda: gather_inputs(project or Project(root.resolve()), given))
    if inputs is None:  # a setting is invalid, so examine the machine with the defaults
        inputs, project = gather_inputs(Project(root.resolve()), {}, _without_settings()), None
    _examine(diagnosis, inputs)
    if project:
        diagnosis.attempt(lambda: require_installable(root))
        diagnosis.notices += filter(None, [index_requirement_warning(project)])
        plan = diagnosis.attempt(lambda: review_without_building(make_plan(inputs)))
        diagnosis.notices += plan.notices if plan else ()
    else:
        plan = diagnosis.attempt(lambda: _plan_placeholder(diagnosis, inputs))
    if plan:
        _examine_ptx(diagnosis, inputs, plan)
        _try_building(diagnosis, plan, bool(project))
    diagnosis.notices = list(dict.fromkeys(diagnosis.notices))
    return diagnosis


def _plan_placeholder(diagnosis: Diagnosis, inputs: Inputs) -> Plan:
    """Plans a placeholder CUDA extension, so that the toolchain can be tried without a project."""
    machine = inputs.machine
    if machine.torch is None:
        diagnosis.untried.append(
            f"torch's headers and libraries, since {machine.environment.python} has no torch"
        )
    sources = (Source("any.cpp"), Source("any.cu"))
    config = Config(
        torch="" if machine.torch else None,
        fallback_archs=("8.0",),
        extensions=(replace(ANY_CUDA_EXTENSION, sources=sources),),
    )
    project = replace(inputs.project, name="an extension", config=config)
    return make_plan(replace(inputs, project=project, lock=None))


def _examine_ptx(diagnosis: Diagnosis, inputs: Inputs, plan: Plan) -> None:
    """Reports PTX that the driver is too old to compile.

    A driver runs machine code from any toolkit of its major version, but not PTX from a newer one.
    """
    driver, toolkit = diagnosis.attempt(lambda: inputs.machine.driver), plan.toolkit
    if not (driver and driver.version and toolkit):
        return
    if major_minor(toolkit.version) <= major_minor(driver.version):
        return
    cause = f"the driver, for CUDA {driver.version}, cannot compile PTX from nvcc {toolkit.version}"
    machine_code = reach_of_any((replace(t, ptx=False) for t in plan.targets), toolkit.version)
    reach = reach_of_any(plan.targets, toolkit.version)
    need_ptx = [gpu for gpu in driver.gpus if gpu.target.number in reach.gpus - machine_code.gpus]
    for gpu in need_ptx:
        fix = f"add {gpu.target} to the targets, or upgrade the driver"
        diagnosis.add(ArchfitError(f"{gpu} would run only the PTX of this build, and {cause}", fix))
    if not need_ptx:
        diagnosis.notices.append(f"{cause}, so each GPU needs a target of its own, not +PTX")


def _build_trial(plan: Plan, with_torch: bool, with_project: bool) -> list[str]:
    """Builds and loads the trial extension. Returns the load check's warnings."""
    with open_runner(plan) as runner:
        check_prerequisites(plan)
        check_toolchain(runner)
        load_warnings = check_loading(
            plan, [build_whole_trial(runner, with_torch, bool(plan.toolkit))]
        )
        if with_project and (missing := next(missing_needs(runner), None)):
            raise missing
    return load_warnings


def _try_building(diagnosis: Diagnosis, plan: Plan, has_project: bool) -> None:
    """Compiles, links and loads a trial extension, using the planned tools that are installed."""
    if plan.missing:
        diagnosis.untried.append(f"{', '.join(plan.missing)}, which a build would fetch")
    torch = plan.torch if plan.torch and plan.torch.root else None
    with_torch = bool(torch) and any(source.torch for _, source in plan.built_sources())
    with_project = has_project and not plan.missing
    folder = Path(tempfile.mkdtemp(prefix="archfit-doctor-"))
    plan = replace(plan, torch=torch, missing=(), build_dir=folder / "build")
    load_warnings = diagnosis.attempt(lambda: _build_trial(plan, with_torch, with_project))
    # The folder is kept if an error message points to the log in it.
    if not any(str(folder) in error.problem for error in diagnosis.problems):
        shutil.rmtree(folder)
    if load_warnings is None:
        return
    diagnosis.untried += [notice.removeprefix("warning: ") for notice in load_warnings]
    diagnosis.rows.append(
        ("trial", "compiled and linked" if load_warnings else "compiled, linked and loaded")
    )


def _without_settings() -> dict[str, str]:
    """Returns the environment without the variables that hold archfit's settings."""
    variables = {v for key, f in FIELDS.items() for v in (variable_of(key), *f.metadata["also"])}
    return {name: value for name, value in os.environ.items() if name not in variables}


def _examine(diagnosis: Diagnosis, inputs: Inputs) -> None:
    """Adds the driver, GPUs, torch, toolkits, compilers and limits to the diagnosis."""
    machine, facts, rows = inputs.machine, diagnosis.facts, diagnosis.rows

    facts["archfit"] = VERSION
    rows.append(("archfit", VERSION))

    driver = diagnosis.attempt(lambda: machine.driver)
    gpus = driver.gpus if driver else ()
    facts["driver"] = driver and driver.version
    facts["gpus"] = [{"name": gpu.name, "capability": str(gpu.target)} for gpu in gpus]
    rows.append(("driver", f"for CUDA up to {facts['driver']}" if facts["driver"] else "none"))
    rows += [(f"GPU {gpu.index}", str(gpu)) for gpu in gpus]
    rows += [("GPU", f"none: {driver.why_no_gpu}")] if driver and not gpus else []

    torch = diagnosis.attempt(lambda: machine.torch)
    facts["torch"] = torch and {
        **asdict(torch.identity),
        "version": torch.version,
        "path": str(torch.root),
    }
    rows.append(("torch", f"{torch} in {torch.root}" if torch else "none that can be read"))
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
    facts["compilers"] = [
        {"version": c.version, "path": c.executable, "from": c.origin} for c in compilers
    ]
    rows += [("compiler", str(c)) for c in compilers]

    limits = machine.limits
    facts["limits"] = {"cpus": limits.cpus, "memory": limits.memory}
    rows.append(("limits", f"{limits.cpus} cores, {limits.memory / 1e9:.1f} GB of memory"))
    rows.append(("cache", str(machine.cache_dir)))
    diagnosis.add(machine.tools.missing_headers())
