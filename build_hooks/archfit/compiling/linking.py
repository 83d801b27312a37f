"""The linker's command line, and what it says about symbols that nothing defines."""

import re
from collections.abc import Sequence
from pathlib import Path

from archfit.compiling.step import Step
from archfit.compiling.view import in_view
from archfit.config.declarations import AdoptedExtension, Extension
from archfit.config.project import is_cuda_library, uses_cuda
from archfit.planning.plan import Plan
from archfit.probes.libraries import DRIVER
from archfit.support.console import say
from archfit.support.errors import ArchfitError

_TORCH_LIBRARIES = ("c10", "torch", "torch_cpu", "torch_python")
_TORCH_CUDA_LIBRARIES = ("c10_cuda", "torch_cuda")
_UNDEFINED = re.compile(r"undefined (?:reference to [`'‘](.+)['’]|symbol: (.+))$", re.M)  # noqa: RUF001
_FIX_FOR_OWN = (
    "add the source or library that defines them (archs or when may have left it out); "
    'if another module supplies them at run time, set link-flags = ["-Wl,-z,undefs"]'
)
_FIX_FOR_ADOPTED = (
    "try a release of the package that supports this torch; "
    "if another module supplies them at run time, set LDFLAGS=-Wl,-z,undefs"
)


def _cuda_library(plan: Plan, extension: Extension, name: str) -> list[str]:
    if library := plan.cuda_libraries.get(name):
        return [f"-L{in_view(plan, library.directory)}", library.flag]
    if name != DRIVER:
        return [f"-l{name}"]
    raise ArchfitError(
        f"{extension.name} links -lcuda, but there is no driver and the toolkit has no stub of it",
        "install the stub (cuda-driver-dev in apt and conda-forge; NVIDIA's wheels have none), "
        "or add its directory to LIBRARY_PATH",
    )


def torch_libraries(plan: Plan) -> list[Path]:
    """The files that a link with torch reads."""
    names = _TORCH_LIBRARIES + (_TORCH_CUDA_LIBRARIES if plan.toolkit else ())
    root = plan.torch.root if plan.torch else None
    return [root / "lib" / f"lib{name}.so" for name in names] if root else []


def library_flags(plan: Plan, extension: Extension, with_torch: bool, with_cuda: bool) -> list[str]:
    torch = plan.torch if with_torch else None
    toolkit = plan.toolkit if with_cuda else None
    flags = [f"-L{in_view(plan, plan.project.root / d)}" for d in extension.library_dirs]
    # In their own order: --whole-archive and its kin apply to what follows them.
    for flag in (
        *extension.link_flags,
        *(f"-l{name}" for name in extension.libraries),
        *plan.flags.link,
    ):
        name = flag.removeprefix("-l")
        if name == flag or not is_cuda_library(name):
            flags.append(flag)
        elif toolkit:
            flags += _cuda_library(plan, extension, name)
    flags.append("-Wl,--as-needed")
    if torch and torch.root:
        libraries = _TORCH_LIBRARIES + (_TORCH_CUDA_LIBRARIES if toolkit else ())
        flags += [f"-L{in_view(plan, torch.root / 'lib')}", *(f"-l{name}" for name in libraries)]
    if toolkit:
        # With torch, share the runtime that it has loaded; without, depend on none.
        runtime = "cudart" if torch else "cudart_static"
        flags += [*_cuda_library(plan, extension, runtime), "-ldl", "-lrt"]
    return [*flags, "-pthread", *(["-fopenmp"] if extension.openmp else [])]


def link_step(
    plan: Plan, extension: Extension, objects: Sequence[Step], output: str, with_torch: bool
) -> Step:
    with_cuda = any(step.kind == "cuda" for step in objects) or uses_cuda(extension)
    flags = ["-shared", "-Wl,-z,defs", "-Wl,--warn-unresolved-symbols"]
    flags += library_flags(plan, extension, with_torch, with_cuda)
    inputs = tuple(step.output for step in objects)
    return Step(extension.name, "link", plan.compiler.command, tuple(flags), inputs, output)


def undefined_symbols(printed: str) -> list[str]:
    """From the linker's warnings, less those that the interpreter supplies."""
    names = dict.fromkeys(first or second for first, second in _UNDEFINED.findall(printed))
    return [name for name in names if not name.startswith(("Py", "_Py"))]


def check_symbols(extension: Extension, binary: bytes, printed: str) -> None:
    """Stops now what would otherwise fail at import."""
    # With no entry point at all, it is a library for torch.ops.load_library or ctypes.
    modules = {name.decode() for name in re.findall(rb"\0PyInit_(\w+)\0", binary)}
    # Another project may load a module in those ways too, under any name.
    is_adopted, wanted = isinstance(extension, AdoptedExtension), extension.name.rpartition(".")[2]
    if modules and wanted not in modules and not is_adopted:
        raise ArchfitError(
            f"{extension.name} could not be imported: its sources define the module {min(modules)}",
            f"call it {wanted} there (with torch: TORCH_EXTENSION_NAME), or rename the extension",
        )
    missing = undefined_symbols(printed)
    if is_adopted:  # torch loads its OpenMP for everyone, and packages rely on that
        missing = [name for name in missing if not name.startswith(("omp_", "GOMP_"))]
    if cpp := [name for name in missing if re.search(r"::|\(| ", name)]:
        raise ArchfitError(
            "\n  ".join([f"{extension.name} uses C++ symbols that nothing defines:", *cpp[:5]]),
            _FIX_FOR_ADOPTED if is_adopted else _FIX_FOR_OWN,
        )
    if missing:  # torch loads some C libraries, cuBLAS among them, for everyone
        say(
            f"warning: {extension.name} uses {', '.join(missing[:5])}, which none of its libraries "
            "defines; the import fails unless something has loaded them"
        )
