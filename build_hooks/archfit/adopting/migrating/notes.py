"""What a script does that the table does not, for its maintainer to judge."""

import ast
import os
import re
from collections.abc import Iterator, Mapping

from packaging.specifiers import SpecifierSet

from archfit.adopting.extensions import ARCH_LIST
from archfit.adopting.migrating.modules import Module
from archfit.adopting.migrating.survey import Survey

_OTHER_PLATFORM = re.compile(
    r"(?<![a-z])(hip|rocm|win32|windows|darwin|macos|msvc)|\bos\.name|sys\.platform|\.system\(",
    re.I,
)
_ABSOLUTE_PATH = re.compile(r"(?:^|^-\w|[=,])(/[^,\s]+)")
# What has gone into the new file, or has no meaning any more.
_ARGUMENTS = {"ext_modules", "cmdclass", "zip_safe", "tests_require", "test_suite", "options"}


def _branches(survey: Survey, script: bytes) -> Iterator[str]:
    seen: dict[tuple[int, int], set[bool]] = {}
    for run in survey.runs:
        for line, column, held in run.seen.get("branches", ()):
            seen.setdefault((line, column), set()).add(held)
    nodes = [node for node in ast.walk(ast.parse(script)) if isinstance(node, ast.If | ast.IfExp)]
    for_others = []
    for node in sorted(nodes, key=lambda node: node.test.lineno):
        results, test = (
            seen.get((node.test.lineno, node.test.col_offset), ()),
            ast.unparse(node.test),
        )
        if len(results) != 1 or re.search(r"__name__|['\"]FORCE_CUDA", test):
            continue
        if _OTHER_PLATFORM.search(test):
            for_others.append(str(node.test.lineno))
        elif False in results:
            yield f"line {node.test.lineno}: the branch `if {test:.120}` was never taken"
        else:
            rest = "its else was never taken" if node.orelse else "the table assumes so"
            yield f"line {node.test.lineno}: `{test:.120}` always held, and {rest}"
    if for_others:
        yield (
            f"the branches for other platforms (line {', '.join(dict.fromkeys(for_others))}) were "
            "not taken; ROCm, Windows and macOS still build with the script"
        )


def _side_effects(survey: Survey) -> Iterator[str]:
    seen = survey.usual.seen
    for step in dict.fromkeys(seen["own_steps"]):
        yield f"its build step {step} no longer runs"
    if others := sorted(set(seen["arguments"]) - _ARGUMENTS - set(survey.usual.metadata)):
        yield f"setup() is also given {', '.join(others)}"
    if seen["helpers"]:
        helpers = ", ".join(sorted(seen["helpers"]))
        yield f"it imports {helpers}, whose branches are not listed here"
    programs = {os.path.basename(word.split()[0]) for word in seen["reads"]["programs"] if word}
    if programs := programs - {"nvcc"}:
        yield f"it runs {', '.join(sorted(programs))}; the table holds what came of that here"
    if exported := sorted(set(seen["exported"]) - {ARCH_LIST, "MAX_JOBS", "PLAT"}):
        yield f"it sets {', '.join(exported)} for the compilers, and the table does not"
    if SpecifierSet(survey.usual.metadata["python_requires"] or "").contains("3.9.0"):
        yield "building from source now takes Python 3.10 or later"
    for name in survey.generated:
        yield f"it writes {name}, which no build will write again"


def _variation(survey: Survey) -> Iterator[str]:
    for reason, variables in survey.unexplained.items():
        yield f"{', '.join(variables)} got no option: {reason}"
    for axis in survey.axes:
        changed = {
            key
            for run in axis.runs.values()
            for key, value in run.metadata.items()
            if value != survey.usual.metadata[key]
        }
        if changed:
            keys = ", ".join(sorted(changed))
            yield f"{keys} changes with {axis.variable or axis.kind}, and is now fixed"


def _of_modules(modules: Mapping[str, Module]) -> Iterator[str]:
    for name, module in modules.items():
        for word in (word for entry in module.entries for word in entry.words):
            for path in _ABSOLUTE_PATH.findall(word):
                yield f"{path} is a path of this machine"
        if module.compiles_c_as_cxx and any(source.endswith(".c") for source in module.sources):
            yield f"torch compiled the .c files of {name} as C++, and archfit compiles them as C"


def notes_on(survey: Survey, script: bytes, modules: Mapping[str, Module]) -> list[str]:
    parts = (_of_modules(modules), _side_effects(survey), _variation(survey))
    return list(
        dict.fromkeys([*(note for part in parts for note in part), *_branches(survey, script)])
    )
