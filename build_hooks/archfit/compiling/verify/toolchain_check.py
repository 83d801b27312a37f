"""Runs small trial builds, to distinguish a broken toolchain from an error in a source.

The build and `archfit doctor` both use them, so both report the same cause.
"""

import re
from collections.abc import Sequence
from pathlib import Path

from archfit.compiling.commands import device_links
from archfit.compiling.diagnostics import ran_out_of_resources
from archfit.compiling.linking import link_with_runtime
from archfit.compiling.runner import Runner
from archfit.compiling.step import Outcome, Step
from archfit.compiling.verify.load_check import Binary
from archfit.compiling.view import OBJECTS
from archfit.config.declarations import Extension, Source
from archfit.planning.choose_compiler import how_to_replace, too_new
from archfit.planning.choose_toolkit import glibc_conflict
from archfit.planning.plan import Plan
from archfit.planning.units import Unit
from archfit.probes.compiler import NVCC_VARIABLES
from archfit.support.console import say
from archfit.support.errors import ArchfitError
from archfit.support.files import read_text, write_if_changed

_SOURCES = Path(__file__).with_name("trials")
_NAME = "toolchain-trial"
_CLASH_WITH_GLIBC = re.compile(r"exception specification is incompatible .*?\"(\w+)\"")
_FLAG_VARIABLES = {
    "c++": ("CPPFLAGS", "CXXFLAGS", "CPATH", "CPLUS_INCLUDE_PATH"),
    "cuda": (*NVCC_VARIABLES, "CPATH", "CPLUS_INCLUDE_PATH"),
    "device link": (*NVCC_VARIABLES, "LDFLAGS"),
    "link": ("LDFLAGS", "LIBRARY_PATH"),
}


def _cause(plan: Plan, outcome: Outcome) -> ArchfitError:
    """Returns the likely cause of a failed trial, with its fix."""
    kind, toolkit, printed = outcome.step.kind, plan.toolkit, outcome.printed
    compiler = plan.cuda_host_compiler if kind == "cuda" else plan.compiler
    tools = f"nvcc {toolkit.version} with {compiler}" if toolkit and kind == "cuda" else compiler
    if toolkit and kind == "cuda":
        if "unsupported GNU version" in printed and (newer := too_new(compiler, toolkit)):
            return newer
        if clash := _CLASH_WITH_GLIBC.search(printed):
            return glibc_conflict(toolkit, plan.glibc, clash[1])
    change = f"install another compiler and {how_to_replace(compiler, kind == 'cuda')}"
    if re.search(r"unsupported (GNU|clang) version", printed):
        return ArchfitError(f"{tools}: nvcc does not support that compiler", change)
    if plan.launcher and kind != "link":
        change = f"check the launcher {plan.launcher[0]}, or {change}"
    if set_here := [name for name in _FLAG_VARIABLES[kind] if plan.environ.get(name, "").strip()]:
        shown = ", ".join(f"{name}={plan.environ[name]!r}" for name in set_here)
        change = f"check {shown}; or {change}"
    if kind != "link" and plan.torch and re.search(r"/(ATen|c10|torch)/\S+\berror\b", printed):
        tools = f"{tools} cannot compile the headers of torch {plan.torch.version}, and so"
    verb = "link" if kind == "link" else "build"
    return ArchfitError(f"{tools} cannot {verb} a trial extension", change)


def _failure(runner: Runner, outcome: Outcome) -> ArchfitError:
    reported = runner.failure(outcome)
    if ran_out_of_resources(outcome):
        return reported
    cause = _cause(runner.plan, outcome)
    return ArchfitError(f"{cause.problem}\n  {reported.problem}", cause.fix)


def _extension(plan: Plan) -> Extension:
    """Returns the extension that the trials build.

    Of the project's flags it takes only -allow-unsupported-compiler, which changes what nvcc
    accepts.
    """
    flags = (flag for e in plan.project.config.extensions for flag in e.nvcc_flags)
    kept = {flag for flag in flags if flag.endswith("-allow-unsupported-compiler")}
    macros = ("TRIAL_WITH_CUDA",) if plan.toolkit else ()
    return Extension(_NAME, (), nvcc_flags=tuple(sorted(kept)), cuda_macros=macros)


def _compile(runner: Runner, names: Sequence[str], with_torch: bool) -> list[Outcome]:
    plan, steps = runner.plan, []
    for name in names:
        write_if_changed(runner.rendered / name, read_text(_SOURCES / name))
        source = Source(f"{name}.j2", torch=with_torch, memory=1.5 if with_torch else 0.3)
        steps.append(runner.step_for(Unit(_extension(plan), source, plan.targets[:1])))
    outcomes = runner.attempt(steps, None)
    for name in names:
        (runner.rendered / name).unlink()
    return outcomes


def _link(runner: Runner, compiled: Sequence[Outcome], with_torch: bool) -> Outcome:
    """Links the compiled trials. Raises the cause if a compile or a link has failed."""
    if failed := next((outcome for outcome in compiled if outcome.status), None):
        raise _failure(runner, failed)
    objects = [outcome.step for outcome in compiled]
    # NVCC_APPEND_FLAGS or NVCC_PREPEND_FLAGS can make a device link necessary.
    for outcome in runner.attempt(
        device_links(runner.plan, _extension(runner.plan), objects), None
    ):
        if outcome.status:
            raise _failure(runner, outcome)
        objects.append(outcome.step)
    return _link_objects(runner, objects, with_torch)


def _link_objects(runner: Runner, objects: Sequence[Step], with_torch: bool) -> Outcome:
    job = _extension(runner.plan), objects, f"{OBJECTS}/trial.so", with_torch
    (linked,) = link_with_runtime(runner.plan, [job], lambda steps: runner.attempt(steps, None))
    if linked.status:
        raise _failure(runner, linked)
    return linked


def check_before_compiling(runner: Runner) -> None:
    """Runs the trials that a CUDA build needs before it starts compiling.

    That is usually only the linker's: a broken compiler fails at once, but a broken linker only
    after the last compile.
    """
    plan = runner.plan
    if plan.toolkit is None:
        return
    # Try nvcc too if its failure would mislead: the tuner drops a candidate that fails to compile,
    # and a bad flag in nvcc's variables can look like an error in a source.
    would_mislead = plan.project.config.tunables or any(map(plan.environ.get, NVCC_VARIABLES))
    if would_mislead or too_new(plan.cuda_host_compiler, plan.toolkit):
        check_toolchain(runner)
    else:
        _link_objects(runner, [], with_torch=False)


def check_toolchain(runner: Runner) -> None:
    """Tries nvcc and the linker, and finds whether nvcc can keep source paths out of symbols."""
    if runner.plan.toolkit is None:
        return
    for hides in (True, False):  # the option is internal to nvcc, which may reject it
        runner.hides_source_path = hides
        compiled = _compile(runner, ["toolchain_trial.cu"], with_torch=False)
        if not compiled[0].status:
            break
    _link(runner, compiled, with_torch=False)
    if not hides:
        say("this nvcc puts source paths into symbols, so wheels from two checkouts will differ")


def build_whole_trial(runner: Runner, with_torch: bool, with_cuda: bool) -> Binary:
    """Compiles and links the C++ trial, with the CUDA one if asked, and returns the binary.

    With torch's headers this takes many seconds, so a build runs it only after a failure.
    """
    names = ["toolchain_trial.cpp", *(["toolchain_trial.cu"] if with_cuda else [])]
    linked = _link(runner, _compile(runner, names, with_torch), with_torch)
    return Binary(_extension(runner.plan), runner.real_path(linked.step.output))
