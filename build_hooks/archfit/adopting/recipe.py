"""All that shaped a wheel, and whether another node would have asked for the same."""

import functools
import os
import re
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from importlib.metadata import Distribution
from pathlib import Path

from packaging.utils import canonicalize_name
from packaging.version import Version

import archfit
from archfit.adopting.binaries import newest_symbol_versions
from archfit.adopting.fit import unserved
from archfit.adopting.fitting_builder import FittingBuilder
from archfit.adopting.node import Node
from archfit.gpu.targets import join, parse_targets
from archfit.support.files import digest_bytes, digest_of

_FLAG_VARIABLES = (
    "CPPFLAGS",
    "CFLAGS",
    "CXXFLAGS",
    "LDFLAGS",
    "NVCC_PREPEND_FLAGS",
    "NVCC_APPEND_FLAGS",
)
# The script sees the plan's values for these, or they only pace the build.
_PLANNED = re.compile(r"PATH|CUDA_(HOME|PATH)|TORCH_CUDA_ARCH_LIST|MAX_JOBS|_?ARCHFIT_\w+")
# These tell where a job runs. They count only if a script asks for one by name.
_OF_THE_JOB = re.compile(
    r"_|HOST(NAME)?|HOME|USER|LOGNAME|MAIL|SHELL|SHLVL|(OLD)?PWD|TMP(DIR)?|TEMP|TERM\w*|DISPLAY"
    r"|COLUMNS|LINES|LS_COLORS|PS1|VIRTUAL_ENV\w*|LD_LIBRARY_PATH|(CUDA|NVIDIA)_VISIBLE_DEVICES"
    r"|GPU_DEVICE_ORDINAL|(LOCAL_|NODE_)?RANK"
    r"|(SLURM|SLURMD|SRUN|PBS|LSB|PMI|PMIX|OMPI|SSH|XDG|DBUS|KUBERNETES|TMUX|PIP|UV)_?\w*"
)
# They shape a wheel only through what the recipe holds anyway.
_KNOWN_PROGRAMS = re.compile(r"nvcc|git|[cg]\+\+|g?cc|clang(\+\+)?|which|uname|ldd|nproc")
# torch counts by itself, and the others put nothing of their own into a binary.
_ALWAYS_THERE = {"torch", "setuptools", "wheel", "packaging", "pip", "ninja", "jinja2", "tomli"}


@dataclass(frozen=True)
class Recipe:
    common: dict[str, str]  # must be the same on every node
    toolchain: dict[str, str]  # must be the same where a node names one
    asked: tuple[str, ...]
    targets: tuple[str, ...]
    compiled_for: tuple[str, ...]
    variables: dict[str, str]  # hashed, since a value may be a secret
    any_variable_counts: bool
    packages: dict[str, tuple[str, ...]]  # the versions that a node may have; "" is none
    files: dict[str, str]  # those outside the source tree
    looked_for: dict[str, str]  # there too
    cpu: str  # empty unless the wheel is for one model
    c_library: dict[str, str]


@functools.cache
def _archfit_digest() -> str:
    root = Path(archfit.__file__).parent
    files = sorted(file for file in root.rglob("*") if file.suffix in (".py", ".h", ".j2"))
    return digest_of([digest_bytes(file.read_bytes()) for file in files])[:12]


def _common(builder: FittingBuilder) -> dict[str, str]:
    node, torch = builder.node, builder.node.machine.torch
    has_no_cuda = node.settings.cuda == "off" or (node.lock and not node.lock.targets)
    return {
        "archfit": _archfit_digest(),
        "Python": node.interpreter.abi,
        "torch": f"{torch.version} with CUDA {torch.cuda}, ABI {torch.cxx11_abi:d}"
        if torch
        else "",
        # With none installed, this is the one that an archfit project fetches to build with.
        "torch-version": "" if torch else node.settings.torch_version or "",
        "cuda": "off" if has_no_cuda else "",
        **{name: node.environ.get(name, "").strip() for name in _FLAG_VARIABLES},
        "--config-settings": digest_of(builder.config)[:12] if builder.config else "",
        **builder.shaping_settings(),
    }


def _hashed(name: str, environ: Mapping[str, str]) -> str:
    return digest_of(name, environ[name])[:32] if name in environ else ""


def _any_that_counts(environ: Mapping[str, str]) -> set[str]:
    return {n for n in environ if not (_PLANNED.fullmatch(n) or _OF_THE_JOB.fullmatch(n))}


def _provider(name: str, installed: Mapping[str, Distribution]) -> str:
    """The package that has this name or this module; else the name itself."""
    if canonicalize_name(name) in installed:
        return canonicalize_name(name)
    listed = re.compile(rf"^{re.escape(name)}(/|\.py,|\.[\w.-]*so,)", re.M)
    owners = (key for key, d in installed.items() if listed.search(d.read_text("RECORD") or ""))
    return next(owners, name)


def _version(name: str, installed: Mapping[str, Distribution]) -> str:
    provider = installed.get(_provider(name, installed))
    return provider.version if provider else ""


def _packages(builder: FittingBuilder) -> dict[str, tuple[str, ...]]:
    users, seen = builder.node.interpreter.installed(), builder.environment.installed()
    required, root = builder.environment.required, builder.original.root
    own = {file.stem for folder in (root, root / "src") for file in folder.glob("*")}
    names = {_provider(name, seen) for name in (*(builder.reads.modules - own), *required)}
    allowed = {name: {_version(name, users), _version(name, seen)} for name in names}
    for name in required & names:  # a node that lacks a declared requirement would fetch it
        allowed[name].add("")
    return {name: tuple(sorted(allowed[name])) for name in sorted(names - _ALWAYS_THERE)}


def _outside(builder: FittingBuilder, paths: Iterable[str | Path]) -> dict[str, Path]:
    """By name. What is near the source tree goes by its place relative to it."""
    node, root = builder.node, builder.original.root
    toolkits = (toolkit.root for toolkit in node.machine.toolkits if toolkit.root != Path("/usr"))
    elsewhere = [node.scratch, root, *map(Path, ("/proc", "/sys", "/dev", *node.interpreter.path))]
    elsewhere += [Path(archfit.__file__).parent, *toolkits]
    return {
        os.path.relpath(path, root) if os.path.commonpath([path, root]) != "/" else str(path): path
        for path in {builder.original_of(Path(path)).resolve() for path in paths}
        if not (any(map(path.is_relative_to, elsewhere)) or root.is_relative_to(path))
    }


def _content(path: Path) -> str:
    """A digest of a file, or of the names in a folder. Empty if there is neither."""
    try:
        if path.is_dir():
            return digest_of(sorted({*os.listdir(path)} - {"__pycache__"}))
        return digest_bytes(path.read_bytes()) if path.is_file() else ""
    except PermissionError:
        return ""


def _presence(path: Path) -> str:
    return "present" if os.path.exists(path) else ""


def recipe_of(builder: FittingBuilder, wheel: Path) -> Recipe:
    node, made, reads = builder.node, builder.made, builder.reads
    common = _common(builder)
    # What another program reads cannot be seen.
    programs = (Path(program).name for program in reads.programs)
    reads_any = reads.lists_variables or not all(map(_KNOWN_PROGRAMS.fullmatch, programs))
    names = {name for name in reads.variables if not _PLANNED.fullmatch(name)}
    names |= _any_that_counts(node.environ) if reads_any else set()
    flags = (*made.flags, *(common[name] for name in _FLAG_VARIABLES))
    is_for_this_cpu = "/proc/cpuinfo" in reads.files or any("=native" in flag for flag in flags)
    read = _outside(builder, (*made.sources, *reads.files))
    looked_for = _outside(builder, reads.looked_for)
    with zipfile.ZipFile(wheel) as archive:
        libraries = (name for name in archive.namelist() if re.search(r"\.so(\.\d+)*$", name))
        c_library = newest_symbol_versions(map(archive.read, libraries))
    return Recipe(
        common,
        node.named_toolchain() | made.toolchain,
        asked=tuple(map(str, node.asked.value)),
        targets=tuple(map(str, made.targets)),
        compiled_for=tuple(map(str, made.compiled_for)),
        variables={name: _hashed(name, node.environ) for name in sorted(names)},
        any_variable_counts=reads_any,
        packages=_packages(builder),
        files={name: _content(path) for name, path in read.items()},
        looked_for={name: _presence(path) for name, path in looked_for.items()},
        cpu=node.machine.limits.cpu_model if is_for_this_cpu else "",
        c_library=c_library,
    )


def _serves_targets(recipe: Recipe, node: Node) -> bool:
    """Named targets must be the same. For detected GPUs, a wheel with more targets will do."""
    asked = node.asked
    if recipe.asked == tuple(map(str, asked.value)):
        return True
    targets, compiled_for = (
        parse_targets(" ".join(names), "the store")
        for names in (recipe.targets, recipe.compiled_for)
    )
    was_built_for_them = set(asked.value) <= {target.plain for target in targets}
    runs = not (
        compiled_for and unserved(compiled_for, asked.value, recipe.toolchain.get("toolkit"))
    )
    return asked.origin == "gpus" and was_built_for_them and runs


def differences(recipe: Recipe, builder: FittingBuilder) -> Iterator[str]:
    """Each reason not to use that wheel here. It completes "the stored wheel ..."."""
    node, environ = builder.node, builder.node.environ
    for label, here in _common(builder).items():
        if (there := recipe.common.get(label, "")) != here:
            yield f"has {label} {there or 'unset'}, and this node {here or 'unset'}"
    if not _serves_targets(recipe, node):
        theirs = ", ".join(recipe.targets) or "no GPU"
        yield f"is for {theirs}, and this node asks for {join(node.asked.value) or 'no target'}"
    locked = node.lock.torch if node.lock else None
    if locked and node.machine.torch and locked != node.machine.torch.identity:
        yield f"is not for the lock's torch {locked}"
    names = {*recipe.variables, *(_any_that_counts(environ) if recipe.any_variable_counts else ())}
    for name in sorted(names):
        if recipe.variables.get(name, "") != _hashed(name, environ):
            yield f"was built with another value of {name}"
    installed = node.interpreter.installed() if recipe.packages else {}
    for name, versions in recipe.packages.items():
        if (version := _version(name, installed)) not in versions:
            theirs = " or ".join(filter(None, versions)) or "absent"
            yield f"was built with {name} {theirs}, and here it is {version or 'absent'}"
    for stored, state_of in ((recipe.files, _content), (recipe.looked_for, _presence)):
        for name, there in stored.items():
            here = state_of(builder.original.root / name)
            # A node that only installs need not have a system's headers.
            if here != there and (here or not os.path.isabs(name)):
                yield f"was built {'from another' if there else 'without'} {name}"
    if recipe.cpu and recipe.cpu != node.machine.limits.cpu_model:
        yield f"is for the processor {recipe.cpu}"
    offered = newest_symbol_versions(path.read_bytes() for path in node.interpreter.c_libraries)
    for name, needed in recipe.c_library.items():
        if Version(needed) > Version(offered.get(name, "0")):
            yield f"needs {name} {needed}, and this node has {offered.get(name, 'none')}"
    for label, here in node.named_toolchain().items():
        there = recipe.toolchain.get(label, "")
        if there != here and (there or label != "toolkit"):  # without CUDA, any toolkit will do
            yield f"has {label} {there or 'unset'}, and this node names {here}"
