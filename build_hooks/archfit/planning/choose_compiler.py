"""Checks the host compilers' versions against what torch and nvcc need."""

from archfit.planning.standard import least_standard
from archfit.probes.compiler import Compiler
from archfit.probes.toolkit import Toolkit
from archfit.probes.torch import Torch
from archfit.support.errors import ArchfitError
from archfit.support.versions import satisfies

# The oldest compiler releases that accept each C++ standard's -std flag.
_OLDEST = {17: {"gcc": 7, "clang": 5}, 20: {"gcc": 10, "clang": 10}}


def how_to_replace(compiler: Compiler, for_nvcc: bool) -> str:
    """Returns the words that complete "install another compiler and ...".

    They name a variable or flag that takes precedence over the one that chose this compiler.
    """
    if for_nvcc and compiler.origin in ("NVCC_APPEND_FLAGS", "nvcc-flags"):
        return f"name it in the -ccbin of {compiler.origin}"
    return f"set {'CUDAHOSTCXX' if for_nvcc else 'CXX'} to it"


def too_old(compiler: Compiler, torch: Torch | None, for_nvcc: bool) -> ArchfitError | None:
    standard = least_standard(torch)
    oldest = _OLDEST[standard][compiler.kind]
    if compiler.kind == "gcc" and torch and satisfies(torch.version, ">=2.14"):
        oldest = 11  # torch's headers check __cplusplus, which gcc 10 sets too low for C++20
    if compiler.major is None or compiler.major >= oldest:
        return None
    return ArchfitError(
        f"{compiler} is too old: {f'torch {torch.version}' if torch else 'archfit'} needs "
        f"C++{standard}, and so {compiler.kind} {oldest} or later",
        "install a newer one (apt install g++-12, conda-forge's gxx=12, or a compiler module) and "
        + how_to_replace(compiler, for_nvcc),
    )


def too_new(compiler: Compiler, toolkit: Toolkit) -> ArchfitError | None:
    """Returns an error if nvcc does not support this gcc, or None.

    Raise it only after a trial compile has failed, since a flag can make nvcc accept the compiler.
    """
    if compiler.kind != "gcc" or not toolkit.max_gcc or (compiler.major or 0) <= toolkit.max_gcc:
        return None
    return ArchfitError(
        f"nvcc {toolkit.version} accepts gcc up to {toolkit.max_gcc}, and this is {compiler}",
        f"install g++-{toolkit.max_gcc} and {how_to_replace(compiler, for_nvcc=True)}",
    )
