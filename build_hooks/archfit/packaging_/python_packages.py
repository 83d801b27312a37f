"""Finds the Python packages of a flat layout, where csrc/ and templates/ confuse setuptools."""

from typing import Any

import setuptools

from archfit.config.project import Project
from archfit.planning.source_files import tuning_modules
from archfit.support.errors import ArchfitError
from archfit.support.setuptools_internals import NOT_PACKAGES

LIST_PACKAGES_FIX = (
    "say where the Python code is, with packages or package-dir in [tool.setuptools]"
)


def discover(project: Project) -> dict[str, Any]:
    """Returns `packages` and `py_modules` for `setup()`, or {} if setuptools needs no help."""
    root, config = project.root, project.config
    legacy = root / "setup.cfg"  # every sdist has one, so only its [options] count
    if project.lists_packages or (legacy.is_file() and b"[options" in legacy.read_bytes()):
        return {}
    names = [config.package, project.name.replace("-", "_"), *(e.name for e in config.extensions)]
    tops = sorted({name.partition(".")[0] for name in filter(None, names)})
    folders = [top for top in tops if any(root.glob(f"{top}/**/*.py"))]
    modules = [top for top in tops if (root / f"{top}.py").is_file()]
    if not (folders or modules) and any(root.glob("src/**/*.py")):
        return {}

    tuning = {file for name in config.tunables for file in tuning_modules(project, name)}
    others = [
        name
        for name in setuptools.find_packages(str(root), NOT_PACKAGES)
        if "." not in name and name not in folders and root / name / "__init__.py" not in tuning
    ]
    if others:
        raise ArchfitError(
            f"cannot tell whether {', '.join(others)} belongs in the wheel", LIST_PACKAGES_FIX
        )
    patterns = [pattern for top in folders for pattern in (top, f"{top}.*")]
    packages = setuptools.find_namespace_packages(str(root), include=patterns) if folders else []
    return {"packages": packages, "py_modules": modules}
