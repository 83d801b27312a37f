"""Whether the host compilers suit torch and nvcc, as far as their versions tell."""

from archfit.planning.standard import least_standard
from archfit.probes.compiler import Compiler
from archfit.probes.toolkit import Toolkit
from archfit.probes.torch import Torch
from archfit.support.errors import ArchfitError
from archfit.support.versions import satisfies

# The first releases that take each -std flag.
_OLDEST = {17: {"gcc": 7, "clang": 5}, 20: {"gcc": 10, "clang": 10}}


def how_to_replace(compiler: Compiler, for_nvcc: bool) -> str:
    """Completes "install another compiler and ...", with a name that beats the present one."""
    if for_nvcc and compiler.origin in ("NVCC_APPEND_FLAGS", "nvcc-flags"):
        return f"name it in the -ccbin of {compiler.origin}"
    return f"set {'CUDAHOSTCXX' if for_nvcc else 'CXX'} to it"


def too_old(compiler: Compiler, torch: Torch | None, for_nvcc: bool) -> ArchfitError | None:
    standard = least_standard(torch)
    oldest = _OLDEST[standard][compiler.kind]
    if compiler.kind == "gcc" and torch and satisfies(torch.version, ">=2.14"):
        oldest = 11  # its headers check __cplusplus, which gcc 10 leaves below C++20's
    if compiler.major is None or compiler.major >= oldest:
        return None
    return ArchfitError(
        f"{compiler} is too old: {f'torch {torch.version}' if torch else 'archfit'} needs "
        f"C++{standard}, and so {compiler.kind} {oldest} or later",
        "install a newer one (apt install g++-12, conda-forge's gxx=12, or a compiler module) and "
        + how_to_replace(compiler, for_nvcc),
    )


def too_new(compiler: Compiler, toolkit: Toolkit) -> ArchfitError | None:
    """Raise it only once a trial has failed: a flag can make nvcc accept it."""
    if compiler.kind != "gcc" or not toolkit.max_gcc or (compiler.major or 0) <= toolkit.max_gcc:
        return None
    return ArchfitError(
        f"nvcc {toolkit.version} accepts gcc up to {toolkit.max_gcc}, and this is {compiler}",
        f"install g++-{toolkit.max_gcc} and {how_to_replace(compiler, for_nvcc=True)}",
    )
