"""Passes the plan to a package's build code, in the variables that such code usually reads."""

import os
import re
import shlex
from collections.abc import Iterable, Mapping
from pathlib import Path

from archfit.gpu.targets import Target
from archfit.planning.plan import Plan

ARCH_LIST = "TORCH_CUDA_ARCH_LIST"
_NOT_A_SWITCH = re.compile(r"PATH|HOME|CC|CXX|\w*FLAGS|MAX_JOBS|CUDA_\w+|_.*|.*[a-z].*")


def unset_switches(read: Iterable[str], environ: Mapping[str, str]) -> str:
    """Lists the variables that a script read, that are unset, and that may enable a feature."""
    unset = set(read) - {*environ, ARCH_LIST}
    return ", ".join(sorted(name for name in unset if not _NOT_A_SWITCH.fullmatch(name)))


def arch_list_of(targets: Iterable[Target]) -> str:
    return ";".join(map(str, targets))


def _prepended(first: Path, environ: Mapping[str, str], name: str, default: str = "") -> str:
    return os.pathsep.join(filter(None, [str(first), environ.get(name, default)]))


def with_toolkit(environ: Mapping[str, str], plan: Plan) -> dict[str, str]:
    """Returns `environ` with the toolkit and targets, for a script that runs no compiler."""
    if (toolkit := plan.toolkit) is None:
        unwanted = (ARCH_LIST, "CUDA_HOME", "CUDA_PATH", "FORCE_CUDA")
        return {name: value for name, value in environ.items() if name not in unwanted}
    return {
        **environ,
        ARCH_LIST: arch_list_of(plan.targets),
        "CUDA_HOME": str(toolkit.root),
        "CUDA_PATH": str(toolkit.root),
        "PATH": _prepended(toolkit.nvcc.parent, environ, "PATH", os.defpath),
    }


def for_jobs(jobs: int) -> dict[str, str]:
    return {"MAX_JOBS": str(jobs), "CMAKE_BUILD_PARALLEL_LEVEL": str(jobs)}


def _for_cmake(target: Target) -> str:
    return f"{target.number}{target.suffix}" + ("" if target.ptx else "-real")


def with_all_tools(environ: Mapping[str, str], plan: Plan) -> dict[str, str]:
    """Returns `environ` with all the planned tools, for a build that runs the compilers itself."""
    variables = with_toolkit(environ, plan) | {"CXX": shlex.join(plan.compiler.command)}
    if plan.torch and plan.torch.root:
        variables["CMAKE_PREFIX_PATH"] = _prepended(plan.torch.root, environ, "CMAKE_PREFIX_PATH")
    if toolkit := plan.toolkit:
        variables |= {
            "CUDAARCHS": ";".join(map(_for_cmake, plan.targets)),
            "CUDACXX": str(toolkit.nvcc),
            "CUDAHOSTCXX": plan.cuda_host_compiler.executable,
            "CUDAToolkit_ROOT": str(toolkit.root),
        }
    return variables | for_jobs(plan.jobs_for_unknown_sources)


def for_libraries(
    environ: Mapping[str, str], link_folder: Path, runtime_folders: Iterable[Path]
) -> dict[str, str]:
    """Returns the variables that lead the linker and the loader to CUDA's libraries.

    `link_folder` goes in LIBRARY_PATH, because CMake would otherwise write it into the RPATH.
    """
    flags = shlex.join(
        [f"-Wl,-rpath-link,{link_folder}", *(f"-Wl,-rpath,{folder}" for folder in runtime_folders)]
    )
    folders = [str(link_folder), str(link_folder / "stubs"), environ.get("LIBRARY_PATH")]
    return {
        "LIBRARY_PATH": os.pathsep.join(filter(None, folders)),
        "LDFLAGS": f"{environ.get('LDFLAGS', '')} {flags}".strip(),
    }
