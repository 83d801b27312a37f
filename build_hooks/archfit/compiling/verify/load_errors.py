"""Turns a dynamic loader's error into a message that names the library at fault and the fix."""

import re
from collections.abc import Sequence
from pathlib import Path

from archfit.config.declarations import Extension
from archfit.planning.plan import Plan
from archfit.support.errors import ArchfitError
from archfit.support.processes import run
from archfit.support.versions import parse_version

SKIP_HINT = "if the wheel is for another machine, load-check=off skips this check"
_OLD_LIBRARY = re.compile(r"(.+?): version `(\w+?)_[\d.]+' not found \(required by (.+)\)")
_UNDEFINED = re.compile(r"undefined symbol: ([^\s,]+)")
_CONDA_PACKAGES = {"libstdc++": "libstdcxx-ng", "libgcc_s": "libgcc-ng", "libgomp": "libgomp"}


def missing_library(error: str) -> str | None:
    match = re.match(r"(.+?): cannot open shared object file", error)
    return match[1] if match else None


def _newest_version(library: Path, family: str) -> str:
    """Returns the newest symbol version of a family, such as GLIBCXX, that a file mentions."""
    numbers = re.findall(rf"\0{family}_(\d+(?:\.\d+)+)(?=\0)".encode(), library.read_bytes())
    return max((n.decode() for n in numbers), key=parse_version, default="none")


def _too_old(plan: Plan, library: Path, family: str, needed: str) -> tuple[str, str]:
    """Returns the problem and the fix for a library that lacks a needed symbol version."""
    name, compiler = library.name.partition(".so")[0], plan.compiler
    real = library.resolve()
    problem = (
        f"{compiler} makes code that needs {family}_{needed} of {name}, but "
        f"{plan.environment.python} loads {real}, which goes up to {_newest_version(real, family)}"
    )
    older = "build with an older compiler, through CXX"
    if family == "GLIBC":
        return problem, "build with this system's compiler, or with conda's for an older sysroot"
    if name in _CONDA_PACKAGES and (real.parents[1] / "conda-meta").is_dir():
        package = f"'{_CONDA_PACKAGES[name]}>={compiler.major if compiler.kind == 'gcc' else 0}'"
        return problem, f"conda install -p {real.parents[1]} -c conda-forge {package}, or {older}"
    asking = [*compiler.command, f"-print-file-name={library.name}"]
    own = Path(run(asking, plan.environ).stdout.strip())
    if own.is_absolute() and own.resolve() != real:
        return problem, f"put {own.resolve().parent} first in LD_LIBRARY_PATH, or {older}"
    return problem, f"upgrade {name}, or {older}"


def _undefined(plan: Plan, symbol: str, loaded: Sequence[Path]) -> tuple[str, str]:
    """Returns the problem and the fix for an undefined symbol."""
    runtime = next((path for path in loaded if path.name.startswith("libcudart")), None)
    if re.match(r"_*cuda[A-Z]", symbol) and runtime and plan.toolkit and plan.torch:
        return (
            f"nvcc {plan.toolkit.version} makes code that needs {symbol}, which {runtime} lacks; "
            f"torch {plan.torch.version} loads that, and was built with CUDA {plan.torch.cuda}",
            f"point CUDA_HOME at a CUDA {plan.torch.cuda} toolkit, "
            "or take an older runtime out of LD_LIBRARY_PATH",
        )
    return (
        f"it needs the symbol {symbol}, which no loaded library defines",
        "link the library that defines it, and check that LD_LIBRARY_PATH holds no older copy; "
        "if another module supplies it at run time, add -Wl,-z,undefs to link-flags or LDFLAGS",
    )


def explain(plan: Plan, extension: Extension, error: str, loaded: Sequence[Path]) -> ArchfitError:
    if old := _OLD_LIBRARY.match(error):
        # The loader names the first missing version, but the user needs to know the newest.
        library, family, requirer = old.groups()
        problem, fix = _too_old(
            plan, Path(library), family, _newest_version(Path(requirer), family)
        )
    elif undefined := _UNDEFINED.search(error):
        problem, fix = _undefined(plan, undefined[1], loaded)
    elif library := missing_library(error):
        problem = f"it needs {library}, which {plan.environment.python} cannot find"
        fix = (
            "add its folder to LD_LIBRARY_PATH, or link with -Wl,-rpath,FOLDER "
            "($ORIGIN is the folder of the installed binary)"
        )
    else:
        problem, fix = error, "see `archfit doctor`"
    return ArchfitError(
        f"{extension.name} was built, but cannot be loaded: {problem}", f"{fix}; {SKIP_HINT}"
    )
