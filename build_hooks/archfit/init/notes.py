"""Writes notes for the maintainer on what setup.py does and the new pyproject.toml does not."""

import ast
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import tomlkit
from packaging.specifiers import SpecifierSet

from archfit.config.conditions import VERSIONED
from archfit.init.metadata import is_torch, requirements
from archfit.init.modules import Module
from archfit.init.setup_cfg import origins_in_config
from archfit.init.survey import Axis, Survey
from archfit.install.builders.variables import ARCH_LIST
from archfit.install.source_tree import SourceTree
from archfit.support.files import MAX_TEXT_BYTES

_OTHER_PLATFORM = re.compile(r"(?<![a-z])(hip|rocm|win32|windows|darwin|macos|msvc)", re.I)
_ANY_PLATFORM = re.compile(r"\bos\.name|sys\.platform|\.system\(")
# A test of the CPU is not about another platform, since Linux runs on several CPUs.
_CPU = re.compile(r"machine|processor|x86|amd64|aarch64|arm64", re.I)
_ABSOLUTE_PATH = re.compile(r"""(?:^|^-\w|[=,"'])(/[^,"']+)""")
# These arguments of setup() need no note: they are converted, or are obsolete.
_ARGUMENTS = {"ext_modules", "ext_package", "cmdclass", "options", "license_file"}
_ARGUMENTS |= {"zip_safe", "tests_require", "test_suite"}
_MAX_LISTED = 10
_AS_ON_THIS_MACHINE = "the outcome on this machine is now hard-coded"
_BUILD_TOOLS = {"setuptools", "distutils", "pkg_resources", "wheel", "packaging", "__future__"}


def _is_about_platform(test: ast.expr) -> bool:
    """Returns whether a test is only about the platform. `is_linux and has_library` is not."""
    if isinstance(test, ast.UnaryOp):
        return _is_about_platform(test.operand)
    if isinstance(test, ast.BoolOp):
        return all(map(_is_about_platform, test.values))
    text = ast.unparse(test)
    return bool(
        _OTHER_PLATFORM.search(text) or (_ANY_PLATFORM.search(text) and not _CPU.search(text))
    )


def _branch_notes(survey: Survey) -> Iterator[str]:
    """Yields notes on the `if` tests in setup.py that had the same result in every run."""
    seen: dict[tuple[int, int], set[bool]] = {}
    for run in survey.runs:
        for line, column, held in run.seen.get("branches", ()):
            seen.setdefault((line, column), set()).add(held)
    script = ast.parse(survey.code[0])
    nodes = [node for node in ast.walk(script) if isinstance(node, ast.If | ast.IfExp)]
    for_others = []
    for node in sorted(nodes, key=lambda node: node.test.lineno):
        results, test = (
            seen.get((node.test.lineno, node.test.col_offset), ()),
            ast.unparse(node.test),
        )
        if len(results) != 1 or re.search(r"__name__|'FORCE_CUDA'", test):
            continue
        if _is_about_platform(node.test):
            for_others.append(str(node.test.lineno))
        elif False in results:
            yield f"line {node.test.lineno}: the branch `if {test:.120}` was never taken"
        else:
            rest = "its else was never taken" if node.orelse else "the result assumes that it is"
            yield f"line {node.test.lineno}: `{test:.120}` was always true, and {rest}"
    if for_others:
        yield (
            f"the branches for other platforms (line {', '.join(dict.fromkeys(for_others))}) were "
            "not taken; ROCm, Windows and macOS still build with the old script"
        )


def _side_effect_notes(tree: SourceTree, survey: Survey) -> Iterator[str]:
    """Yields notes on what else setup.py does, such as custom commands and generated files."""
    seen, backend = survey.baseline.seen, tree.build_system.build_backend
    if not backend.startswith(("setuptools.", "archfit.")):
        yield f"the old build backend, {backend}, no longer runs"
    for step in seen["own_steps"]:
        adds_flags = step.endswith(".build_extensions")
        kept = "; the flags that it adds were kept" if adds_flags else ""
        yield f"the custom build step {step} no longer runs{kept}"
    if others := sorted(set(seen["arguments"]) - _ARGUMENTS - set(survey.baseline.metadata)):
        yield f"these arguments of setup() were not converted: {', '.join(others)}"
    if seen["helpers"]:
        helpers = ", ".join(sorted(seen["helpers"]))
        yield f"setup.py imports {helpers}, whose untaken branches are not listed here"
    own = {Path(helper).parts[0].removesuffix(".py") for helper in seen["helpers"]}
    if modules := sorted(set(seen["reads"]["modules"]) - _BUILD_TOOLS - own):
        yield f"setup.py imports or looks for {', '.join(modules)}; {_AS_ON_THIS_MACHINE}"
    programs = {os.path.basename(word.split()[0]) for word in seen["reads"]["programs"] if word}
    if programs := programs - {"nvcc"}:
        yield f"setup.py runs {', '.join(sorted(programs))}; {_AS_ON_THIS_MACHINE}"
    if exported := sorted(set(seen["exported"]) - {ARCH_LIST, "MAX_JOBS", "PLAT"}):
        yield f"setup.py sets {', '.join(exported)} in the environment, and the new build does not"
    if SpecifierSet(survey.baseline.metadata["python_requires"] or "").contains("3.9.0"):
        yield "building from source now needs Python 3.10 or later"
    if names := list(survey.generated):
        more = f" and {len(names) - _MAX_LISTED} more" if names[_MAX_LISTED:] else ""
        listed = ", ".join(names[:_MAX_LISTED])
        yield f"setup.py generates {listed}{more}, which builds will not regenerate"


def _metadata_notes(tree: SourceTree, survey: Survey, written: str) -> Iterator[str]:
    """Yields notes on metadata that setup.py computes, and that becomes a constant."""
    fixed = tomlkit.parse(written).unwrap()["project"].get("version")
    is_from_script = "version" in survey.baseline.seen["arguments"]
    if fixed and is_from_script and fixed.encode() not in survey.code[0]:
        yield f"setup.py computes the version, which is now hard-coded as {fixed}"
    if fixed and (label := survey.baseline.metadata["version"].partition("+")[2]):
        yield f"the version loses its label +{label}; the setting local-version can add one"
    if any(is_torch(line) and ";" in line for _, line in requirements(survey.baseline.metadata)):
        yield "torch's version range depends on environment markers; only this machine's was kept"
    config_files = (
        name for origin in origins_in_config(tree.root).values() for name in origin.get("file", ())
    )
    for name in (name for name in (*survey.read, *config_files) if f'"{name}"' not in written):
        yield f"the old build reads {name}; later edits to that file will not be picked up"


def _file_value_notes(survey: Survey, variants: Mapping[str, Sequence[Module]]) -> Iterator[str]:
    """Yields a note for each flag whose value appears in a file that setup.py opened."""
    modules = (module for each in variants.values() for module in each)
    flags = {word for m in modules for e in m.entries for word in e.words if "=" in word}
    files = (f for f in survey.seen("files") if f.is_file() and f.stat().st_size < MAX_TEXT_BYTES)
    for file in (file for file in files if file != survey.root / "setup.py"):
        words = set(re.findall(r"[\w.+-]+", file.read_text("latin-1")))
        name = file.relative_to(survey.root) if file.is_relative_to(survey.root) else file.name
        for flag in sorted(
            flag for flag in flags if flag.rpartition("=")[2].strip("\\\"'") in words
        ):
            yield f"{flag} may come from {name}, and is now hard-coded"


def _version_notes(axis: Axis) -> Iterator[str]:
    """Yields notes on flags that seem to be computed from the torch or toolkit version.

    These are the entries that are new in the last release, if the release before it also had an
    entry that neither of its neighbours has.
    """
    runs = {value: run for value, run in axis.runs.items() if not run.failed}
    entries = [{e for m in run.modules.values() for e in m.entries} for run in runs.values()]
    if len(entries) > 2 and entries[-2] - entries[-3] - entries[-1]:
        for text in sorted(" ".join(entry.words) for entry in entries[-1] - entries[-2]):
            yield (
                f"{text} depends on the {axis.kind} version; pyproject.toml lists a value for each "
                f"release up to {[*runs][-1]}, ignoring patch levels, so compute it in a template"
            )


def _variation_notes(survey: Survey) -> Iterator[str]:
    """Yields notes on differences between the runs that no condition or option expresses."""
    if survey.without_gpu and survey.without_gpu.failed:
        yield (
            "fallback-archs is a guess, since setup.py fails without a GPU: "
            f"{survey.without_gpu.error}"
        )
    for reason, variables in survey.unconverted.items():
        yield f"no option replaces {', '.join(f'${name}' for name in variables)}: {reason}"
    for axis in survey.axes:
        if axis.kind in VERSIONED:
            yield from _version_notes(axis)
        changed = {
            key
            for run in axis.runs.values()
            for key, value in run.metadata.items()
            if value != survey.baseline.metadata[key]
        }
        if changed:
            keys = ", ".join(sorted(changed))
            yield f"setup.py varies {keys} with {axis.variable or axis.kind}; the result does not"


def _extension_notes(variants: Mapping[str, Sequence[Module]]) -> Iterator[str]:
    """Yields notes on absolute paths, and on extension arguments that archfit does not follow."""
    for name, module in ((key, variant) for key in variants for variant in variants[key]):
        for word in (word for entry in module.entries for word in entry.words):
            for path in _ABSOLUTE_PATH.findall(word):
                yield f"the absolute path {path} may not exist on other machines"
        if module.optional:
            yield f"{name} was optional, and now a failure to build it stops the install"
        if module.depends:
            yield f"{name} has `depends`; add to MANIFEST.in any of them that no #include names"
        if module.compiles_c_as_cxx and any(source.endswith(".c") for source in module.sources):
            yield f"torch compiled the .c files of {name} as C++, and archfit compiles them as C"


def notes_on(
    tree: SourceTree, survey: Survey, variants: Mapping[str, Sequence[Module]], written: str
) -> list[str]:
    """Returns the notes on a conversion. `written` is the text of the new pyproject.toml."""
    notes = [
        *_extension_notes(variants),
        *_side_effect_notes(tree, survey),
        *_metadata_notes(tree, survey, written),
        *_file_value_notes(survey, variants),
    ]
    return list(dict.fromkeys([*notes, *_variation_notes(survey), *_branch_notes(survey)]))
