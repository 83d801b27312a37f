"""Finds what setup.py's extensions depend on, by running it with one thing changed at a time."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from archfit.config.settings import FIELDS
from archfit.init.generated import Content, files_in, written_since
from archfit.init.runs import Run, Scenario, ScenarioGenerator, Surveyor
from archfit.init.switches import NO_EFFECT, as_switch
from archfit.support.errors import ArchfitError
from archfit.support.versions import major_minor

OLDEST_TORCH = (2, 4)
_TOOLKITS = {11: range(9), 12: (*range(7), 8, 9), 13: range(6)}
_GPUS = ("7.0", "7.5", "8.0", "8.6", "8.9", "9.0", "10.0", "12.0")
# These variables need no option, because an archfit build reads them too.
_READ_BY_ARCHFIT = {
    variable for setting in FIELDS.values() for variable in setting.metadata["also"]
}
_READ_BY_ARCHFIT |= {"CC", "CXX", "CFLAGS", "CXXFLAGS", "CPPFLAGS", "LDFLAGS", "PATH", "HOME"}
# setuptools_scm stays in the build, and goes on reading the variables with these prefixes.
_SCM_PREFIXES = ("SETUPTOOLS_SCM_", "VCS_VERSIONING_")
_ALREADY_SET = "it is set in this shell, so the effect of its current value is hard-coded"


@dataclass(frozen=True)
class Axis:
    """One thing that was changed, and the run for each of its values, in order."""

    kind: str  # cuda, toolkit, torch, gpu, or switch (an on/off environment variable)
    runs: Mapping[Any, Run]
    variable: str = ""  # a switch's name
    default: bool = False  # a switch's state when it is unset


@dataclass
class Survey:
    """Everything that the runs of setup.py revealed."""

    baseline: Run  # the first run, with nothing changed
    runs: Sequence[Run]  # all the runs
    generated: dict[str, Content]  # the files that the script wrote, by path
    code: Sequence[bytes]  # the source of setup.py, then of the project's modules that it imports
    read: Sequence[str]  # the project's other files that it opened
    root: Path  # the copy of the project that it ran in
    axes: list[Axis] = field(default_factory=list)
    without_gpu: Run | None = None  # shows the GPUs that the script builds for by default
    # The environment variables that did not become options, grouped by the reason.
    unconverted: dict[str, list[str]] = field(default_factory=dict)

    def seen(self, kind: str) -> list[Path]:
        """Returns the paths that any run read (kind "files") or globbed (kind "globs")."""
        return sorted(
            {Path(p) for run in self.runs for p in run.seen.get("reads", {}).get(kind, ())}
        )


def _vary_release(
    known: Sequence[tuple[int, int]],
    installed: str,
    baseline: Run,
    scenario_of: Callable[[str], Scenario],
) -> ScenarioGenerator[dict[str, Run]]:
    """Returns a run for each known release and the installed one, in order, by X.Y.

    It runs them all, since a workaround may be for a few releases between two that need none.
    """
    runs = {}
    for release in sorted({*known, major_minor(installed)}):
        name = "{}.{}".format(*release)
        runs[name] = baseline if release == major_minor(installed) else (yield scenario_of(name))
    return runs


def _vary_machine(surveyor: Surveyor, baseline: Run) -> ScenarioGenerator[list[Axis]]:
    """Varies torch, the toolkit, the GPU and the presence of CUDA, and returns an axis for each."""
    torch, toolkit = surveyor.plan.torch, surveyor.plan.toolkit
    assert torch, "a script's plan has a torch"
    major, minor = major_minor(torch.version)
    known = [(major, each) for each in range(OLDEST_TORCH[1], minor + 3)]
    runs = yield from _vary_release(known, torch.version, baseline, lambda v: Scenario(torch=v))
    axes = [Axis("torch", runs)]
    if toolkit is None:
        return axes
    known = [(a, b) for a in _TOOLKITS for b in _TOOLKITS[a]]
    runs = yield from _vary_release(known, toolkit.version, baseline, lambda v: Scenario(toolkit=v))
    axes.append(Axis("toolkit", runs))
    on_gpus = {}
    for gpu in _GPUS:
        on_gpus[gpu] = yield Scenario(gpu=gpu)
    without = yield Scenario(without_cuda=True)
    if any(module.links_cuda for module in without.modules.values()):
        without = Run({}, {}, True, "it needs CUDA", without.seen)
    return [Axis("cuda", {False: without, True: baseline}), *axes, Axis("gpu", on_gpus)]


def _survey_scenarios(surveyor: Surveyor) -> ScenarioGenerator[Survey]:
    """Runs setup.py unchanged, then on each simulated machine, then with each variable it reads."""
    root = surveyor.tree.root
    before = files_in(root)
    baseline = yield Scenario()
    if baseline.failed:
        missing = re.search(r"No module named '(\w+)", baseline.error)
        raise ArchfitError(
            f"setup.py does not run here: {baseline.error}",
            f"install {missing[1]} first"
            if missing
            else "fix that error; if setup.py rejects the GPU, name another with --archs",
        )
    if not baseline.metadata["name"]:
        raise ArchfitError("the project has no name", 'give setup() one: name="..."')
    helpers = (root / name for name in baseline.seen["helpers"] if name.endswith(".py"))
    code = [surveyor.original.setup_script, *(path.read_bytes() for path in helpers)]
    opened = [p for p in map(Path, baseline.seen["reads"]["files"]) if p in before and p.is_file()]
    files = [str(path.relative_to(root)) for path in opened if path.suffix not in (".py", ".pyc")]
    generated = written_since(before, surveyor, baseline)
    read_files = [name for name in files if name not in generated]
    survey = Survey(baseline, surveyor.runs, generated, code, read_files, root)
    survey.axes += yield from _vary_machine(surveyor, baseline)
    if surveyor.plan.toolkit:
        survey.without_gpu = yield Scenario(without_gpu=True)
    read = {
        name for run in surveyor.runs for name in run.seen.get("reads", {}).get("variables", ())
    }
    for variable in sorted(read - _READ_BY_ARCHFIT - set(baseline.seen["exported"])):
        if variable.startswith(_SCM_PREFIXES):
            continue
        quoted = re.compile(rb"""['"]%b['"]""" % re.escape(os.fsencode(variable)))
        is_own = any(map(quoted.search, code))  # if not, only a library reads the variable
        if variable in surveyor.node.environ:
            if is_own:
                survey.unconverted.setdefault(_ALREADY_SET, []).append(variable)
        elif isinstance(found := (yield from as_switch(variable, baseline, code)), tuple):
            default, other = found
            runs = {default: baseline, not default: other}
            survey.axes.append(Axis("switch", runs, variable, default))
        elif is_own or found != NO_EFFECT:
            survey.unconverted.setdefault(found, []).append(variable)
    return survey


def take_survey(surveyor: Surveyor) -> Survey:
    return surveyor.run_scenarios(_survey_scenarios(surveyor))
