"""Assembles the new pyproject.toml."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import tomlkit
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from archfit.init.metadata import (
    file_holding,
    is_torch,
    project_table,
    requirements,
    setuptools_table,
    top_packages,
    version_attribute,
)
from archfit.init.setup_cfg import DYNAMIC_KEYS, origins_in_config
from archfit.init.survey import OLDEST_TORCH, Survey
from archfit.init.table import Table, TableWriter
from archfit.init.toml_text import add_missing
from archfit.install.source_tree import SourceTree
from archfit.probes.torch import Torch

OLD_SCRIPT = "setup_legacy.py"
_SCM = re.compile(r"setuptools[-_.]scm\b", re.I)


def _clauses_on_torch(metadata: Mapping[str, Any]) -> set[str]:
    """Returns the version clauses that `install_requires` puts on torch, such as {">=2.5"}."""
    lines = (line for extra, line in requirements(metadata) if not extra and is_torch(line))
    in_force = (r for r in map(Requirement, lines) if not r.marker or r.marker.evaluate())
    return {str(clause) for requirement in in_force for clause in requirement.specifier}


def _torch_range(survey: Survey, accepted: str) -> str:
    """Returns the range of torch versions that the project supports.

    A clause that changes with the installed torch is dropped, since archfit pins the wheel itself.
    """
    runs = (run for axis in survey.axes if axis.kind == "torch" for run in axis.runs.values())
    fixed = set.intersection(*(_clauses_on_torch(run.metadata) for run in runs if not run.failed))
    kept = sorted({*fixed, *map(str, SpecifierSet(accepted))}, reverse=True)
    has_floor = any(clause.startswith((">", "=", "~")) for clause in kept)
    return ",".join(kept if has_floor else [">={}.{}".format(*OLDEST_TORCH), *kept])


def _package(metadata: Mapping[str, Any], extensions: list[str]) -> str | None:
    """Returns the top-level package that gets `_archfit.py`."""
    tops = top_packages(metadata)
    names = [metadata["name"].replace("-", "_"), *(name.partition(".")[0] for name in extensions)]
    return next((name for name in (*names, *tops) if name in tops), None)


def _from_config(tree: SourceTree, survey: Survey) -> Table:
    """Returns setup.cfg's `file:` and `attr:` values that nothing else overrides."""
    origins = origins_in_config(tree.root)
    arguments, project = survey.baseline.seen["arguments"], tree.pyproject.get("project", {})
    found = {
        key: origins[name]
        for name, key in DYNAMIC_KEYS.items()
        if name in origins and name not in arguments and key not in project
    }
    if "readme" in found and (kind := survey.baseline.metadata["long_description_content_type"]):
        found["readme"]["content-type"] = kind
    return found


def _with_scripts(keys: set[str]) -> set[str]:
    """Adds scripts and gui-scripts if `keys` has entry-points, since one file gives all three."""
    return keys | ({"scripts", "gui-scripts"} if "entry-points" in keys else set())


def _without_torch_range(dependencies: list[str]) -> Iterator[str]:
    """Yields the dependencies without torch's version range, which goes in the `torch` key.

    torch stays in the list only if it has extras, which that key cannot hold.
    """
    for line in dependencies:
        if not is_torch(line):
            yield line
        elif (torch := Requirement(line)).extras:
            torch.specifier = SpecifierSet()
            yield str(torch)


def _version(root: Path, old: Mapping[str, Any], survey: Survey) -> tuple[Table, Table]:
    """Returns the keys that give the version: those for `[project]`, and those for `[tool]`."""
    tools, metadata = old.get("tool", {}), survey.baseline.metadata
    if "version" in old.get("project", {}):
        return {}, {}
    if "setuptools_scm" in tools or "version" in tools.get("setuptools", {}).get("dynamic", {}):
        return {"dynamic": ["version"]}, {}
    if scm := metadata["use_scm_version"]:
        return {"dynamic": ["version"]}, {"setuptools_scm": scm if isinstance(scm, dict) else {}}
    file = file_holding(metadata["version"], root, survey.read)
    if origin := file or version_attribute(root, metadata, survey.generated):
        dynamic = {"version": {"file" if file else "attr": origin}}
        return {"dynamic": ["version"]}, {"setuptools": {"dynamic": dynamic}}
    return {"version": metadata["version"].partition("+")[0]}, {}


def pyproject_text(
    tree: SourceTree, survey: Survey, writer: TableWriter, torch: Torch, build_system: Table
) -> str:
    path, old, metadata = tree.root / "pyproject.toml", tree.pyproject, survey.baseline.metadata
    document: Any = tomlkit.parse(path.read_text("utf-8") if path.is_file() else "")
    dependencies = [line for extra, line in requirements(metadata) if not extra]
    for_script = [*tree.build_system.requires, *(metadata["setup_requires"] or ())]
    # Old versions of pip installed wheel for every build, so a script may use it undeclared.
    for_script += {"wheel"} & set(survey.baseline.seen["reads"]["modules"])
    dynamic_sources = _from_config(tree, survey)
    version, tools = ({}, {}) if "version" in dynamic_sources else _version(tree.root, old, survey)

    # Keys that setuptools reads from files stay dynamic. The dependencies become dynamic too,
    # because archfit supplies them.
    document.get("project", {}).pop("dependencies", None)
    from_files = set(old.get("tool", {}).get("setuptools", {}).get("dynamic", ()))
    listing = file_holding(metadata["install_requires"], tree.root, survey.read)
    if listing and len(dependencies) == len(metadata["install_requires"]):
        dynamic_sources["dependencies"] = {"file": listing}
        dependencies = []
    elif "dependencies" in from_files:
        dependencies = []
    tools.setdefault("setuptools", {}).setdefault("dynamic", {}).update(dynamic_sources)
    still_dynamic = _with_scripts(from_files) & set(old.get("project", {}).get("dynamic", ()))
    still_dynamic |= _with_scripts(set(dynamic_sources)) - set(old.get("project", ()))
    dynamic = sorted({*still_dynamic, *version.pop("dynamic", ()), "dependencies"})
    project = {"name": metadata["name"], **version, "dynamic": dynamic}
    project |= {k: v for k, v in project_table(tree.root, metadata).items() if k not in dynamic}
    if "project" in document:
        document["project"]["dynamic"] = dynamic

    if tree.build_system.build_backend != "archfit.backend":
        requires = [*build_system["requires"], *filter(_SCM.match, for_script)]
        for key in old.get("build-system", ()):
            del document["build-system"][key]
        add_missing(document, {"build-system": {**build_system, "requires": requires}})

    keys = writer.keys()
    table = {
        "package": _package(metadata, list(writer.modules)),
        "torch": _torch_range(survey, writer.accepted("torch")),
        "tested-torch": [torch.identity.version],
        "dependencies": list(_without_torch_range(dependencies)),
        **{
            key: keys.pop(key)
            for key in list(keys)
            if key not in ("options", "flags", "extensions")
        },
        "hand-over": {
            "script": OLD_SCRIPT,
            "requires": [
                line
                for line in dict.fromkeys(for_script)
                if not re.match(r"(setuptools|archfit)(?![\w.-])", line)
            ],
        },
        **keys,
    }
    layout = {**setuptools_table(tree.root, metadata), **tools.pop("setuptools", {})}
    add_missing(
        document, {"project": project, "tool": {"setuptools": layout, **tools, "archfit": table}}
    )
    return re.sub(r"\n{3,}(?=\[)", "\n\n", tomlkit.dumps(document)).rstrip() + "\n"
