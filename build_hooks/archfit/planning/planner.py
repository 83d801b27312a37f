"""Makes every decision, in order, and gathers them into a plan."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from archfit.config.conditions import ConditionContext
from archfit.config.declarations import Flags
from archfit.config.loading import LEFTOVER_FIX
from archfit.config.project import Project
from archfit.gpu.targets import Target
from archfit.planning.choose_compiler import too_old
from archfit.planning.choose_targets import choose_targets, toolkit_refusal
from archfit.planning.choose_toolkit import choose_toolkit, expected_toolkit, toolkit_wheels
from archfit.planning.choose_torch import choose_cuda, choose_torch, driver_conflict
from archfit.planning.coverage import check_coverage
from archfit.planning.decision import Decision
from archfit.planning.inputs import Inputs
from archfit.planning.plan import Plan
from archfit.planning.render_plan import RenderPlan, choose_options
from archfit.planning.replay import check_against_lock, locked_tuning, refuse_stale
from archfit.planning.requirements import cutlass_wheel
from archfit.planning.standard import split_standard
from archfit.planning.submodules import check_submodules
from archfit.planning.units import units_of
from archfit.probes.compiler import (
    COMPILER_VARIABLES,
    Compiler,
    named_for_nvcc,
    probe_compiler,
    probe_flags,
    split_words,
)
from archfit.probes.cutlass import Cutlass
from archfit.probes.environments import Environment
from archfit.probes.libraries import find_cuda_libraries
from archfit.probes.torch import Torch, expected_torch
from archfit.support.errors import ArchfitError
from archfit.support.versions import satisfies


def make_plan(inputs: Inputs, enforce_lock: bool = True) -> Plan:
    settings, machine = inputs.settings, inputs.machine
    declared = inputs.project.config.extensions
    torch = choose_torch(inputs)
    cuda = choose_cuda(inputs, torch.value)
    toolkit = choose_toolkit(inputs, torch.value) if cuda.value else Decision(None, "not needed")
    targets = choose_targets(inputs, toolkit.value) if cuda.value else Decision((), cuda.origin)
    options = choose_options(inputs)
    notices = _notices(torch, cuda, toolkit, targets, options)
    expected = expected_toolkit(inputs, torch.value, toolkit.value) if cuda.value else None
    inputs = _with_flags(inputs, options.value, torch.value, targets.value, expected)
    tuning, stale = locked_tuning(inputs, targets.value, options.value)
    if enforce_lock and settings.tune == "off":
        refuse_stale(stale, settings)

    wants_cutlass = cuda.value and inputs.project.config.cutlass is not None
    cutlass = _choose_cutlass(inputs) if wants_cutlass else None
    missing = [f"torch=={torch.value.version}"] if torch.value and not torch.value.root else []
    missing += toolkit_wheels(inputs, torch.value) if cuda.value and not toolkit.value else []
    missing += [cutlass_wheel(inputs)] if wants_cutlass and cutlass is None else []

    asks_driver = targets.origin == "gpus" or (cuda.value and settings.tune != "off")
    if asks_driver and (conflict := driver_conflict(machine.driver.version, torch.value)):
        notices += (f"warning: {conflict}",)
    # archfit always works in a subfolder of its own, since a build deletes parts of that folder.
    build_dir = (
        (settings.build_dir or inputs.project.root / "build") / "archfit" / machine.tools.python_abi
    )
    plan = Plan(
        project=inputs.project,
        options=options.value,
        torch=torch.value,
        targets=targets.value,
        tuning=tuning,
        stale=stale,
        notices=notices,
        expected_toolkit=expected,
        settings=settings,
        origins={
            "torch": torch.origin,
            "cuda": cuda.origin,
            "targets": targets.origin,
            "toolkit": toolkit.origin,
        },
        toolkit=toolkit.value,
        cutlass=cutlass,
        cuda_libraries=machine.cuda_libraries(inputs.project, toolkit.value, torch.value),
        compiler=machine.compiler,
        cuda_host_compiler=machine.cuda_host_compiler if cuda.value else machine.compiler,
        glibc=machine.glibc if cuda.value else None,
        launcher=split_words(settings.launcher or "", "launcher"),
        flags=machine.flags,
        tools=machine.tools,
        limits=machine.limits,
        gpus=machine.driver.gpus if asks_driver else (),
        environment=_checked_environment(inputs),
        environ=machine.environ,
        build_dir=build_dir,
        cache_dir=machine.cache_dir,
        missing=tuple(missing),
    )
    notices += (*check_submodules(plan), *check_coverage(plan, declared))
    if inputs.project.has_leftover_script:
        notices += (f"warning: setup.py still uses torch's builder; {LEFTOVER_FIX}",)
    _require_capable_tools(plan)
    if inputs.lock and enforce_lock:
        notices += check_against_lock(inputs, inputs.lock, plan)
    return replace(plan, notices=(*notices, *raised_standards(plan)))


def with_project(plan: Plan, project: Project, environ: Mapping[str, str]) -> Plan:
    """Returns the plan for the extensions that a setup.py has just declared.

    `environ` is the environment as the script left it, which may name another compiler or other
    flags. Only those, and the CUDA libraries, are probed again.
    """

    def compiler(planned: Compiler, origin: str, named: str | None = None) -> Compiler:
        is_same = all(environ.get(v) == plan.environ.get(v) for v in (*COMPILER_VARIABLES, "PATH"))
        is_same &= named_for_nvcc(environ, project) == named_for_nvcc(plan.environ, plan.project)
        return planned if is_same else probe_compiler(environ, origin, named)

    flags, toolkit = probe_flags(environ), plan.toolkit
    for_nvcc = named_for_nvcc(environ, project) or ("CXX", "")
    libraries = toolkit and find_cuda_libraries(project, toolkit, plan.torch, flags.link, environ)
    return replace(
        plan,
        project=project,
        compiler=compiler(plan.compiler, "CXX"),
        cuda_host_compiler=compiler(plan.cuda_host_compiler, *for_nvcc),
        flags=flags,
        cuda_libraries=libraries or {},
        environ=environ,
    )


def _with_flags(
    inputs: Inputs,
    options: Mapping[str, Any],
    torch: Torch | None,
    targets: tuple[Target, ...],
    toolkit: str | None,
) -> Inputs:
    condition_context = ConditionContext(
        options, bool(targets), toolkit, torch.version if torch else None
    )

    def holds(group: Flags) -> bool:
        has_target = not group.archs or inputs.project.config.select(group.archs, targets)
        return bool(has_target) and not condition_context.why_not(group.when)

    return replace(inputs, project=inputs.project.with_flags(holds))


def _checked_environment(inputs: Inputs) -> Environment:
    """Returns the user's environment, and raises if its Python ABI differs from the build's.

    This is not checked earlier, since an installer may ask for the metadata under another Python.
    """
    environment, abi = inputs.machine.environment, inputs.machine.tools.python_abi
    if environment.abi and environment.abi != abi:
        raise ArchfitError(
            f"{environment.python} ({environment.origin}) is {environment.abi}, "
            f"but the build runs on {abi}",
            f"build with that interpreter: {environment.python} -m pip install .",
        )
    return environment


def _require_capable_tools(plan: Plan) -> None:
    units = [unit for unit in units_of(plan) if unit.is_compiled]
    for unit in units:
        for_nvcc = unit.suffix == ".cu"
        compiler = plan.cuda_host_compiler if for_nvcc else plan.compiler
        if error := too_old(compiler, plan.torch if unit.source.torch else None, for_nvcc):
            raise error
        # An archs pattern may turn a target into its `a` or `f` form.
        for target in unit.targets if for_nvcc else ():
            if plan.toolkit and (refusal := toolkit_refusal(plan.toolkit, target)):
                problem = f"{unit.source.path} is written for {target}, but {refusal.problem}"
                raise ArchfitError(problem, refusal.fix)


def make_render_plan(inputs: Inputs) -> RenderPlan:
    """Plans only what rendering needs, with no probe of a compiler or a toolkit.

    It assumes the torch that `torch-version` names, installed or not, and the toolkit that fits it.
    """
    version = inputs.settings.torch_version
    torch = Decision(expected_torch(version)) if version else choose_torch(inputs)
    cuda = choose_cuda(inputs, torch.value)
    targets = choose_targets(inputs, None) if cuda.value else Decision(())
    options = choose_options(inputs)
    expected = expected_toolkit(inputs, torch.value, None) if cuda.value else None
    inputs = _with_flags(inputs, options.value, torch.value, targets.value, expected)
    tuning, stale = locked_tuning(inputs, targets.value, options.value)
    refuse_stale(stale, inputs.settings)
    return RenderPlan(
        inputs.project,
        options.value,
        torch.value,
        targets.value,
        tuning,
        _notices(torch, cuda, targets, options),
        expected,
    )


def _notices(*decisions: Decision[object]) -> tuple[str, ...]:
    return tuple(notice for decision in decisions for notice in decision.notices)


def _choose_cutlass(inputs: Inputs) -> Cutlass | None:
    cutlass, wanted = inputs.machine.cutlass, inputs.project.config.cutlass or ""
    if cutlass and not satisfies(cutlass.version, wanted):
        raise ArchfitError(
            f"found CUTLASS {cutlass.version} in {cutlass.root}; the project needs {wanted}",
            f"pip install 'nvidia-cutlass{wanted}', or point cutlass-dir at such a release",
        )
    return cutlass


def raised_standards(plan: Plan) -> list[str]:
    """Returns a notice for each extension that asks for an older C++ standard than it gets."""
    needs = f"torch {plan.torch.version}" if plan.torch else "archfit"
    notices = (
        f"{extension.name} asks for C++{year:02}; raised to C++{plan.cxx_standard} for {needs}"
        for extension, source in plan.built_sources()
        for part in (extension, source)
        for flags in (part.cxx_flags, part.nvcc_flags)
        if 0 < (year := split_standard(flags)[1]) < plan.cxx_standard
    )
    return list(dict.fromkeys(notices))
