"""Loads a project from its pyproject.toml and, if it declares extensions there, its setup.py."""

import codecs
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from archfit.config.binary_interface import check_interfaces
from archfit.config.declarations import Config, Extension
from archfit.config.from_table import convert, key_of
from archfit.config.globs import with_globs_expanded
from archfit.config.project import Project
from archfit.config.settings import KEYS
from archfit.config.validation import check_hand_over, validate
from archfit.support.errors import ArchfitError, unknown
from archfit.support.files import read_text, read_toml

LEFTOVER_FIX = (
    "remove it, or keep it for other platforms: hand-over.script = 'setup.py' in [tool.archfit]; "
    "archfit init writes the table from such a script"
)
RUN_INIT = "run archfit init --write, which moves the extensions from setup.py to the table"


def _read_pyproject(root: Path) -> dict[str, Any]:
    path = root / "pyproject.toml"
    return read_toml(path) if os.path.exists(path) else {}


def require_installable(root: Path) -> None:
    """Raises if pyproject.toml has a byte-order mark, which archfit reads but pip cannot."""
    marks = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    if (root / "pyproject.toml").read_bytes().startswith(marks):
        raise ArchfitError(
            "pip and setuptools cannot read a pyproject.toml that starts with a byte-order mark",
            "save it as UTF-8 without one",
        )


def is_project(root: Path) -> bool:
    """Returns whether the folder's pyproject.toml has a [tool.archfit] table."""
    tools = _read_pyproject(root).get("tool")
    return isinstance(tools, dict) and isinstance(tools.get("archfit"), dict)


def read_table(root: Path) -> Project:
    """Loads a project from pyproject.toml alone, without running setup.py or finding sources."""
    root = root.resolve()
    if not is_project(root):
        raise ArchfitError(
            f"{root} has no pyproject.toml with a [tool.archfit] table",
            RUN_INIT
            if _uses_torchs_builder(_script_text(root))
            else "run in the project's directory, or name it with --project",
        )
    document = _read_pyproject(root)
    tools = document["tool"]
    table = dict(tools["archfit"])
    settings = {key: table.pop(key) for key in KEYS if key in table}
    config_keys = list(map(key_of, vars(Config())))
    for key in table:
        if key not in config_keys:
            raise unknown("key", key, [*config_keys, *KEYS], "tool.archfit")
    tunables = convert(dict[str, Any], table.get("tunables", {}), "tool.archfit.tunables")
    files = {name: root / value for name, value in tunables.items() if isinstance(value, str)}
    table["tunables"] = {**tunables, **{name: read_toml(file) for name, file in files.items()}}
    config = convert(Config, table, "tool.archfit")
    if config.hand_over:
        check_hand_over(config.hand_over, root)
    metadata = convert(dict[str, Any], document.get("project", {}), "project")
    dynamic = convert(tuple[str, ...], metadata.get("dynamic", ()), "project.dynamic")
    for_setuptools = convert(dict[str, Any], tools.get("setuptools", {}), "tool.setuptools")
    build_system = convert(dict[str, Any], document.get("build-system", {}), "build-system")
    return Project(
        root,
        convert(str, metadata.get("name", config.package or root.name), "project.name"),
        config,
        settings,
        dynamic_dependencies=not metadata or "dependencies" in dynamic,
        lists_packages=bool({"packages", "py-modules", "package-dir"} & set(for_setuptools)),
        tunable_files=tuple(files.values()),
        build_requires=convert(
            tuple[str, ...], build_system.get("requires", ()), "build-system.requires"
        ),
        backend_path=convert(
            tuple[str, ...], build_system.get("backend-path", ()), "build-system.backend-path"
        ),
    )


def load_project(root: Path) -> Project:
    """Loads and validates a project, adding setup.py's extensions and expanding the globs."""
    project = read_table(root)
    root, config = project.root, project.config
    script = "" if project.hands_over_setup_py else _script_text(root)
    is_leftover = "archfit" not in script and _uses_torchs_builder(script)
    if is_leftover and not config.extensions:
        raise ArchfitError(
            "[tool.archfit] has no extension, and setup.py declares them for torch's builder",
            RUN_INIT,
        )
    declared = config.extensions + _declared_in_setup_py(root / "setup.py", script)
    config = replace(config, extensions=tuple(with_globs_expanded(root, e) for e in declared))
    project = replace(project, config=config, has_leftover_script=is_leftover)
    validate(project.config, project.dynamic_dependencies)
    check_interfaces(project.config)
    return project


def _script_text(root: Path) -> str:
    return read_text(root / "setup.py", "latin-1") if (root / "setup.py").is_file() else ""


def _uses_torchs_builder(script: str) -> bool:
    return bool(re.search(r"\b(CUDA|Cpp)Extension\b", script))


def _declared_in_setup_py(script: Path, text: str) -> tuple[Extension, ...]:
    passes_nothing = set(re.findall(r"setup\((.)", text, re.S)) == {")"}
    if "archfit" not in text or passes_nothing:
        return ()
    from archfit.config.setup_script import arguments_of  # imports setuptools, which is slow

    return tuple(
        convert(Extension, module, f"setup.py's extension {module.name}")
        for module in arguments_of(script).get("ext_modules") or ()
        if isinstance(module, Extension)
    )
