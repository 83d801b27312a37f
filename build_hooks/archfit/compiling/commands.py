"""The compiler's command line for each unit."""

import re
import shlex
from pathlib import Path

from archfit.compiling.step import Roots, Step
from archfit.config.flag_paths import anchored, header_directories
from archfit.config.project import uses_cuda
from archfit.gpu.targets import gencode_flags, join
from archfit.planning.plan import Plan
from archfit.planning.standard import least_standard, split_standard, with_standard
from archfit.planning.units import Unit, memory_of
from archfit.probes.compiler import Compiler
from archfit.probes.toolkit import Toolkit
from archfit.probes.torch import Torch
from archfit.support.errors import ArchfitError
from archfit.support.files import digest_of
from archfit.support.versions import major_minor

_OWN_HEADERS = Path(__file__).resolve().parents[1] / "include"
_SEARCH_VARIABLES = ("CPATH", "CPLUS_INCLUDE_PATH", "C_INCLUDE_PATH", "LIBRARY_PATH")
# As torch's own builder defines them: its half types clash with CUDA's conversions.
_TORCH_NVCC_MACROS = (
    "__CUDA_NO_HALF_OPERATORS__",
    "__CUDA_NO_HALF_CONVERSIONS__",
    "__CUDA_NO_BFLOAT16_CONVERSIONS__",
    "__CUDA_NO_HALF2_OPERATORS__",
)


def tool_identity(plan: Plan, compiler: Compiler, flags: list[str]) -> list[str]:
    """What the command line does not show. Paths of tools are left out: their versions count."""
    identity = [compiler.version, compiler.banner, *(w for w in compiler.command if w[0] == "-")]
    identity += [plan.environ.get(variable, "") for variable in _SEARCH_VARIABLES]
    if any("=native" in flag for flag in flags):
        identity.append(plan.limits.cpu_model)
    return identity


def rendered_dir(plan: Plan) -> Path:
    return plan.build_dir / "rendered"


def _system_headers(
    plan: Plan, unit: Unit, torch: Torch | None
) -> tuple[dict[str, Path], list[Path]]:
    """The roots that the unit sees, and the directories of other people's headers in them."""
    roots = {"python": plan.tools.python_include}
    directories = []
    with_cuda = plan.toolkit and (uses_cuda(unit.extension) or unit.suffix == ".cu")
    if torch and torch.root:
        roots["torch"] = torch.root
        directories += [torch.root / "include", torch.root / "include/torch/csrc/api/include"]
    elif plan.tools.pybind11_include:  # a source that sees torch must use torch's own copy
        roots["pybind11"] = plan.tools.pybind11_include
        directories.append(plan.tools.pybind11_include)
    if with_cuda and plan.cutlass:
        roots["cutlass"] = plan.cutlass.root
        directories += plan.cutlass.include_dirs
    if with_cuda and plan.toolkit and plan.toolkit.include:
        roots["toolkit"] = plan.toolkit.root
        if unit.suffix != ".cu":
            directories += plan.toolkit.host_include_dirs
        if torch and torch.root:
            # Last, so that they supply cuBLAS and its kin but never the runtime's headers.
            roots["nvidia"] = torch.root.parent / "nvidia"
            directories += torch.nvidia_include_dirs
    return roots, [*directories, plan.tools.python_include]


def _macros(plan: Plan, unit: Unit, torch: Torch | None) -> list[str]:
    extension = unit.extension
    macros = [*extension.define_macros, *(extension.cuda_macros if plan.cuda else ())]
    if torch:
        macros += [
            f"TORCH_EXTENSION_NAME={extension.name.rpartition('.')[2]}",
            "TORCH_API_INCLUDE_EXTENSION_H",
            f"_GLIBCXX_USE_CXX11_ABI={int(torch.cxx11_abi)}",
            *torch.pybind11_macros,
            *(_TORCH_NVCC_MACROS if unit.suffix == ".cu" else ()),
        ]
    return macros


def _host_flags(plan: Plan, unit: Unit, torch: Torch | None) -> list[str]:
    ambient = plan.flags.c if unit.suffix == ".c" else plan.flags.cxx
    own = ["-O3", "-DNDEBUG", "-fPIC", *(["-fopenmp"] if unit.extension.openmp else [])]
    flags = [
        *own,
        *split_standard(ambient)[2],
        *anchored(plan.project.root, unit.extension.cxx_flags),
    ]
    flags += [f"-D{macro}" for macro in _macros(plan, unit, torch)]
    if unit.suffix == ".c":
        return ["-x", "c", *split_standard(flags)[2]]
    return with_standard(flags, least_standard(torch))


def _nvcc_flags(
    plan: Plan, unit: Unit, torch: Torch | None, output: str
) -> tuple[list[str], dict[str, str]]:
    flags = ["-O3", "--expt-relaxed-constexpr", "-Xcompiler=-fPIC", *gencode_flags(unit.targets)]
    flags += ["-Xcompiler=-fopenmp"] if unit.extension.openmp else []
    flags += [*plan.flags.nvcc, *anchored(plan.project.root, unit.extension.nvcc_flags)]
    # nvcc hands -D to a shell and splits it at commas; a header keeps any value as it is.
    awkward = []
    for macro in _macros(plan, unit, torch):
        if re.fullmatch(r"[\w=.+-]+", macro, re.ASCII):
            flags.append(f"-D{macro}")
        else:
            name, has_value, value = macro.partition("=")
            awkward.append(f"#define {name} {value if has_value else 1}\n")
    side_files = {f"{output}.macros.h": "".join(awkward)} if awkward else {}
    flags += [word for name in side_files for word in ("-include", name)]
    return with_standard(flags, least_standard(torch)), side_files


def _reproducible_flags(toolkit: Toolkit, output: str, hide_source_path: bool) -> list[str]:
    """Without these, the process id and the source's directory end up in symbol names."""
    flags = ["--objdir-as-tempdir"]
    if major_minor(toolkit.version) >= (13, 0):
        flags.append(f"--frandom-seed={int(digest_of(output)[:7], 16)}")
    if hide_source_path:
        flags += ["-Xcudafe", f"--orig_src_path_name={output}"]
    return flags


def _safe(name: str) -> str:
    return re.sub(r"[^\w.-]", "_", name, flags=re.ASCII)


def compile_step(plan: Plan, unit: Unit, hide_source_path: bool = True) -> Step:
    torch = plan.torch if unit.source.torch else None
    source = (rendered_dir(plan) if unit.source.is_template else plan.project.root) / unit.name
    output = (
        f"objects/{_safe(unit.extension.name)}/{_safe(source.name)}.{digest_of(unit.name)[:6]}.o"
    )
    project_dirs = [(plan.project.root / d).resolve() for d in unit.extension.include_dirs]
    if unit.source.is_template:  # it may include what lies beside it, as any source may
        project_dirs.append((plan.project.root / unit.source.path).parent)
    own_flags = unit.extension.nvcc_flags if unit.suffix == ".cu" else unit.extension.cxx_flags
    flag_dirs = [d.resolve() for d in header_directories(plan.project.root, own_flags)]
    directories, system_dirs = _system_headers(plan, unit, torch)
    roots = Roots(
        {
            "project": plan.project.root,
            "build": plan.build_dir,
            "plugin": _OWN_HEADERS,
            **directories,
        }
    )
    if unit.suffix == ".cu":
        assert plan.toolkit, "a plan with targets and nothing missing has a toolkit"
        _refuse_shell_characters([source, *project_dirs, *system_dirs, plan.build_dir])
        compiler = plan.cuda_host_compiler
        flags, side_files = _nvcc_flags(plan, unit, torch, output)
        flags += _reproducible_flags(plan.toolkit, output, hide_source_path)
        identity = [plan.toolkit.version, plan.toolkit.fingerprint]
        # A response file spares these paths nvcc's two rounds of unquoting.
        side_files[f"{output}.rsp"] = shlex.join(roots.prefix_map_flags())
        tool = [str(plan.toolkit.nvcc), f"-Xcompiler=@{output}.rsp"]
        if not any(flag.startswith(("-ccbin", "--compiler-bindir")) for flag in flags):
            tool += ["-ccbin", compiler.executable]
    else:
        compiler, flags, side_files, identity = (
            plan.compiler,
            _host_flags(plan, unit, torch),
            {},
            [],
        )
        tool = [*compiler.command, *roots.prefix_map_flags()]
    flags += [f"-I{directory}" for directory in (rendered_dir(plan), *project_dirs, _OWN_HEADERS)]
    flags += [word for directory in system_dirs for word in ("-isystem", str(directory))]
    flags += ["-MD", "-MF", f"{output}.d", "-c", str(source), "-o", output]
    return Step(
        label=unit.name + (f" for {join(unit.targets)}" if unit.suffix == ".cu" else ""),
        command=(*plan.launcher, *tool, *flags),
        output=output,
        inputs=(source,),
        roots=roots,
        identity=(*identity, *tool_identity(plan, compiler, flags), *map(roots.hide, flags)),
        header_dirs=tuple(
            dict.fromkeys([source.parent, rendered_dir(plan), *project_dirs, *flag_dirs])
        ),
        side_files=side_files,
        memory=memory_of(plan, unit),
    )


def _refuse_shell_characters(paths: list[Path]) -> None:
    for path in paths:
        if character := re.search(r'[$`"\\]', str(path)):
            raise ArchfitError(
                f"nvcc passes paths through a shell, so it cannot use the {character[0]} in {path}",
                "move it to a path without that character",
            )
