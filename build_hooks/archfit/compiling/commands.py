"""Builds the compiler's command line for each translation unit."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePath
from typing import Literal

from archfit.compiling.device_link import device_link_step, with_relocation
from archfit.compiling.lean.folders import pruning_for
from archfit.compiling.line_info import host_wrapper, records_file_times
from archfit.compiling.step import Step, scratch_of
from archfit.compiling.view import OBJECTS, OWN_HEADERS, RENDERED, SPARE_CUDA_HEADERS, in_view
from archfit.config.declarations import Extension
from archfit.config.flags import (
    header_folders,
    macros_named_in,
    split_host_compiler,
    with_header_paths,
)
from archfit.config.project import uses_cuda
from archfit.gpu.targets import gencode_flags, join
from archfit.planning.plan import Plan
from archfit.planning.standard import least_standard, split_standard, with_standard
from archfit.planning.units import Unit
from archfit.probes.compiler import LAST_NVCC_FLAGS, Compiler
from archfit.probes.toolkit import Toolkit
from archfit.probes.torch import Torch
from archfit.support.errors import ArchfitError
from archfit.support.files import digest_of
from archfit.support.versions import major_minor

Kind = Literal["c", "c++", "cuda"]

_SHELL_CHARACTERS = '$`"\\\n'
_PLAIN_MACRO = re.compile(r"[\w=.+-]+", re.ASCII)
# torch.utils.cpp_extension defines these too: torch's half types clash with CUDA's conversions.
_TORCH_NVCC_MACROS = (
    "__CUDA_NO_HALF_OPERATORS__",
    "__CUDA_NO_HALF_CONVERSIONS__",
    "__CUDA_NO_BFLOAT16_CONVERSIONS__",
    "__CUDA_NO_HALF2_OPERATORS__",
)


def _gets_cuda_headers(plan: Plan, unit: Unit) -> bool:
    """Returns whether the unit gets CUDA's headers.

    An extension from another project's setup.py (`has_complete_flags`) gets them even if it has no
    kernel, because such scripts expect a whole toolkit.
    """
    extension = unit.extension
    return bool(plan.toolkit) and (
        uses_cuda(extension) or extension.has_complete_flags or unit.suffix == ".cu"
    )


def _system_headers(plan: Plan, unit: Unit, torch: Torch | None) -> list[Path]:
    """Returns the unit's third-party include folders, such as torch's, CUDA's and Python's."""
    folders = []
    with_cuda = _gets_cuda_headers(plan, unit)
    if torch and torch.root:
        folders += torch.include_dirs
    elif plan.tools.pybind11_include:  # a source with torch must use torch's own pybind11
        folders.append(plan.tools.pybind11_include)
    if with_cuda and plan.cutlass:
        folders += plan.cutlass.include_dirs
    if with_cuda and plan.toolkit and plan.toolkit.include:
        # For a .cu file, `compile_step` passes the first folder with -I, as nvcc itself does.
        folders += plan.toolkit.include_dirs[1 if unit.suffix == ".cu" else 0 :]
        # These follow the toolkit, so they supply library headers such as cuBLAS's but never the
        # CUDA runtime's.
        if torch:
            folders += torch.nvidia_include_dirs
        folders.append(SPARE_CUDA_HEADERS)
    return [*folders, plan.tools.python_include]


def _declared_macros(plan: Plan, extension: Extension) -> list[str]:
    return [*extension.define_macros, *(extension.cuda_macros if plan.cuda else ())]


def _stable_abi_macros(plan: Plan, unit: Unit, torch: Torch | None) -> list[str]:
    """Returns the macros that restrict Python's and torch's headers to their stable ABIs."""
    macros = []
    if oldest := unit.extension.py_limited_api:
        macros.append("Py_LIMITED_API=0x{:02x}{:02x}0000".format(*major_minor(oldest)))
    if torch and (oldest := plan.project.config.torch_stable_abi):
        macros.append(
            "TORCH_TARGET_VERSION=0x{:02x}{:02x}000000000000".format(*major_minor(oldest))
        )
        macros += ["USE_CUDA"] if _gets_cuda_headers(plan, unit) else []
    return macros


def _module_macros(plan: Plan, unit: Unit, torch: Torch | None) -> list[str]:
    """Returns the macros that go after the project's flags, as in torch.utils.cpp_extension."""
    macros = _stable_abi_macros(plan, unit, torch)
    if torch is None:
        return macros
    return [
        *macros,
        f"TORCH_EXTENSION_NAME={unit.extension.name.rpartition('.')[2]}",
        "TORCH_API_INCLUDE_EXTENSION_H",
        f"_GLIBCXX_USE_CXX11_ABI={int(torch.cxx11_abi)}",
        *torch.pybind11_macros,
    ]


def _define_flags(macros: Iterable[str]) -> list[str]:
    return [f"-D{macro}" for macro in macros]


def _stable_path_flags(compiler: Compiler) -> list[str]:
    """Returns the flag that keeps system headers' paths in the view.

    Without it, gcc replaces such a path with the real one whenever that is shorter.
    """
    return ["-fno-canonical-system-headers"] if compiler.kind == "gcc" else []


def _is_c(unit: Unit) -> bool:
    return unit.suffix == ".c" and not unit.extension.compiles_c_as_cxx


def _host_flags(plan: Plan, unit: Unit, torch: Torch | None) -> list[str]:
    extension = unit.extension
    ambient = split_standard(plan.flags.c if _is_c(unit) else plan.flags.cxx)[2]
    # -Qunused-arguments stops clang from warning about -I and -D when it gets preprocessed text.
    first = [*(_stable_path_flags(plan.compiler) or ["-Qunused-arguments"]), *ambient]
    if extension.has_complete_flags:
        flags = [*first, *extension.cxx_flags]
    else:
        flags = ["-O3", "-DNDEBUG", "-fPIC", *(["-fopenmp"] if extension.openmp else []), *first]
        flags += [*_define_flags(_declared_macros(plan, extension)), *extension.cxx_flags]
        flags += _define_flags(_module_macros(plan, unit, torch))
    if _is_c(unit):
        return ["-x", "c", *split_standard(flags)[2]]
    return with_standard(flags, least_standard(torch))


def _declared_nvcc_flags(plan: Plan, unit: Unit, torch: Torch | None) -> tuple[list[str], str]:
    """Returns nvcc's flags for an extension that an archfit project declares, and a header's text.

    The header defines the macros whose values -D would mangle, because nvcc splits -D at commas and
    passes it to a shell.
    """
    extension = unit.extension
    changed = macros_named_in([*extension.nvcc_flags, *plan.flags.nvcc_last])
    early = [*_declared_macros(plan, extension), *(_TORCH_NVCC_MACROS if torch else ())]
    # The header is read after all flags, so leave out macros that are redefined or undefined later.
    latest = {macro.partition("=")[0]: macro for macro in early}
    early = [macro for name, macro in latest.items() if name not in changed]
    late = _module_macros(plan, unit, torch)
    flags = ["-O3", "--expt-relaxed-constexpr", "-Xcompiler=-fPIC", *gencode_flags(unit.targets)]
    flags += ["-Xcompiler=-fopenmp"] if extension.openmp else []
    flags += [*plan.flags.nvcc_first, *_define_flags(filter(_PLAIN_MACRO.fullmatch, early))]
    flags += [*extension.nvcc_flags, *_define_flags(filter(_PLAIN_MACRO.fullmatch, late))]
    complex_macros = (m.partition("=") for m in (*early, *late) if not _PLAIN_MACRO.fullmatch(m))
    return flags, "".join(
        f"#define {name} {value if sign else 1}\n" for name, sign, value in complex_macros
    )


def _nvcc_flags(
    plan: Plan, unit: Unit, torch: Torch | None, output: str
) -> tuple[list[str], dict[str, str]]:
    """Returns nvcc's flags, and the text of each file that must be written for them, by path."""
    if unit.extension.has_complete_flags:
        flags, header = [*plan.flags.nvcc_first, *unit.extension.nvcc_flags], ""
    else:
        flags, header = _declared_nvcc_flags(plan, unit, torch)
    if plan.cuda_host_compiler.origin in (LAST_NVCC_FLAGS, "nvcc-flags"):
        flags = list(split_host_compiler(flags)[1])
    flags += _xcompiler_flags(plan.cuda_host_compiler) if not _names_host_compiler(flags) else []
    flags += plan.flags.nvcc_last
    if not unit.extension.has_complete_flags:
        flags = with_relocation(flags, unit.extension.dlink)
    side_files = {f"{output}.macros.h": header} if header else {}
    flags += [word for name in side_files for word in ("-include", name)]
    if not _names_host_compiler(flags):
        host = plan.cuda_host_compiler.executable
        if records_file_times(flags):
            host, script = host_wrapper(host, output)
            side_files[host] = script
        flags += ["-ccbin", host]
        flags += [f"-Xcompiler={flag}" for flag in _stable_path_flags(plan.cuda_host_compiler)]
    return with_standard(flags, least_standard(torch)), side_files


def _names_host_compiler(nvcc_flags: Sequence[str]) -> bool:
    return bool(split_host_compiler(nvcc_flags)[0])


def _xcompiler_flags(compiler: Compiler) -> list[str]:
    """Turns the flags in `CXX="g++ -B dir"` into -Xcompiler options.

    They are escaped, because nvcc splits them at commas and passes them to a shell.
    """
    flags = (flag for flag in split_standard(compiler.flags)[2] if not flag.startswith("-Wl,"))
    return ["-Xcompiler=" + re.sub(r"[^\w/.=+@:-]", _escaped_for_nvcc, flag) for flag in flags]


def _escaped_for_nvcc(character: re.Match[str]) -> str:
    """Escapes a character twice: once for nvcc, and once for the shell that nvcc runs."""
    return "\\\\" + ("\\" if character[0] in ',"\\' else "") + character[0]


def _reproducible_flags(toolkit: Toolkit, output: str, hide_source_path: bool) -> list[str]:
    """Returns the flags that keep nvcc's process id and the source's folder out of symbol names."""
    flags = ["--keep"]  # the cache also needs the preprocessed files that this keeps
    if major_minor(toolkit.version) >= (13, 0):
        flags.append(f"--frandom-seed={int(digest_of(output)[:7], 16)}")
    if hide_source_path:
        flags += ["-Xcudafe", f"--orig_src_path_name={output}"]
    return flags


def _safe(name: str) -> str:
    return re.sub(r"[^\w.-]", "_", name, flags=re.ASCII)[:100]


def compile_step(plan: Plan, unit: Unit, hide_source_path: bool = True) -> Step:
    """Returns the step that compiles one unit to an object file."""
    root, extension = plan.project.root, unit.extension
    torch = plan.torch if unit.source.torch else None
    source = (
        f"{RENDERED}/{unit.name}" if unit.source.is_template else in_view(plan, root / unit.name)
    )
    tag = digest_of(extension.name, source)[:8]
    output = f"{OBJECTS}/{_safe(extension.name)}/{_safe(PurePath(source).name)}.{tag}.o"
    own = [root / folder for folder in extension.include_dirs]
    # A rendered source may include headers that lie beside its template.
    if unit.source.is_template:
        own.append((root / unit.source.path).parent)
    own_folders = [RENDERED, *(in_view(plan, folder) for folder in (*own, OWN_HEADERS))]
    if extension.has_complete_flags:  # its flags already name its include folders
        own_folders = []
    system_folders = [in_view(plan, folder) for folder in _system_headers(plan, unit, torch)]
    kind: Kind
    if unit.suffix == ".cu":
        assert plan.toolkit, "a plan with targets and nothing missing has a toolkit"
        # nvcc adds this folder itself, but by its real path if a launcher runs nvcc by that path.
        own_folders += [in_view(plan, folder) for folder in plan.toolkit.include_dirs[:1]]
        kind, tool = "cuda", [in_view(plan, plan.toolkit.nvcc)]
        flags, side_files = _nvcc_flags(plan, unit, torch, output)
        if not {"-keep", "--keep"} & set(flags) or not any("-keep-dir" in f for f in flags):
            flags.append(f"--keep-dir={scratch_of(output)}")
        flags += _reproducible_flags(plan.toolkit, output, hide_source_path)
        real_source = plan.build_dir / unit.name if unit.source.is_template else root / unit.name
        _refuse_characters(
            _SHELL_CHARACTERS, [str(real_source), plan.cuda_host_compiler.executable]
        )
        _refuse_characters(_SHELL_CHARACTERS + "',", [*own_folders, *system_folders])
    else:
        kind, tool = "c" if _is_c(unit) else "c++", list(plan.compiler.command)
        flags, side_files = _host_flags(plan, unit, torch), {}
    flags = with_header_paths(flags, lambda p: in_view(plan, Path(p)) if p.startswith("/") else p)
    # Repeating a folder from the flags with -isystem would change its place in the search order.
    if extension.has_complete_flags:
        system_folders = [f for f in system_folders if f not in header_folders(flags)]
    flags += [f"-I{folder}" for folder in own_folders]
    flags += [word for folder in system_folders for word in ("-isystem", folder)]
    return Step(
        label=unit.name + (f" for {join(unit.targets)}" if unit.suffix == ".cu" else ""),
        kind=kind,
        tool=tuple(tool),
        flags=tuple(flags),
        inputs=(source,),
        output=output,
        side_files=side_files,
        memory=plan.memory_of(unit),
        threads=plan.threads_of(unit),
        pruning=pruning_for(plan, kind),
    )


def cmake_step(
    plan: Plan, kind: Kind, command: Sequence[str], source: str, name: str, hide_source_path: bool
) -> Step:
    """Returns the step for a compile command that CMake wrote.

    `name` distinguishes it from other commands for the same source.
    """
    (tool, *flags), file = command, _safe(PurePath(source).name)
    output = f"{OBJECTS}/{file}.{digest_of(source, name)[:12]}.o"
    if kind == "cuda":
        assert plan.toolkit, "the caller has checked that"
        flags = [*plan.flags.nvcc_first, *flags, *plan.flags.nvcc_last]
        flags += [f"-Xcompiler={flag}" for flag in _stable_path_flags(plan.cuda_host_compiler)]
        flags.append(f"--keep-dir={scratch_of(output)}")
        flags += _reproducible_flags(plan.toolkit, output, hide_source_path)
    else:
        flags += _stable_path_flags(plan.compiler)
    torch_folders = (
        {in_view(plan, folder) for folder in plan.torch.include_dirs} if plan.torch else set()
    )
    if kind != "c" and torch_folders & set(header_folders(flags)):
        flags = with_standard(flags, least_standard(plan.torch))
    pruning = pruning_for(plan, kind)
    return Step(source, kind, (tool,), tuple(flags), (source,), output, pruning=pruning)


def device_links(plan: Plan, extension: Extension, objects: Sequence[Step]) -> list[Step]:
    """Returns a list with the device link that these objects need, or an empty list."""
    output = f"{objects[0].output}.device-link.o"
    host = _xcompiler_flags(plan.cuda_host_compiler)
    return list(filter(None, [device_link_step(plan, extension, objects, output, host)]))


def _refuse_characters(characters: str, paths: list[str]) -> None:
    for path in paths:
        if found := next((c for c in path if c in characters), None):
            raise ArchfitError(
                f"nvcc splits paths and passes them to a shell, so it cannot use the {found!r} "
                f"in {path}",
                "move it to a path without that character",
            )
