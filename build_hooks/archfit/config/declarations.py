"""What a project declares. `[tool.archfit]` and `setup.py` give these same objects."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

from archfit.gpu.patterns import select
from archfit.gpu.targets import Target

Params = dict[str, Any]
Case = dict[str, int]


@dataclass(frozen=True)
class Source:
    """A file, a glob or a template, and when and how it is compiled."""

    path: str
    torch: bool = True
    archs: tuple[str, ...] = ()
    when: dict[str, Any] = field(default_factory=dict)
    for_each: str | None = None
    group: int | None = None  # entries in one rendered file
    memory: float | None = None  # GB that compiling it takes

    @staticmethod
    def expand(value: object) -> object:
        return {"path": value} if isinstance(value, str | PurePath) else value

    @property
    def is_template(self) -> bool:
        return self.path.endswith(".j2")


def suffix_of(path: str) -> str:
    return PurePath(path.removesuffix(".j2")).suffix


def _macro(entry: object) -> object:
    if isinstance(entry, list | tuple) and len(entry) == 2:
        name, value = entry
        if value is None:
            return name
        if isinstance(value, str | int | float):
            return f"{name}={int(value) if isinstance(value, bool) else value}"
    return entry


@dataclass(frozen=True)
class Extension:
    """One compiled module."""

    name: str
    sources: tuple[Source, ...]
    include_dirs: tuple[str, ...] = ()
    define_macros: tuple[str, ...] = ()
    cuda_macros: tuple[str, ...] = ()
    cxx_flags: tuple[str, ...] = ()
    nvcc_flags: tuple[str, ...] = ()
    link_flags: tuple[str, ...] = ()
    libraries: tuple[str, ...] = ()
    library_dirs: tuple[str, ...] = ()
    openmp: bool = False
    archs: tuple[str, ...] = ()
    when: dict[str, Any] = field(default_factory=dict)

    @staticmethod
    def expand(value: object) -> object:
        """Macros may be "NAME=VALUE", setuptools' pairs, or a table."""
        if not isinstance(value, Mapping):
            return value
        table = dict(value)
        for key in ("define-macros", "cuda-macros"):
            macros = table.get(key, ())
            entries = list(macros.items()) if isinstance(macros, Mapping) else macros
            table[key] = list(map(_macro, entries)) if isinstance(entries, list | tuple) else macros
        return table


@dataclass(frozen=True)
class AdoptedExtension(Extension):
    """One from another project's setup.py. Its flags are complete, `-gencode` included."""

    targets: tuple[Target, ...] = ()  # what those flags compile for
    dlink_flags: tuple[str, ...] | None = None  # None: it has no device link
    compiles_c_as_cxx: bool = False


@dataclass(frozen=True)
class Option:
    """A project's own switch. Its default gives it its type."""

    default: Any
    choices: tuple[Any, ...] = ()

    @staticmethod
    def expand(value: object) -> object:
        return value if isinstance(value, Mapping) else {"default": value}


@dataclass(frozen=True)
class Space:
    """Every combination of the parameters' values that meets the constraints."""

    parameters: dict[str, tuple[Any, ...]]
    archs: tuple[str, ...] = ()
    constraints: tuple[str, ...] = ()
    shared_memory: str | None = None  # an expression, in bytes
    python: str | None = None  # run this function instead of a compiled one


@dataclass(frozen=True)
class Default:
    """What runs without tuning, for these cases or else for all."""

    params: Params
    archs: tuple[str, ...] = ()
    cases: tuple[Case, ...] = ()


@dataclass(frozen=True)
class Vote:
    """One winner for all cases: it must beat `baseline` in this share of them."""

    baseline: Params
    share: float


@dataclass(frozen=True)
class Tunable:
    template: str
    inputs: str
    reference: str
    cases: tuple[Case, ...]
    spaces: tuple[Space, ...]
    defaults: tuple[Default, ...]
    checks: tuple[Case, ...] = ()  # verified, never timed
    bind: str | None = None
    level: str = "full"
    group: int = 1
    vote: Vote | None = None
    rtol: float = 0.0
    atol: float = 0.0
    timeout: float = 20.0

    @staticmethod
    def expand(value: object) -> object:
        """Spells the template as sources are spelled, without a leading `./`."""
        if isinstance(value, Mapping) and isinstance(value.get("template"), str):
            return {**value, "template": PurePath(value["template"])}
        return value

    @property
    def on_gpu(self) -> bool:
        return suffix_of(self.template) == ".cu"

    @property
    def dimensions(self) -> tuple[str, ...]:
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

    package: str | None = None
    torch: str | None = None
    tested_torch: tuple[str, ...] = ()
    min_arch: str | None = None
    fallback_archs: tuple[str, ...] = ()
    cutlass: str | None = None
    dependencies: tuple[str, ...] = ()
    options: dict[str, Option] = field(default_factory=dict)
    families: dict[str, tuple[str, ...]] = field(default_factory=dict)
    record: dict[str, str] = field(default_factory=dict)
    tunables: dict[str, Tunable] = field(default_factory=dict)
    extensions: tuple[Extension, ...] = ()

    def select(self, archs: tuple[str, ...], targets: tuple[Target, ...]) -> tuple[Target, ...]:
        """Like `patterns.select`, where a pattern may also be the name of a family."""
        patterns = [pattern for name in archs for pattern in self.families.get(name, (name,))]
        return select(patterns, targets) if patterns or not archs else ()

    def family_of(self, target: Target) -> str | None:
        return next((name for name in self.families if self.select((name,), (target,))), None)
