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

Archs = Annotated[Words, 'GPU patterns, such as "8.6", "9.0a" or ">=8.0", or families']
When = Annotated[dict[str, Any], "conditions on cuda, toolkit, torch and options; all must hold"]
Macros = Annotated[Words, '["NAME", "NAME=VALUE"], or a table']
CxxFlags = Annotated[Words, "for the C and C++ compiler"]
NvccFlags = Annotated[Words, "for nvcc; archfit names the GPUs itself"]
LinkFlags = Annotated[Words, "for the linker"]
Libraries = Annotated[Words, "names to link, as after -l"]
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
    torch: Annotated[bool, "false: it gets no flag or header of torch"] = True
    archs: Archs = ()
    when: When = field(default_factory=dict)
    for_each: Annotated[str | None, "a list option or a tunable: one file for each entry"] = None
    group: Annotated[int | None, "that many entries in one rendered file"] = None
    memory: Annotated[float | None, "the GB that compiling it takes"] = None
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
    archs: Annotated[Words, "it holds if one of these patterns matches a target"] = ()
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

    name: Annotated[str, "demo._C, or a top-level module"]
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
    dlink: Annotated[bool, "relocatable device code, with a device link"] = False
    py_limited_api: Annotated[str | None, 'an abi3 module for this Python and later: "3.10"'] = None
    abi_suffix: Annotated[bool, "false: the file is NAME.so, with no Python in its name"] = True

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
    """A project's own switch. Its default gives it its type."""

    default: Annotated[Any, "its value where nothing sets it"]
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
    """The project's own builder, for the platforms that archfit does not serve."""

    script: Annotated[str, "a setup script in the project's root"]
    platforms: Annotated[Words, "any of rocm, windows and macos"] = OTHER_PLATFORMS
    requires: Annotated[Words, "what that script needs in order to build"] = ()


@dataclass(frozen=True)
class Space:
    """Every combination of the parameters' values that meets the constraints."""

    parameters: Annotated[dict[str, tuple[Any, ...]], "the values of each parameter"]
    archs: Archs = ()
    constraints: Annotated[Words, "expressions that a candidate must meet"] = ()
    shared_memory: Annotated[str | None, "an expression, in bytes"] = None
    python: Annotated[str | None, "module:function, to run instead of a compiled one"] = None


@dataclass(frozen=True)
class Default:
    """What runs without tuning, for these cases or else for all."""

    params: Annotated[Params, "a value for each parameter"]
    archs: Archs = ()
    cases: Annotated[tuple[Case, ...], "the shapes that it is for"] = ()


@dataclass(frozen=True)
class Vote:
    """One winner for all cases: it must beat `baseline` in this share of them."""

    baseline: Annotated[Params, "the candidate to beat"]
    share: Annotated[float, "of the cases, from 0 to 1"]


@dataclass(frozen=True)
class Tunable:
    """A function with candidates to choose among."""

    template: Annotated[str, "renders the candidates"]
    inputs: Annotated[str, "module:function that makes the inputs of a case"]
    reference: Annotated[str, "module:function that computes the right result"]
    cases: Annotated[tuple[Case, ...], "the shapes to time"]
    spaces: Annotated[tuple[Space, ...], "the candidates"]
    defaults: Annotated[tuple[Default, ...], "what runs without tuning"]
    checks: Annotated[tuple[Case, ...], "shapes that are verified, never timed"] = ()
    bind: Annotated[str | None, "module:function that prepares the call of a candidate"] = None
    level: Annotated[str, "quick or full: the least tune setting that measures it"] = "full"
    group: Annotated[int, "candidates in one rendered file"] = 1
    vote: Annotated[Vote | None, "one winner for all cases"] = None
    rtol: Annotated[float, "relative tolerance"] = 0.0
    atol: Annotated[float, "absolute tolerance"] = 0.0
    timeout: Annotated[float, "seconds for one candidate"] = 20.0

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
    """`[tool.archfit]`, less the settings that it gives defaults for."""

    package: Annotated[str | None, "the package that receives _archfit.py"] = None
    torch: Annotated[str | None, 'the releases of torch that it builds against: ">=2.4"'] = None
    tested_torch: Annotated[Words, "releases; the newest is fetched where none is installed"] = ()
    torch_stable_abi: Annotated[str | None, "build for torch's stable ABI from this release"] = None
    toolkit: Annotated[str | None, 'the CUDA toolkits that can build it: ">=12.4"'] = None
    min_arch: Annotated[str | None, "the oldest GPU that it serves"] = None
    fallback_archs: Annotated[Words, "the targets when there is no GPU and nothing names one"] = ()
    cutlass: Annotated[str | None, "a version range; puts CUTLASS on the include path"] = None
    dependencies: Annotated[Words, "what the wheel requires, besides torch"] = ()
    submodules: Annotated[tuple[Submodule, ...], "git submodules that must be checked out"] = ()
    hand_over: Annotated[HandOver | None, "the builder for ROCm, Windows and macOS"] = None
    options: Annotated[dict[str, Option], "the project's switches"] = field(default_factory=dict)
    families: Annotated[dict[str, Words], "names for lists of archs"] = field(default_factory=dict)
    record: Annotated[dict[str, str], "more keys for BUILD"] = field(default_factory=dict)
    tunables: Annotated[dict[str, Tunable], "tables, or TOML files"] = field(default_factory=dict)
    flags: Annotated[tuple[Flags, ...], "groups of flags and macros for every extension"] = ()
    extensions: Annotated[tuple[Extension, ...], "the compiled modules"] = ()

    def select(self, archs: Words, targets: tuple[Target, ...]) -> tuple[Target, ...]:
        """Returns the targets that `archs` matches. Each entry is a pattern or a family's name."""
        patterns = [pattern for name in archs for pattern in self.families.get(name, (name,))]
        return select(patterns, targets) if patterns or not archs else ()

    def family_of(self, target: Target) -> str | None:
        return next((name for name in self.families if self.select((name,), (target,))), None)
