"""Adds the dependencies in `[tool.archfit]` to those that setuptools has read."""

from collections.abc import Iterable
from typing import Any

from packaging.requirements import Requirement

from archfit.support.setuptools_internals import set_install_requires


def add_requirements(distribution: Any, requirements: Iterable[str]) -> None:
    """Adds to `install_requires`, skipping any that setup.cfg or setup.py already lists."""
    both = map(Requirement, (*distribution.install_requires, *requirements))
    set_install_requires(distribution, list(map(str, dict.fromkeys(both))))
