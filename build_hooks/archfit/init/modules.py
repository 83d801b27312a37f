"""Converts one extension of a setup.py to `[tool.archfit]` entries, without what archfit adds."""

import collections
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from archfit.config.flags import header_folders, with_header_paths, without_threads
from archfit.install.builders.gencode import Code, split_codes
from archfit.planning.standard import TORCH_FREE_STANDARD, split_standard

_TORCH_LIBRARIES = ("c10", "c10_cuda", "torch", "torch_cpu", "torch_cuda", "torch_python")
_SUPPLIED = re.compile(
    r"--?expt-relaxed-constexpr|-fPIC|(-Xcompiler|--compiler-options)[= ]'?-fPIC'?"
    r"|-D ?(TORCH_API_INCLUDE_EXTENSION_H|TORCH_EXTENSION_NAME|_GLIBCXX_USE_CXX11_ABI"
    r"|PYBIND11_(COMPILER_TYPE|STDLIB|BUILD_ABI)|Py_LIMITED_API)(=.*)?"
)
_TAKES_A_FLAG = re.compile(r"-X[a-z]+|--[a-z]+-options")
_TARGET_VERSION = re.compile(r"-D ?TORCH_TARGET_VERSION=0x(\w\w)(\w\w)0{12}\w*")
_LIMITED_API = re.compile(r"Py_LIMITED_API=0x03(\w\w)")
_SUPPLIED_FOLDER = "<supplied>"
_USED_AT_RUN_TIME = re.compile(r"-D|.*-rpath(?!-link)")
_PATH_KEYS = ("sources", "include-dirs", "library-dirs")


@dataclass(frozen=True)
class Entry:
    """One source, folder, macro or library, or one flag with its argument."""

    key: str
    words: tuple[str, ...]
    repeat: int = 0  # earlier equal entries; a repeat matters, as in -DX -UX -DX


@dataclass(frozen=True)
class Module:
    """One extension, as one run of setup.py declared it."""

    entries: tuple[Entry, ...]
    keys: Mapping[str, Any]  # the single-valued keys, such as dlink and py-limited-api
    for_torch: bool
    links_cuda: bool
    stable_abi: str | None
    codes: tuple[Code, ...] = field(compare=False)  # -gencode flags, which archfit replaces
    compiles_c_as_cxx: bool = False
    depends: tuple[str, ...] = field(default=(), compare=False)
    optional: bool = field(default=False, compare=False)

    @property
    def paths(self) -> Iterator[str]:
        """Yields every file and folder that the extension names."""
        for entry in self.entries:
            yield from entry.words if entry.key in _PATH_KEYS else header_folders(entry.words)

    @property
    def sources(self) -> list[str]:
        return [entry.words[0] for entry in self.entries if entry.key == "sources"]

    @property
    def has_kernels(self) -> bool:
        return any(source.endswith(".cu") for source in self.sources)


@dataclass(frozen=True)
class PathRewriter:
    """Rewrites the paths that setup.py used in the temporary copy, for use in the real project."""

    root: Path  # the copy of the project that setup.py ran in
    top: Path  # the folder above that copy, which mirrors the project's parent folders
    supplied: Sequence[Path]  # the folders of torch, the toolkit and Python, which archfit adds
    original: Path  # the real project

    def rename(self, text: str) -> str:
        """Returns the path to write: relative if it is in or near the project, and else absolute.

        A path inside torch, the toolkit or Python becomes `_SUPPLIED_FOLDER`, so that it can be
        dropped.
        """
        path = Path(os.path.normpath(self.root / text))
        spellings = (path, path.resolve())
        if any(p.is_relative_to(folder) for p in spellings for folder in self.supplied):
            return _SUPPLIED_FOLDER
        is_near = path.is_relative_to(self.top) and "site-packages" not in path.parts
        return os.path.relpath(path, self.root) if is_near else str(path)

    def in_flag(self, flag: tuple[str, ...]) -> tuple[str, ...]:
        """Rewrites the project's paths inside a flag whose meaning is not known."""
        root = str(self.root)
        if _USED_AT_RUN_TIME.match(" ".join(flag)):  # the working directory is unknown at run time
            return tuple(word.replace(root, str(self.original)) for word in flag)
        return tuple(word.replace(f"{root}/", "").replace(root, ".") for word in flag)


def _with_arguments(words: Sequence[str]) -> list[tuple[str, ...]]:
    """Groups command-line words into flags, each with its argument if it has one."""
    flags: list[tuple[str, ...]] = []
    for word in words:
        awaits = flags and len(flags[-1]) == 1 and flags[-1][0].startswith("-")
        if awaits and (_TAKES_A_FLAG.fullmatch(flags[-1][0]) or not word.startswith("-")):
            flags[-1] += (word,)
        else:
            flags.append((word,))
    return flags


def _own_flags(words: Sequence[str], rewriter: PathRewriter) -> list[tuple[str, ...]]:
    """Returns the compiler flags that the project must keep, without those that archfit adds."""
    dialect, year, others = split_standard(with_header_paths(words, rewriter.rename))
    if dialect != "c" or year > TORCH_FREE_STANDARD:  # else archfit picks the standard
        others.insert(0, f"-std={dialect}++{year}")
    flags = list(map(rewriter.in_flag, _with_arguments(others)))
    if {flag for flag in flags if re.fullmatch(r"-O\w*", flag[0])} == {("-O3",)}:
        flags = [flag for flag in flags if flag != ("-O3",)]
    return [
        flag
        for flag in flags
        if not any(pattern.fullmatch(" ".join(flag)) for pattern in (_SUPPLIED, _TARGET_VERSION))
        and _SUPPLIED_FOLDER not in flag[-1]
    ]


def _own_link_flags(words: Sequence[str], rewriter: PathRewriter) -> list[tuple[str, ...]]:
    def is_supplied(text: str) -> bool:
        return text.startswith("-L") and rewriter.rename(text[2:]) == _SUPPLIED_FOLDER

    return [rewriter.in_flag(f) for f in _with_arguments(words) if not is_supplied("".join(f))]


def _numbered(lists: Mapping[str, Sequence[tuple[str, ...]]]) -> Iterator[Entry]:
    """Yields an entry for each flag, numbering the repeats. A repeated path is dropped."""
    for key, flags in lists.items():
        counts: collections.Counter[tuple[str, ...]] = collections.Counter()
        for words in flags:
            if not (counts[words] and key in _PATH_KEYS):
                yield Entry(key, words, counts[words])
            counts[words] += 1


def _limited_api(raw: Mapping[str, Any], flags: Sequence[str], wheel_tag: str) -> str | None:
    """Returns the oldest Python of the limited API, or None if the extension does not use it.

    The wheel's tag takes precedence over the Py_LIMITED_API macro, since users rely on the tag.
    """
    minors = [int(minor, 16) for minor in _LIMITED_API.findall(" ".join(flags))]
    if not (raw["py_limited_api"] or minors):
        return None
    return f"3.{wheel_tag.removeprefix('cp3') if wheel_tag else next(iter(minors), 10)}"


def read_module(raw: Mapping[str, Any], rewriter: PathRewriter, wheel_tag: str) -> Module:
    """Converts `raw`, an extension as `install/child/survey.py` describes it, to a Module."""

    def paths(name: str) -> list[tuple[str, ...]]:
        renamed = map(rewriter.rename, raw[name])
        return [(path,) for path in renamed if path != _SUPPLIED_FOLDER]

    has_kernels = any(source.endswith(".cu") for source in raw["sources"])
    codes, nvcc = split_codes(without_threads(raw["nvcc_flags"]) if has_kernels else [])
    undefining = [f"-U{name}" for name in raw["undef_macros"]]
    macros = [
        "=".join(str(part) for part in pair if part is not None) for pair in raw["define_macros"]
    ]
    flags = [*(f"-D{macro}" for macro in macros), *raw["cxx_flags"], *nvcc]
    link = [*raw["extra_objects"], *(f"-Wl,-rpath,{d}" for d in raw["runtime_library_dirs"])]
    supplied = (*_TORCH_LIBRARIES, *(["cudart"] if has_kernels else []))
    lists: dict[str, list[tuple[str, ...]]] = {
        "sources": paths("sources"),
        "include-dirs": paths("include_dirs"),
        "define-macros": [(word[2:],) for (word,) in _own_flags(flags[: len(macros)], rewriter)],
        "cxx-flags": _own_flags([*undefining, *raw["cxx_flags"]], rewriter),
        "nvcc-flags": _own_flags([*undefining, *nvcc], rewriter) if has_kernels else [],
        "link-flags": _own_link_flags([*link, *raw["extra_link_args"]], rewriter),
        "libraries": [(name,) for name in raw["libraries"] if name not in supplied],
        "library-dirs": paths("library_dirs"),
    }
    keys = {
        "dlink": True if has_kernels and raw["dlink"] else None,
        "py-limited-api": _limited_api(raw, flags, wheel_tag),
        "abi-suffix": None if raw["abi_suffix"] else False,
    }
    target = next(filter(None, map(_TARGET_VERSION.fullmatch, flags)), None)
    return Module(
        tuple(_numbered(lists)),
        {key: value for key, value in keys.items() if value is not None},
        raw["for_torch"],
        has_kernels or "cudart" in raw["libraries"],
        f"{int(target[1], 16)}.{int(target[2], 16)}" if target else None,
        tuple(codes),
        raw["compiles_c_as_cxx"],
        tuple(path for (path,) in paths("depends")),
        bool(raw["optional"]),
    )
