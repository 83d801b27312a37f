"""Adds the table's dependencies to those that setuptools has read."""

from collections.abc import Iterable
from typing import Any

from packaging.requirements import Requirement


def add_requirements(distribution: Any, requirements: Iterable[str]) -> None:
    """setup.cfg or a script may name the same ones."""
    both = map(Requirement, (*distribution.install_requires, *requirements))
    distribution.install_requires = list(map(str, dict.fromkeys(both)))
    distribution._finalize_requires()
