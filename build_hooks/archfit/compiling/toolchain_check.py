"""A tiny compile and link, so that a toolchain that cannot work says so before the long ones."""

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


def check_toolchain(runner: Runner) -> None:
    """Raises if nvcc cannot build, and finds whether it can keep source paths out of symbols."""
    plan = runner.plan
    if plan.toolkit is None:
        return
    write_if_changed(runner.rendered / _NAME, _SOURCE)
    extension = Extension("toolchain-trial", ())
    unit = Unit(extension, Source(f"{_NAME}.j2", torch=False, memory=0.3), plan.targets[:1])
    fix = (
        f"nvcc {plan.toolkit.version} does not work with {plan.cuda_host_compiler.version} here: "
        "set CUDAHOSTCXX (or CXX) to a compiler that it supports, and see `archfit doctor`"
    )
    for hides in (True, False):  # the option for that is an internal one
        runner.hides_source_path = hides
        step = runner.step_for(unit)
        (outcome,) = runner.attempt([step], None)
        if not outcome.status:
            link = link_step(plan, extension, [step], f"{OBJECTS}/trial.so", with_torch=False)
            (outcome,) = runner.attempt([link], None)
            break
    if outcome.status:
        raise runner.failure(outcome, fix)
    (runner.rendered / _NAME).unlink()
    if not hides:
        say("this nvcc puts source paths into symbols, so wheels from two checkouts will differ")
