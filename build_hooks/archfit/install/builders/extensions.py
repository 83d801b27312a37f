"""Turns what `child/capture.py` took from a setup.py into extensions that archfit can compile."""

import os
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from archfit.config.declarations import Extension, Source
from archfit.config.flags import header_folders, with_header_paths, without_threads
from archfit.config.validation import COMPILED_SUFFIXES
from archfit.gpu.targets import parse_targets, split_list
from archfit.install.builders.command_lines import read_command
from archfit.install.builders.gencode import (
    Code,
    Selection,
    codes_for,
    select_codes,
    select_for_each,
    split_codes,
)
from archfit.install.builders.variables import ARCH_LIST, arch_list_of
from archfit.planning.plan import Plan
from archfit.planning.units import CUTLASS_GB
from archfit.support.errors import ArchfitError

_LTO = {"-dlto", "--dlink-time-opt"}


@dataclass(frozen=True)
class CapturedExtension:
    """Describes an extension that a setup.py declared, as `child/capture.py` reports it."""

    name: str
    sources: list[str]
    for_torch: bool
    nvcc_flags: list[str]
    # The rest is known only once build_ext runs.
    python_flags: list[str] = field(default_factory=list)
    cxx_flags: list[str] = field(default_factory=list)
    dlink_flags: list[str] | None = None
    link_flags: list[str] = field(default_factory=list)
    compiles_c_as_cxx: bool = False
    # If the script writes the compile commands itself, this has each source's command and its
    # working directory.
    commands: dict[str, tuple[list[str], str]] = field(default_factory=dict)

    def own_flags(self, source: str) -> list[str]:
        """Returns the flags in the command that the script wrote for this source."""
        words, folder = self.commands[source]
        if not (command := read_command(words, Path(folder))):
            raise ArchfitError(
                f"archfit cannot read the command that its script has written for {source}",
                "add --as-is with the package's name, so that it builds itself",
            )
        return with_header_paths(command.flags, lambda path: os.path.join(folder, path))

    @property
    def cuda_sources(self) -> list[str]:
        return [source for source in self.sources if source.endswith(".cu")]


def selection_for(captured: CapturedExtension, plan: Plan, arch_list: str) -> Selection:
    """Chooses the GPU architectures to compile an extension for.

    `arch_list` is TORCH_CUDA_ARCH_LIST as the script left it. If the script changed it, it stands
    for the package's architectures where the nvcc flags name none.
    """
    if not captured.cuda_sources:
        return Selection(())
    if plan.toolkit is None:
        raise ArchfitError(
            f"{captured.name} has CUDA sources, but this build has no CUDA",
            "install a CUDA build of torch, and name a target, as in --archs 9.0",
        )
    if captured.commands:
        each = {s: split_codes(captured.own_flags(s))[0] for s in captured.cuda_sources}
        return select_for_each(each, plan.targets, plan.toolkit.capabilities)
    offered = split_codes(captured.nvcc_flags)[0]
    if not offered and arch_list != arch_list_of(plan.targets):
        named = (word for word in split_list(arch_list, ARCH_LIST) if word.lower() != "native")
        offered = codes_for(parse_targets(" ".join(named), f"the script's {ARCH_LIST}"))
    return select_codes(offered, plan.targets, plan.toolkit.capabilities)


def _with_codes(
    captured: CapturedExtension,
    flags: Sequence[str],
    codes: Sequence[Code],
    rename: Callable[[str], str],
) -> tuple[list[str], list[str]]:
    """Returns nvcc's compile flags and device link flags, with `codes` as the architectures."""
    compiling = without_threads(split_codes(flags)[1])
    if set(compiling) & _LTO:  # Together with -gencode, nvcc takes LTO only as `code=lto_NN`.
        compiling = [flag for flag in compiling if flag not in _LTO]
        codes = [replace(code, kind="lto") if code.kind == "sm" else code for code in codes]
    linking = split_codes(captured.dlink_flags or ())[1]
    if not any(code.kind == "lto" for code in codes):
        # torch always adds -dlto, and with NVIDIA's wheels nvlink cannot find its optimizer.
        linking = [flag for flag in linking if flag not in _LTO]
    linked = {replace(code, kind="sm") if code.kind == "lto" else code for code in codes}
    linking = [f"-L{rename(flag[2:])}" if flag[:2] == "-L" else flag for flag in linking]
    linking += [code.flag for code in sorted(linked)] if linking else []
    return [*compiling, *(code.flag for code in codes)], linking


def _without_debug_information(
    python_flags: Sequence[str], environ: Mapping[str, str]
) -> list[str]:
    """Removes the -g that comes from Python's own build flags, unless CFLAGS has it too.

    It would slow each compile and enlarge the wheel.
    """
    asked = shlex.split(environ.get("CFLAGS", ""))
    return [flag for flag in python_flags if flag != "-g" or flag in asked]


def stable_names(root: Path, scratch: Path) -> Callable[[str], str]:
    """Returns a function that spells a path in the same way in every build.

    `scratch` is a new folder in each build, so paths under it or `root` become relative to `root`.
    """

    def rename(path: str) -> str:
        if not os.path.isabs(path):
            return path
        if Path(path).is_relative_to(scratch) or Path(path).is_relative_to(root):
            return os.path.relpath(path, root)
        return os.path.realpath(path)

    return rename


def to_extension(
    captured: CapturedExtension,
    selection: Selection,
    threads: int,
    rename: Callable[[str], str],
    environ: Mapping[str, str],
) -> Extension:
    """Converts a captured extension into archfit's own description of one.

    `threads` is how many targets of one source may be compiled at once.
    """
    for source in captured.sources:
        if not source.endswith(COMPILED_SUFFIXES):
            raise ArchfitError(
                f"{captured.name} has the source {source}, which archfit cannot compile",
                "add --as-is with the package's name, so that it builds itself",
            )
    threads = min(threads, len({code.source for code in selection.codes}))
    nvcc, dlink = _with_codes(captured, captured.nvcc_flags, selection.codes, rename)
    nvcc += [f"--threads={threads}"] if threads > 1 else []
    cxx = [*_without_debug_information(captured.python_flags, environ), *captured.cxx_flags]
    folders = [flag for flag in captured.link_flags if flag.startswith("-L") and flag != "-L"]
    has_cutlass = any(Path(d, "cutlass", "cutlass.h").is_file() for d in header_folders(nvcc))
    memory = CUTLASS_GB if has_cutlass else None

    def to_source(path: str) -> Source:
        source = Source(rename(path), memory=memory if path.endswith(".cu") else None)
        if not captured.commands:
            return source
        flags = with_header_paths(captured.own_flags(path), rename)
        if path not in selection.by_source:
            return replace(source, cxx_flags=tuple(_without_debug_information(flags, environ)))
        own = _with_codes(captured, flags, selection.by_source[path], rename)[0]
        targets = Selection(selection.by_source[path]).targets
        return replace(source, nvcc_flags=tuple(own), archs=tuple(map(str, targets)))

    if captured.commands:
        cxx, nvcc = [], []
    return Extension(
        captured.name,
        tuple(map(to_source, captured.sources)),
        cxx_flags=tuple(with_header_paths(cxx, rename)),
        nvcc_flags=tuple(with_header_paths(nvcc, rename)) if captured.cuda_sources else (),
        link_flags=tuple(
            rename(flag) if flag.endswith((".a", ".o")) else flag
            for flag in captured.link_flags
            if flag not in folders
        ),
        library_dirs=tuple(rename(flag.removeprefix("-L")) for flag in folders),
        has_complete_flags=True,
        targets=selection.targets,
        dlink_flags=tuple(dlink) if captured.cuda_sources else (),
        compiles_c_as_cxx=captured.compiles_c_as_cxx,
    )
