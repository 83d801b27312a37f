"""Hides the setuptools plugins that the user has installed and the package did not ask for.

setuptools runs every plugin that it finds, so they could change the wheel or break its build.
"""

from importlib import metadata
from typing import Any

_GROUPS = ("setuptools.", "distutils.", "egg_info.")
allowed: set[str] = set()  # packages, by the names in their metadata


def hide_others() -> None:
    distribution: Any = metadata.Distribution
    all_of = distribution.entry_points.fget

    def entry_points(self: metadata.Distribution) -> metadata.EntryPoints:
        points = all_of(self)
        others = metadata.EntryPoints(p for p in points if not p.group.startswith(_GROUPS))
        # Reading the name parses all of the package's metadata, so it is done at most once.
        return points if len(others) < len(points) and self.name in allowed else others

    distribution.entry_points = property(entry_points)
