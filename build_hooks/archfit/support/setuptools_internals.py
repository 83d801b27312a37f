"""The private interfaces of setuptools that archfit's own process uses.

`install/child/setuptools_internals.py` has those for the user's interpreter, which cannot import
archfit.
"""

import warnings
from pathlib import Path
from typing import Any

from setuptools import build_meta
from setuptools.discovery import FlatLayoutPackageFinder

# Folders such as tests and docs, which setuptools never takes for a project's packages.
NOT_PACKAGES = FlatLayoutPackageFinder.DEFAULT_EXCLUDE


def set_install_requires(distribution: Any, requirements: list[str]) -> None:
    """Replaces a distribution's dependencies after setuptools has read its configuration."""
    distribution.install_requires = requirements
    distribution._finalize_requires()


def backend_running(script: str) -> Any:
    """Returns setuptools' legacy backend, which runs `script` in place of setup.py.

    The legacy backend lets a script import the modules beside it.
    """
    base: Any = type(build_meta.__legacy__)

    class Backend(base):  # type: ignore[misc]
        def run_setup(self) -> None:
            super().run_setup(script)

    return Backend()


def validate_pyproject(path: Path) -> None:
    """Raises ValueError if setuptools would refuse this pyproject.toml."""
    from setuptools.config.pyprojecttoml import read_configuration

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        read_configuration(path, expand=False)
