"""Builds the linker's command line, and checks its output for undefined symbols."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path

from archfit.compiling.step import Outcome, Step
from archfit.compiling.view import OBJECTS, in_view
from archfit.config.declarations import Extension
from archfit.config.project import is_cuda_library, uses_cuda
from archfit.planning.plan import Plan
from archfit.probes.libraries import DRIVER
from archfit.support.console import say
from archfit.support.errors import ArchfitError

DRIVER_STUB = f"{OBJECTS}/driver"  # the folder where driver_stub.py puts libcuda.so
_TORCH_LIBRARIES = ("c10", "torch", "torch_cpu")
_TORCH_BINDINGS = "torch_python"
_TORCH_CUDA_LIBRARIES = ("c10_cuda", "torch_cuda")
_RUNTIME, _STATIC_RUNTIME = "cudart", "cudart_static"
_RUNTIME_SYMBOL = re.compile(r"_*cuda[A-Z]\w+$")
_UNDEFINED = re.compile(r"undefined (?:reference to [`'‘](.+)['’]|symbol: (.+))$", re.M)  # noqa: RUF001
_FIX = (
    "add the source or library that defines them (archs or when may have left it out), or try a "
    "release that supports this torch; if another module supplies them at run time, add "
    "-Wl,-z,undefs to link-flags or LDFLAGS"
)


LinkJob = tuple[Extension, Sequence[Step], str, bool]  # the arguments of `link_step`


def _cuda_library(plan: Plan, name: str) -> list[str]:
    if library := plan.cuda_libraries.get(name):
        return [f"-L{in_view(plan, library.directory)}", library.flag]
    return [*([f"-L{DRIVER_STUB}"] if name == DRIVER else []), f"-l{name}"]


def _torch_library_names(with_bindings: bool, with_cuda: bool) -> list[str]:
    bindings = [_TORCH_BINDINGS] if with_bindings else []
    return [*_TORCH_LIBRARIES, *bindings, *(_TORCH_CUDA_LIBRARIES if with_cuda else ())]


def torch_libraries(plan: Plan) -> list[Path]:
    """Returns the paths of torch's libraries that a link reads."""
    names = _torch_library_names(not plan.project.config.torch_stable_abi, bool(plan.toolkit))
    folders = plan.torch.library_dirs if plan.torch else []
    return [folder / f"lib{name}.so" for folder in folders for name in names]


def _runtime(plan: Plan, is_static: bool) -> list[str]:
    """Returns the flags that link the CUDA runtime.

    For a shared runtime they name the file that torch loads, which may be older than the toolkit's.
    """
    flags = _cuda_library(plan, _STATIC_RUNTIME if is_static else _RUNTIME)
    if not is_static and plan.torch and plan.torch.runtime:
        flags[-1] = in_view(plan, plan.torch.runtime)
    return flags


def library_flags(
    plan: Plan, extension: Extension, with_torch: bool, with_cuda: bool, own_runtime: bool = False
) -> list[str]:
    """Returns the linker's flags for all libraries of an extension.

    An extension with torch shares torch's CUDA runtime, unless `own_runtime` or the stable ABI
    calls for a static copy.
    """
    torch = plan.torch if with_torch else None
    toolkit = plan.toolkit if with_cuda else None
    is_stable = bool(plan.project.config.torch_stable_abi)
    own_runtime = own_runtime or is_stable  # a later torch may use another major CUDA version
    flags = [f"-L{in_view(plan, plan.project.root / d)}" for d in extension.library_dirs]
    # Keep the given order: flags such as --whole-archive apply to the libraries after them.
    for flag in (
        *extension.link_flags,
        *(f"-l{name}" for name in extension.libraries),
        *plan.flags.link,
    ):
        name = flag.removeprefix("-l")
        if name == flag or not is_cuda_library(name):
            flags.append(flag)
        elif toolkit and name == _RUNTIME:
            flags += _runtime(plan, own_runtime)
        elif toolkit:
            flags += _cuda_library(plan, name)
    flags.append("-Wl,--as-needed")
    if torch and torch.root:
        libraries = _torch_library_names(not (is_stable or extension.py_limited_api), bool(toolkit))
        # libstdc++ goes first: torch exports parts of it that another release may lack.
        if is_stable:
            flags.append("-lstdc++")
        flags += [f"-L{in_view(plan, folder)}" for folder in torch.library_dirs]
        flags += [f"-l{name}" for name in libraries]
    if toolkit:
        flags += [*_runtime(plan, own_runtime or not torch), "-ldl", "-lrt"]
    return [*flags, "-pthread", *(["-fopenmp"] if extension.openmp else [])]


def link_step(
    plan: Plan,
    extension: Extension,
    objects: Sequence[Step],
    output: str,
    with_torch: bool,
    own_runtime: bool = False,
) -> Step:
    with_cuda = any(step.kind == "cuda" for step in objects) or uses_cuda(extension)
    with_cuda |= extension.has_complete_flags and with_torch  # it was given CUDA's headers
    flags = ["-shared", "-Wl,-z,defs", "-Wl,--warn-unresolved-symbols"]
    if plan.toolkit and any(step.kind == "device link" for step in objects):
        # Dynamic parallelism needs libcudadevrt, which calls the runtime and so must precede it.
        archives = (folder / "libcudadevrt.a" for folder in plan.toolkit.library_dirs)
        flags += [in_view(plan, file) for file in archives if file.is_file()][:1]
    flags += library_flags(plan, extension, with_torch, with_cuda, own_runtime)
    inputs = tuple(step.output for step in objects)
    return Step(extension.name, "link", plan.compiler.command, tuple(flags), inputs, output)


def link_with_runtime(
    plan: Plan, jobs: Sequence[LinkJob], run: Callable[[Sequence[Step]], list[Outcome]]
) -> list[Outcome]:
    """Links each job, and returns the outcomes.

    An extension that calls functions missing from torch's CUDA runtime is linked again with the
    toolkit's static runtime.
    """
    outcomes = run([link_step(plan, *job) for job in jobs])
    for index, job in enumerate(jobs):
        lacking = list(filter(_RUNTIME_SYMBOL.match, undefined_symbols(outcomes[index].printed)))
        if lacking and plan.torch and plan.toolkit and _STATIC_RUNTIME in plan.cuda_libraries:
            (again,) = run([link_step(plan, *job, own_runtime=True)])
            if lacking[0] not in undefined_symbols(again.printed):
                outcomes[index] = again
                say(
                    f"{job[0].name} uses {lacking[0]}, which the CUDA {plan.torch.cuda} runtime of "
                    f"torch lacks, so it holds its own copy of {plan.toolkit.version}'s"
                )
    return outcomes


def undefined_symbols(printed: str) -> list[str]:
    """Returns the symbols that the linker reported as undefined, except Python's own."""
    names = dict.fromkeys(first or second for first, second in _UNDEFINED.findall(printed))
    return [name for name in names if not name.startswith(("Py", "_Py"))]


def check_symbols(plan: Plan, extension: Extension, binary: bytes, printed: str) -> None:
    """Raises if a binary's module name or undefined symbols would make its import fail."""
    # A binary with no PyInit function is a library for torch.ops.load_library or ctypes.
    modules = {name.decode() for name in re.findall(rb"\0PyInit_(\w+)\0", binary)}
    # Another project's package may load even a module that way, so its name is not checked.
    is_declared, wanted = not extension.has_complete_flags, extension.name.rpartition(".")[2]
    if modules and wanted not in modules and is_declared:
        raise ArchfitError(
            f"{extension.name} could not be imported: its sources define the module {min(modules)}",
            f"name the module {wanted} in the sources (with torch: TORCH_EXTENSION_NAME), "
            "or rename the extension",
        )
    if is_declared and "__cudaRegisterLinkedBinary" in printed:
        raise ArchfitError(
            f"{extension.name} links relocatable device code that has not been device-linked",
            "set dlink = true, and name each static library that holds such code in libraries",
        )
    # Undefined C symbols are left to the load check, since torch loads OpenMP and cuBLAS globally.
    # If a dependency has libraries, so are all C++ symbols outside torch's namespaces.
    is_fatal = re.compile(r"^(c10|at|torch)::" if plan.dependency_files else r"::|\(| ").search
    if cpp := list(filter(is_fatal, undefined_symbols(printed))):
        raise ArchfitError(
            "\n  ".join([f"{extension.name} uses C++ symbols that nothing defines:", *cpp[:5]]),
            _FIX,
        )
