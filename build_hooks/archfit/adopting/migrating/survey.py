"""Finds what a script's extensions depend on, by changing one thing at a time and running it."""

import ast
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from archfit.adopting.migrating.runs import Imagined, Questions, Run, Surveyor
from archfit.config.settings import FIELDS
from archfit.config.submodules import submodules_around
from archfit.config.validation import COMPILED_SUFFIXES, HEADER_SUFFIXES
from archfit.support.errors import ArchfitError
from archfit.support.versions import major_minor

OLDEST_TORCH = (2, 4)
_TOOLKITS = {11: range(9), 12: (*range(7), 8, 9), 13: range(6)}
_GPUS = ("7.0", "7.5", "8.0", "8.6", "8.9", "9.0", "10.0", "12.0")
# archfit reads these itself.
_HONOURED = {variable for setting in FIELDS.values() for variable in setting.metadata["also"]}
_HONOURED |= {"CC", "CXX", "CFLAGS", "CXXFLAGS", "CPPFLAGS", "LDFLAGS", "PATH", "HOME"}
_ON, _OFF = ("1", "true", "on", "yes", "y"), ("0", "false", "off", "no", "n")
_NO_EFFECT = "no value that was tried changes an extension"
_TELLTALE = "73571"  # a value that shows up if the script passes its variable on


@dataclass(frozen=True)
class Axis:
    """One thing that was changed, and the run for each of its values, in order."""

    kind: str  # cuda, toolkit, torch, gpu or switch
    runs: Mapping[Any, Run]
    variable: str = ""  # of a switch
    default: bool = False


@dataclass
class Survey:
    usual: Run  # on this machine
    runs: Sequence[Run]  # every one
    generated: dict[str, bytes]  # the code that the script wrote, by path
    axes: list[Axis] = field(default_factory=list)
    unexplained: dict[str, list[str]] = field(default_factory=dict)  # variables, by the reason


def _code_in(root: Path) -> dict[str, bytes]:
    suffixes = (".py", *COMPILED_SUFFIXES, *HEADER_SUFFIXES)
    found = (Path(folder, name) for folder, _, names in os.walk(root) for name in names)
    code = (path for path in found if path.suffix in suffixes and path.is_file())
    return {str(path.relative_to(root)): path.read_bytes() for path in code}


def _along(
    values: Sequence[str], known: Mapping[str, Run], imagine: Callable[[str], Imagined]
) -> Questions[dict[str, Run]]:
    """Bisects: what lies between two equal runs is taken to be equal too."""
    runs = dict(known)
    for end in (values[0], values[-1]):
        if end not in runs:
            runs[end] = yield imagine(end)
    while len(runs) < len(values):
        start = next(index for index, value in enumerate(values) if value not in runs)
        stop = next(index for index in range(start, len(values)) if values[index] in runs)
        if runs[values[start - 1]] == runs[values[stop]]:
            runs |= dict.fromkeys(values[start:stop], runs[values[stop]])
        else:
            middle = values[(start + stop) // 2]
            runs[middle] = yield imagine(middle)
    return {value: runs[value] for value in values}


def _releases(known: Sequence[tuple[int, int]], here: str) -> tuple[list[str], str]:
    listed = sorted({*known, major_minor(here)})
    return ["{}.{}".format(*release) for release in listed], "{}.{}".format(*major_minor(here))


def _machines(surveyor: Surveyor, usual: Run) -> Questions[list[Axis]]:
    torch, toolkit = surveyor.plan.torch, surveyor.plan.toolkit
    assert torch, "a script's plan has a torch"
    major, minor = major_minor(torch.version)
    values, here = _releases([(major, m) for m in range(OLDEST_TORCH[1], minor + 3)], torch.version)
    axes = [Axis("torch", (yield from _along(values, {here: usual}, lambda v: Imagined(torch=v))))]
    if toolkit is None:
        return axes
    values, here = _releases([(a, b) for a in _TOOLKITS for b in _TOOLKITS[a]], toolkit.version)
    runs = yield from _along(values, {here: usual}, lambda value: Imagined(toolkit=value))
    axes.append(Axis("toolkit", runs))
    on_gpus = {}
    for gpu in _GPUS:  # not by bisecting: much code is for one generation alone
        on_gpus[gpu] = yield Imagined(gpu=gpu)
    without = yield Imagined(without_cuda=True)
    if any(module.links_cuda for module in without.modules.values()):
        without = Run({}, {}, True, "it needs CUDA", without.seen)
    return [Axis("cuda", {False: without, True: usual}), *axes, Axis("gpu", on_gpus)]


def _switch(variable: str, usual: Run, script: bytes) -> Questions[Axis | str]:
    """The variable as an axis, or else why it is none."""
    telltale = yield Imagined(variables={variable: _TELLTALE})
    if _TELLTALE in repr((telltale.modules, telltale.metadata)):
        return "its text goes into the build"
    nodes = ast.walk(ast.parse(script))
    texts = {n.value for n in nodes if isinstance(n, ast.Constant) and isinstance(n.value, str)}
    why_not = _NO_EFFECT
    for default, spellings in ((False, _ON), (True, _OFF)):
        for value in sorted({spellings[0], *(t for t in texts if t.lower() in spellings)}):
            run = yield Imagined(variables={variable: value})
            if run.failed:
                why_not = f"with the value {value} the script fails: {run.error}"
            elif run.modules != usual.modules:
                return Axis("switch", {default: usual, not default: run}, variable, default)
            elif run.metadata != usual.metadata:
                why_not = "it changes the metadata"
    return why_not


def _ask_all(surveyor: Surveyor) -> Questions[Survey]:
    root, script = surveyor.tree.root, surveyor.original.setup_script
    before = _code_in(root)
    usual = yield Imagined()
    if usual.failed:
        missing = re.search(r"No module named '(\w+)", usual.error)
        raise ArchfitError(
            f"setup.py does not run here: {usual.error}",
            f"install {missing[1]} first"
            if missing
            else "make it run here; --archs names another GPU",
        )
    written = {name: data for name, data in _code_in(root).items() if before.get(name) != data}
    own = {name: data for name, data in written.items() if not submodules_around(root / name)}
    survey = Survey(usual, surveyor.runs, own)
    survey.axes += yield from _machines(surveyor, usual)
    read = {
        name for run in surveyor.runs for name in run.seen.get("reads", {}).get("variables", ())
    }
    for variable in sorted(read - _HONOURED - set(usual.seen["exported"])):
        found: Axis | str = "it is set here, and the table holds what that value gives"
        if variable not in surveyor.node.environ:
            found = yield from _switch(variable, usual, script)
        if isinstance(found, Axis):
            survey.axes.append(found)
        elif found != _NO_EFFECT or variable.encode() in script:  # else a library reads it
            survey.unexplained.setdefault(found, []).append(variable)
    return survey


def take_survey(surveyor: Surveyor) -> Survey:
    return surveyor.answer(_ask_all(surveyor))
