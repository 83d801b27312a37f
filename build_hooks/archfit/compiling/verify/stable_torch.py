"""Checks that a binary built with `torch-stable-abi` uses only torch's stable ABI."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from archfit.compiling.verify.elf import Linkage, read_linkage
from archfit.config.declarations import Extension
from archfit.planning.plan import Plan
from archfit.probes.torch import Torch
from archfit.support.errors import ArchfitError
from archfit.support.files import read_text
from archfit.support.processes import run
from archfit.support.versions import major_minor

Release = tuple[int, int]

_SHIM_HEADERS = (
    "torch/csrc/stable/c/*.h",
    "torch/csrc/inductor/aoti_torch/c/*.h",
    "torch/csrc/inductor/aoti_torch/generated/*.h",
)
_SHIM = re.compile(r"\b(?:aoti_)?torch_\w+")
_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.S)
_GUARD = re.compile(r"TORCH_FEATURE_VERSION\s*>=\s*TORCH_VERSION_(\d+)_(\d+)_")
# This matches mangled names that mention a torch namespace, and torch's THP Python bindings.
_INTERNAL = re.compile(r"_Z\w*?(?<!\d)(2at|3c10|5torch|6caffe2)|THP")
_ALWAYS: Release = (0, 0)
# The headers declare these with no version guard, but the libraries of torch 2.9 lack them.
_UNGUARDED_SINCE_2_10 = re.compile(
    r"aoti_torch_(\w+_to_ivalue|delete_c10_value_object|cuda_caching_allocator_raw_\w+)"
)


def _declared_shims(header: str) -> Iterator[tuple[str, Release]]:
    """Yields each C function in a header, with the release that its version guards require."""
    guards = [_ALWAYS]
    for line in _COMMENT.sub("", header).replace("\\\n", " ").splitlines():
        directive = re.match(r"\s*#\s*(if|el|endif)?", line)
        if directive is None:
            yield from ((name, max(guards)) for name in _SHIM.findall(line))
            continue
        if directive[1] in ("el", "endif"):
            guards.pop()
        if directive[1] in ("if", "el"):
            guard = _GUARD.search(line)
            guards.append((int(guard[1]), int(guard[2])) if guard else _ALWAYS)


def shim_releases(torch: Torch) -> dict[str, Release]:
    """Returns each C function of the stable ABI, with the first torch release that has it."""
    headers = (h for d in torch.include_dirs for pattern in _SHIM_HEADERS for h in d.glob(pattern))
    found = [pair for header in headers for pair in _declared_shims(read_text(header))]
    releases = dict(sorted(found, reverse=True))  # the earliest release comes last and wins
    for name in filter(_UNGUARDED_SINCE_2_10.fullmatch, releases):
        releases[name] = max(releases[name], (2, 10))
    return releases


def _exported(torch: Torch, patterns: Iterable[str]) -> set[str]:
    files: Iterable[Path] = (f for d in torch.library_dirs for p in patterns for f in d.glob(p))
    return {name for file in files for name in read_linkage(file).exports}


def _demangled(plan: Plan, symbols: list[str]) -> list[str]:
    """Returns the first five symbols, demangled if c++filt works."""
    done = run(["c++filt", *symbols[:5]], plan.environ)
    return [f"{name:.200}" for name in (symbols[:5] if done.status else done.stdout.splitlines())]


def check_stable_abi(plan: Plan, extension: Extension, oldest: str, linkage: Linkage) -> None:
    assert plan.torch, "a project with torch-stable-abi uses torch"
    promise = f"{extension.name} is built for the stable ABI of torch {oldest}, but uses"
    releases = shim_releases(plan.torch)
    unknown = {n for n in linkage.imports - set(releases) if _INTERNAL.match(n) or _SHIM.match(n)}
    # The project's own libraries may use such names too, so only those that torch exports count.
    if unknown and (unstable := unknown & _exported(plan.torch, ("libc10*.so", "libtorch*.so"))):
        raise ArchfitError(
            "\n  ".join([f"{promise} symbols outside it:", *_demangled(plan, sorted(unstable))]),
            "use only torch/csrc/stable and torch/headeronly, in static libraries too, "
            "or drop torch-stable-abi",
        )
    if newer := sorted(
        n for n in linkage.imports if releases.get(n, _ALWAYS) > major_minor(oldest)
    ):
        major, minor = max(releases[name] for name in newer)
        raise ArchfitError(
            f"{promise} functions that came later: {', '.join(newer[:5])}",
            f'do without them, or set torch-stable-abi = "{major}.{minor}"',
        )


def check_without_bindings(plan: Plan, extension: Extension, linkage: Linkage) -> None:
    """Raises if an abi3 module uses libtorch_python, which is built for one Python version."""
    used = set(filter(_INTERNAL.match, linkage.imports))
    if plan.torch and used and (used := used & _exported(plan.torch, ["libtorch_python.so"])):
        used -= _exported(plan.torch, ("libc10*.so", "libtorch_cpu.so", "libtorch_cuda.so"))
        if used:
            problem = f"{extension.name} is an abi3 module, but uses torch's Python bindings:"
            raise ArchfitError(
                "\n  ".join([problem, *_demangled(plan, sorted(used))]),
                "register its functions as operators with TORCH_LIBRARY, or drop py-limited-api",
            )
