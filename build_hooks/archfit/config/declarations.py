"""The dataclasses that a project declares, in `[tool.archfit]` or in `setup.py`.

json_schema.py turns each class's docstring, and the text in each `Annotated`, into the help that an
editor shows.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Annotated, Any

from archfit.gpu.patterns import select
from archfit.gpu.targets import Target

Params = dict[str, Any]
Case = dict[str, int]
Words = tuple[str, ...]

Archs = Annotated[Words, 'GPU patterns, such as "8.6", "9.0a" or ">=8.0", or family names']
When = Annotated[dict[str, Any], "conditions on cuda, toolkit, torch and options; all must hold"]
Macros = Annotated[Words, 'macros to define: ["NAME", "NAME=VALUE"], or a table']
CxxFlags = Annotated[Words, "flags for the C and C++ compiler"]
NvccFlags = Annotated[Words, "flags for nvcc, without -gencode or -arch, which archfit adds"]
LinkFlags = Annotated[Words, "flags for the linker"]
Libraries = Annotated[Words, "libraries to link, named as after -l"]
Folders = Annotated[Words, "folders, relative to the project"]

MACRO_KEYS = ("define-macros", "cuda-macros")
_NO_KEY = {"is_key": False}
OTHER_PLATFORMS = ("rocm", "windows", "macos")


def _macro(entry: object) -> object:
    """Turns a (name, value) pair into "NAME" or "NAME=VALUE". Anything else is left as it is."""
    if isinstance(entry, list | tuple) and len(entry) == 2:
        name, value = entry
        if value is None:
            return name
        if isinstance(value, str | int | float):
            return f"{name}={int(value) if isinstance(value, bool) else value}"
    return entry


def _with_macros_as_text(value: object) -> object:
    """Rewrites a table's macros, which may be setuptools' pairs or a table, as "NAME=VALUE"."""
    if not isinstance(value, Mapping):
        return value
    table = dict(value)
    for key in set(MACRO_KEYS) & set(table):
        entries = list(table[key].items()) if isinstance(table[key], Mapping) else table[key]
        table[key] = list(map(_macro, entries)) if isinstance(entries, list | tuple) else entries
    return table


@dataclass(frozen=True)
class Source:
    """A file, a glob or a template, and when and how it is compiled."""

    path: Annotated[str, "a file, a glob or a .j2 template"]
    torch: Annotated[bool, "false compiles it without torch's flags and headers"] = True
    archs: Archs = ()
    when: When = field(default_factory=dict)
    for_each: Annotated[str | None, "a list option or tunable; renders a file per entry"] = None
    group: Annotated[int | None, "how many for-each entries share one rendered file"] = None
    memory: Annotated[float | None, "the GB of memory that compiling it takes"] = None
    define_macros: Macros = ()
    cxx_flags: CxxFlags = ()
    nvcc_flags: NvccFlags = ()

    @staticmethod
    def expand(value: object) -> object:
        return {"path": value} if isinstance(value, str | PurePath) else _with_macros_as_text(value)

    @property
    def is_template(self) -> bool:
        return self.path.endswith(".j2")


def suffix_of(path: str) -> str:
    """Returns the path's suffix, ignoring a template's `.j2`."""
    return PurePath(path.removesuffix(".j2")).suffix


@dataclass(frozen=True)
class Flags:
    """A group of flags and macros, added where its conditions hold."""

    when: When = field(default_factory=dict)
    archs: Annotated[Words, "GPU patterns; the group applies if one matches a target"] = ()
    include_dirs: Folders = ()
    define_macros: Macros = ()
    cxx_flags: CxxFlags = ()
    nvcc_flags: NvccFlags = ()
    link_flags: LinkFlags = ()
    libraries: Libraries = ()
    library_dirs: Folders = ()

    expand = staticmethod(_with_macros_as_text)


@dataclass(frozen=True)
class Extension:
    """One compiled module."""

    name: Annotated[str, "the module's import name, such as demo._C"]
    sources: Annotated[tuple[Source, ...], "paths, globs or tables"]
    include_dirs: Folders = ()
    define_macros: Macros = ()
    cuda_macros: Annotated[Words, "macros that only a build with CUDA defines"] = ()
    cxx_flags: CxxFlags = ()
    nvcc_flags: NvccFlags = ()
    link_flags: LinkFlags = ()
    libraries: Libraries = ()
    library_dirs: Folders = ()
    openmp: Annotated[bool, "compile and link with OpenMP"] = False
    archs: Archs = ()
    when: When = field(default_factory=dict)
    flags: Annotated[tuple[Flags, ...], "groups of flags and macros, each with conditions"] = ()
    dlink: Annotated[bool, "compile relocatable device code, and link it with nvcc"] = False
    py_limited_api: Annotated[str | None, 'build an abi3 module from this Python on: "3.10"'] = None
    abi_suffix: Annotated[bool, "false names the file NAME.so, without Python's ABI tag"] = True

    # Users cannot set these fields. They describe an extension captured from another project's
    # setup.py, which already has all the flags of torch's builder, and its GPUs in `targets`.
    has_complete_flags: bool = field(default=False, metadata=_NO_KEY)
    targets: tuple[Target, ...] = field(default=(), metadata=_NO_KEY)
    dlink_flags: Words = field(default=(), metadata=_NO_KEY)
    compiles_c_as_cxx: bool = field(default=False, metadata=_NO_KEY)

    expand = staticmethod(_with_macros_as_text)


# A placeholder, for making a CUDA plan before the real extensions are known.
ANY_CUDA_EXTENSION = Extension("any", (), libraries=("cudart",))


@dataclass(frozen=True)
class Option:
    """A build option that the project defines. Its type is that of its default."""

    default: Annotated[Any, "its value when the user does not set it"]
    choices: Annotated[tuple[Any, ...], "the only values that it takes"] = ()
    env: Annotated[str | None, "an environment variable that sets it too"] = None

    @staticmethod
    def expand(value: object) -> object:
        return value if isinstance(value, Mapping) else {"default": value}


@dataclass(frozen=True)
class Submodule:
    """A git submodule that must be checked out."""

    path: Annotated[str, "its folder, relative to the project"]
    when: When = field(default_factory=dict)

    @staticmethod
    def expand(value: object) -> object:
        return {"path": value} if isinstance(value, str) else value


@dataclass(frozen=True)
class HandOver:
    """The project's own build script, for platforms that archfit does not support."""

    script: Annotated[str, "a setup script in the project's root"]
    platforms: Annotated[Words, "any of rocm, windows and macos"] = OTHER_PLATFORMS
    requires: Annotated[Words, "what that script needs in order to build"] = ()


@dataclass(frozen=True)
class Space:
    """A search space: every combination of the parameters' values that meets the constraints."""

    parameters: Annotated[dict[str, tuple[Any, ...]], "the values of each parameter"]
    archs: Archs = ()
    constraints: Annotated[Words, "Jinja expressions that a candidate must meet"] = ()
    shared_memory: Annotated[str | None, "a Jinja expression for the bytes needed"] = None
    python: Annotated[str | None, "a module:function to run instead of compiled code"] = None


@dataclass(frozen=True)
class Default:
    """The parameters to use without tuning, for the listed cases or else for all."""

    params: Annotated[Params, "a value for each parameter"]
    archs: Archs = ()
    cases: Annotated[tuple[Case, ...], "the shapes that it is for"] = ()


@dataclass(frozen=True)
class Vote:
    """Picks one winner for all cases, which must beat `baseline` in `share` of them."""

    baseline: Annotated[Params, "the candidate to beat"]
    share: Annotated[float, "the fraction of the cases that the winner must win, from 0 to 1"]


@dataclass(frozen=True)
class Tunable:
    """A function with several candidate implementations, of which tuning picks the fastest."""

    template: Annotated[str, "the .j2 template that renders the candidates"]
    inputs: Annotated[str, "module:function that makes the inputs of a case"]
    reference: Annotated[str, "module:function that computes the right result"]
    cases: Annotated[tuple[Case, ...], "the shapes to time"]
    spaces: Annotated[tuple[Space, ...], "the search spaces of the candidates"]
    defaults: Annotated[tuple[Default, ...], "the parameters to use without tuning"]
    checks: Annotated[tuple[Case, ...], "shapes that are verified, never timed"] = ()
    bind: Annotated[str | None, "module:function that prepares the call of a candidate"] = None
    level: Annotated[str, "quick or full: the lowest tune setting that tunes it"] = "full"
    group: Annotated[int, "how many candidates share one rendered file"] = 1
    vote: Annotated[Vote | None, "picks one winner for all cases"] = None
    rtol: Annotated[float, "relative tolerance"] = 0.0
    atol: Annotated[float, "absolute tolerance"] = 0.0
    timeout: Annotated[float, "the time limit for one candidate, in seconds"] = 20.0

    @staticmethod
    def expand(value: object) -> object:
        """Normalizes the template's path as sources' paths are, dropping a leading `./`."""
        if isinstance(value, Mapping) and isinstance(value.get("template"), str):
            return {**value, "template": PurePath(value["template"])}
        return value

    @property
    def on_gpu(self) -> bool:
        return suffix_of(self.template) == ".cu"

    @property
    def dimensions(self) -> Words:
        return tuple(self.cases[0])

    def is_case(self, case: Case) -> bool:
        return set(case) == set(self.dimensions) and min(case.values(), default=0) > 0

    @property
    def import_paths(self) -> list[str]:
        paths = (self.inputs, self.reference, self.bind, *(space.python for space in self.spaces))
        return list(filter(None, paths))


@dataclass(frozen=True)
class Config:
    """The `[tool.archfit]` table, without the keys that are settings."""

    package: Annotated[str | None, "the package that receives _archfit.py"] = None
    torch: Annotated[str | None, 'the releases of torch that it builds against: ">=2.4"'] = None
    tested_torch: Annotated[Words, "tested releases; without torch, the newest is fetched"] = ()
    torch_stable_abi: Annotated[str | None, "build for torch's stable ABI from this release"] = None
    toolkit: Annotated[str | None, 'the CUDA toolkits that can build it: ">=12.4"'] = None
    min_arch: Annotated[str | None, "the oldest compute capability that it supports"] = None
    fallback_archs: Annotated[Words, "the targets if no GPU is visible and none is named"] = ()
    cutlass: Annotated[str | None, "a version range; puts CUTLASS on the include path"] = None
    dependencies: Annotated[Words, "what the wheel requires, besides torch"] = ()
    submodules: Annotated[tuple[Submodule, ...], "git submodules that must be checked out"] = ()
    hand_over: Annotated[HandOver | None, "the build script for ROCm, Windows and macOS"] = None
    options: Annotated[dict[str, Option], "its own build options"] = field(default_factory=dict)
    families: Annotated[dict[str, Words], "names for lists of archs"] = field(default_factory=dict)
    record: Annotated[dict[str, str], "more keys for BUILD, as Jinja expressions"] = field(
        default_factory=dict
    )
    tunables: Annotated[dict[str, Tunable], "functions to tune, as tables or TOML files"] = field(
        default_factory=dict
    )
    flags: Annotated[tuple[Flags, ...], "groups of flags and macros for every extension"] = ()
    extensions: Annotated[tuple[Extension, ...], "the compiled modules"] = ()

    def select(self, archs: Words, targets: tuple[Target, ...]) -> tuple[Target, ...]:
        """Returns the targets that `archs` matches. Each entry is a pattern or a family's name."""
        patterns = [pattern for name in archs for pattern in self.families.get(name, (name,))]
        return select(patterns, targets) if patterns or not archs else ()

    def family_of(self, target: Target) -> str | None:
        return next((name for name in self.families if self.select((name,), (target,))), None)
