"""The Plan holds every decision and its origin. Nothing after it reads the environment."""

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from archfit.config.settings import Settings
from archfit.planning.blueprint import Blueprint, choose_options
from archfit.planning.choose_targets import choose_targets
from archfit.planning.choose_toolkit import choose_toolkit, toolkit_wheels
from archfit.planning.choose_torch import choose_cuda, choose_torch, driver_conflict
from archfit.planning.inputs import Inputs
from archfit.planning.replay import check_against_lock, locked_tuning
from archfit.planning.requirements import cutlass_wheel
from archfit.planning.standard import least_standard, split_standard
from archfit.planning.units import memory_of, units_of
from archfit.probes.compiler import AmbientFlags, Compiler, split_words
from archfit.probes.cutlass import Cutlass
from archfit.probes.environments import Environment
from archfit.probes.gpus import Gpu
from archfit.probes.limits import Limits
from archfit.probes.machine import BuildTools
from archfit.probes.toolkit import Toolkit
from archfit.probes.torch import expected_torch
from archfit.support.errors import ArchfitError
from archfit.support.versions import satisfies

_RESERVED_GB = 0.5  # for the installer, archfit and ninja


@dataclass(frozen=True)
class Plan(Blueprint):
    settings: Settings
    origins: Mapping[str, str]  # of torch, cuda, targets and toolkit
    toolkit: Toolkit | None
    cutlass: Cutlass | None
    compiler: Compiler
    cuda_host_compiler: Compiler
    launcher: tuple[str, ...]
    flags: AmbientFlags
    tools: BuildTools
    limits: Limits
    gpus: tuple[Gpu, ...]  # empty unless a decision needed the driver
    environment: Environment  # where tuning workers run
    environ: Mapping[str, str]  # what compilers run with
    build_dir: Path
    cache_dir: Path
    missing: tuple[str, ...]  # requirements that are not installed
    notices: tuple[str, ...] = ()

    @property
    def cxx_standard(self) -> int:
        return least_standard(self.torch)

    @property
    def jobs(self) -> int:
        return self.jobs_for(memory_of(self, unit) for unit in units_of(self) if unit.is_compiled)

    def jobs_for(self, gigabytes: Iterable[float]) -> int:
        """As many as the cores allow, and as fit in memory even if the largest run together."""
        if self.settings.jobs:
            return self.settings.jobs
        largest = sorted(gigabytes, reverse=True) or [1.0]
        padded = itertools.chain(largest, itertools.repeat(largest[-1]))
        totals = itertools.accumulate(itertools.islice(padded, self.limits.cpus))
        return max(1, sum(total <= self.limits.memory / 1e9 - _RESERVED_GB for total in totals))

    def require_installed(self) -> None:
        if self.missing:
            requirements = " ".join(f"'{requirement}'" for requirement in self.missing)
            raise ArchfitError(
                f"the build needs {', '.join(self.missing)}, which this environment lacks",
                f"pip install {requirements}, or let pip fetch them by dropping "
                "--no-build-isolation",
            )


def make_plan(inputs: Inputs, enforce_lock: bool = True) -> Plan:
    settings, machine = inputs.settings, inputs.machine
    torch, torch_from = choose_torch(inputs)
    cuda, cuda_from = choose_cuda(inputs, torch)
    toolkit, toolkit_from = choose_toolkit(inputs, torch) if cuda else (None, "not needed")
    targets, targets_from = choose_targets(inputs, toolkit) if cuda else ((), cuda_from)
    if inputs.project.uses_cuda and not cuda:
        inputs.notices.append(f"CUDA sources are left out: {cuda_from}")

    wants_cutlass = cuda and inputs.project.config.cutlass is not None
    cutlass = _choose_cutlass(inputs) if wants_cutlass else None
    missing = [f"torch=={torch.version}"] if torch and torch.root is None else []
    missing += toolkit_wheels(inputs, torch) if cuda and toolkit is None else []
    missing += [cutlass_wheel(inputs)] if wants_cutlass and cutlass is None else []

    asks_driver = targets_from == "gpus" or (cuda and settings.tune != "off")
    if asks_driver and (conflict := driver_conflict(machine.driver.version, torch)):
        inputs.notices.append(f"warning: {conflict}")
    # Always a folder of its own, since builds empty parts of it.
    build_dir = (
        (settings.build_dir or inputs.project.root / "build") / "archfit" / machine.tools.python_abi
    )
    options = choose_options(inputs)
    plan = Plan(
        project=inputs.project,
        options=options,
        torch=torch,
        targets=targets,
        tuning=locked_tuning(inputs, targets, options),
        settings=settings,
        origins={
            "torch": torch_from,
            "cuda": cuda_from,
            "targets": targets_from,
            "toolkit": toolkit_from,
        },
        toolkit=toolkit,
        cutlass=cutlass,
        compiler=machine.compiler,
        cuda_host_compiler=machine.cuda_host_compiler if cuda else machine.compiler,
        launcher=split_words(settings.launcher or "", "launcher"),
        flags=machine.flags,
        tools=machine.tools,
        limits=machine.limits,
        gpus=machine.driver.gpus if asks_driver else (),
        environment=machine.environment,
        environ=machine.environ,
        build_dir=build_dir,
        cache_dir=machine.cache_dir,
        missing=tuple(missing),
    )
    if inputs.lock and enforce_lock:
        check_against_lock(inputs, inputs.lock, plan)
    return replace(plan, notices=(*inputs.notices, *_raised_standards(plan)))


def make_blueprint(inputs: Inputs) -> Blueprint:
    """For `torch-version` as it is given, installed or not, and for any toolkit."""
    version = inputs.settings.torch_version
    torch = expected_torch(version) if version else choose_torch(inputs)[0]
    targets = choose_targets(inputs, None)[0] if choose_cuda(inputs, torch)[0] else ()
    options = choose_options(inputs)
    return Blueprint(
        inputs.project, options, torch, targets, locked_tuning(inputs, targets, options)
    )


def _choose_cutlass(inputs: Inputs) -> Cutlass | None:
    cutlass, wanted = inputs.machine.cutlass, inputs.project.config.cutlass or ""
    if cutlass and not satisfies(cutlass.version, wanted):
        raise ArchfitError(
            f"found CUTLASS {cutlass.version} in {cutlass.root}; the project needs {wanted}",
            f"pip install 'nvidia-cutlass{wanted}', or point cutlass-dir at such a release",
        )
    return cutlass


def _raised_standards(plan: Plan) -> list[str]:
    needs = f"torch {plan.torch.version}" if plan.torch else "archfit"
    notices = (
        f"{extension.name} asks for C++{year:02}; raised to C++{plan.cxx_standard} for {needs}"
        for extension in plan.project.config.extensions
        for flags in (extension.cxx_flags, extension.nvcc_flags)
        if 0 < (year := split_standard(flags)[1]) < plan.cxx_standard
    )
    return list(dict.fromkeys(notices))
