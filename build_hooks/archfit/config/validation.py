"""Checks the rules of `[tool.archfit]` that the types alone do not express."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement

from archfit.config.conditions import VERSIONED
from archfit.config.declarations import (
    OTHER_PLATFORMS,
    Case,
    Config,
    Extension,
    Flags,
    HandOver,
    Option,
    Source,
    Tunable,
    suffix_of,
)
from archfit.config.from_table import require_plain
from archfit.config.options import check_option
from archfit.config.settings import KEYS, MAX_SECONDS
from archfit.gpu.patterns import select
from archfit.gpu.targets import Target, parse_target, parse_targets
from archfit.support.errors import ArchfitError, unknown
from archfit.support.versions import parse_range, parse_version

COMPILED_SUFFIXES = (".c", ".cc", ".cpp", ".cxx", ".cu")
HEADER_SUFFIXES = (".h", ".hh", ".hpp", ".cuh", ".inc", ".inl")
MAX_CASES = 1000
_COMMAND_FLAGS = "project out json help all ray merge update force commands"
# A project's options share one namespace with settings, conditions and command-line flags.
RESERVED_NAMES = (*KEYS, *VERSIONED, *_COMMAND_FLAGS.split())


def _require(holds: object, problem: str, fix: str) -> None:
    if not holds:
        raise ArchfitError(problem, fix)


def validate(config: Config, dynamic_dependencies: bool) -> None:
    parse_range(config.torch or "", "tool.archfit.torch")
    parse_range(config.cutlass or "", "tool.archfit.cutlass")
    parse_range(config.toolkit or "", "tool.archfit.toolkit")
    for version in config.tested_torch:
        parse_version(version, "an entry of tool.archfit.tested-torch")
    if config.min_arch:
        parse_target(config.min_arch, "tool.archfit.min-arch")
    parse_targets(" ".join(config.fallback_archs), "tool.archfit.fallback-archs")
    _require(
        dynamic_dependencies or not config.dependencies,
        "tool.archfit.dependencies is set, but the project's dependencies are static",
        'add dynamic = ["dependencies"] to [project], or move them there',
    )
    for name, option in config.options.items():
        _require(
            name not in RESERVED_NAMES,
            f"the option {name!r} has the name of one of archfit's own settings or keys",
            "rename the option",
        )
        check_option(name, option, option.default)
        _require(
            option.env is None or re.fullmatch(r"\w+", option.env),
            f"the env of the option {name} is {option.env!r}",
            "give the name of a variable, like DEMO_WITH_FP8",
        )
    for submodule in config.submodules:
        _check_when(config, submodule.when, f"the submodule {submodule.path}")
    for group in config.flags:
        _check_part(config, group, "tool.archfit.flags")
    for patterns in config.families.values():
        _check_archs(Config(), patterns)
    names = [extension.name for extension in config.extensions]
    for name in filter(None, [config.package, *names]):
        _require(
            all(map(str.isidentifier, name.split("."))) and names.count(name) <= 1,
            f"{name!r} is not a module name, or names two extensions",
            "give each a dotted name of its own, like demo._C",
        )
    for extension in config.extensions:
        _check_extension(config, extension)
    for name, tunable in config.tunables.items():
        _check_tunable(config, name, tunable)


def _check_archs(config: Config, archs: Iterable[str]) -> None:
    for pattern in archs:
        if pattern not in config.families:
            select([pattern], [Target(1, 0)])


def check_hand_over(hand_over: HandOver, root: Path) -> None:
    for platform in hand_over.platforms:
        if platform not in OTHER_PLATFORMS:
            raise unknown("platform", platform, OTHER_PLATFORMS, "tool.archfit.hand-over")
    for text in hand_over.requires:
        try:
            Requirement(text)
        except InvalidRequirement as error:
            raise ArchfitError(
                f"tool.archfit.hand-over.requires has {text!r}, which is not a requirement",
                'write it as for pip: "ninja>=1.11"',
            ) from error
    script = root / hand_over.script
    _require(
        script.is_file() and script.parent == root,
        f"tool.archfit.hand-over names {hand_over.script!r}, which is not a file in {root}",
        "name a setup script that lies beside pyproject.toml",
    )


def _check_when(config: Config, when: Mapping[str, Any], where: str) -> None:
    for key, wanted in when.items():
        if key not in ("cuda", *VERSIONED, *config.options):
            raise unknown("condition", key, ["cuda", *VERSIONED, *config.options], where)
        option = config.options.get(key, Option(True))
        for value in wanted if isinstance(wanted, list) else [wanted]:
            if key in config.options or key == "cuda":
                check_option(key, option, [value] if isinstance(option.default, list) else value)
                continue
            parse_range(str(value), f"the condition on {key} in {where}")
            _require(
                key != "torch" or config.torch is not None,
                f"{where} has a condition on torch, but the project does not use torch",
                'add torch = ">=2.4" to [tool.archfit]',
            )


def _check_part(config: Config, part: Source | Extension | Flags, where: str) -> None:
    _check_archs(config, part.archs)
    _check_when(config, part.when, where)
    for flag in part.nvcc_flags:
        _require(
            not flag.startswith(("-gencode", "-arch", "--generate-code", "--gpu-architecture")),
            f"{where} picks a GPU with the nvcc flag {flag!r}, which archfit does itself",
            "remove it, and give the source or the extension `archs`",
        )


def _check_extension(config: Config, extension: Extension) -> None:
    parts: list[Source | Extension | Flags] = [extension, *extension.sources, *extension.flags]
    for part in parts:
        _check_part(config, part, extension.name)
    lists = [name for name, option in config.options.items() if isinstance(option.default, list)]
    for source in extension.sources:
        allowed = COMPILED_SUFFIXES + (HEADER_SUFFIXES if source.is_template else ())
        _require(
            suffix_of(source.path) in allowed,
            f"archfit cannot compile {source.path}",
            f"list only {', '.join(COMPILED_SUFFIXES)} files and .j2 templates; "
            "headers are found through include-dirs",
        )
        if source.for_each is None:
            continue
        if source.for_each not in (*config.tunables, *lists):
            raise unknown("for-each", source.for_each, [*config.tunables, *lists], source.path)
        _require(
            source.is_template and (source.group is None or source.group > 0),
            f"{source.path} has for-each, but is not a template or has a group below 1",
            "give it the suffix .j2, and a group of 1 or more",
        )


def check_cases(name: str, tunable: Tunable, cases: Iterable[Case]) -> None:
    cases = list(cases)
    _require(
        len(cases) <= MAX_CASES,
        f"the tunable {name} has {len(cases)} cases; the limit is {MAX_CASES}",
        "keep the typical shapes: the others get the nearest case",
    )
    for case in cases:
        _require(
            tunable.is_case(case),
            f"{case} is not a case of the tunable {name}",
            f"give a positive integer for each of {', '.join(tunable.dimensions)}",
        )


def _check_tunable(config: Config, name: str, tunable: Tunable) -> None:
    _require(
        name.isidentifier() and name not in config.options,
        f"the tunable {name!r} is not an identifier, or is also an option",
        "rename it",
    )
    _require(
        tunable.cases and tunable.spaces and tunable.defaults and tunable.group > 0,
        f"the tunable {name} is incomplete",
        "give it at least one case, one space and one default, and a group of 1 or more",
    )
    if tunable.level not in ("quick", "full"):
        raise unknown("level", tunable.level, ("quick", "full"), f"the tunable {name}")
    _require(
        0 < tunable.timeout <= MAX_SECONDS and min(tunable.rtol, tunable.atol) >= 0,
        f"the tunable {name} has a timeout or a tolerance out of range",
        f"give a timeout of up to {MAX_SECONDS} seconds, and tolerances of 0 or more",
    )
    _require(
        suffix_of(tunable.template) in COMPILED_SUFFIXES,
        f"the template of the tunable {name} is {tunable.template!r}",
        "name a template of a source, such as kernel.cu.j2",
    )
    parameters = [space.parameters for space in tunable.spaces]
    parameters += [default.params for default in tunable.defaults]
    require_plain(
        [parameters, tunable.vote.baseline if tunable.vote else {}], f"a parameter of {name}"
    )
    check_cases(name, tunable, tunable.cases)
    for default in tunable.defaults:
        _check_archs(config, default.archs)
        check_cases(name, tunable, default.cases)
    for space in tunable.spaces:
        _check_archs(config, space.archs)
    for function in tunable.import_paths:
        _require(
            re.fullmatch(r"[\w-]+(\.[\w-]+)*:\w+", function),
            f"{function!r} in the tunable {name} is not an import path",
            "write it as package.module:function",
        )
