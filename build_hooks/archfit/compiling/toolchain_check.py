"""A tiny compile and link, so that a toolchain that cannot work says so before the long ones."""

from archfit.compiling.commands import compile_step
from archfit.compiling.linking import link_step
from archfit.compiling.runner import Runner
from archfit.compiling.view import OBJECTS
from archfit.config.declarations import Extension, Source
from archfit.planning.units import Unit
from archfit.support.console import say
from archfit.support.files import write_if_changed

_NAME = "toolchain_trial.cu"
_SOURCE = """\
#include <cuda_fp16.h>
#include <type_traits>
__global__ void archfit_trial(__half* out) { *out = __float2half(1.0f); }
"""


def check_toolchain(runner: Runner) -> bool:
    """Raises if nvcc cannot build. Returns whether it can keep source paths out of symbols."""
    plan = runner.plan
    if plan.toolkit is None:
        return False
    write_if_changed(runner.rendered / _NAME, _SOURCE)
    extension = Extension("toolchain-trial", ())
    unit = Unit(extension, Source(f"{_NAME}.j2", torch=False, memory=0.3), plan.targets[:1])
    fix = (
        f"nvcc {plan.toolkit.version} does not work with {plan.cuda_host_compiler.version} here: "
        "set CUDAHOSTCXX (or CXX) to a compiler that it supports, and see `archfit doctor`"
    )
    for hide_source_path in (True, False):  # the option for that is nvcc's internal one
        step = compile_step(plan, unit, hide_source_path)
        (outcome,) = runner.attempt([step], None)
        if not outcome.status:
            link = link_step(plan, extension, [step], f"{OBJECTS}/trial.so", with_torch=False)
            (outcome,) = runner.attempt([link], None)
            break
    if outcome.status:
        raise runner.failure(outcome, fix)
    (runner.rendered / _NAME).unlink()
    if not hide_source_path:
        say("this nvcc puts source paths into symbols, so wheels from two checkouts will differ")
    return hide_source_path
