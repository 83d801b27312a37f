"""Describes a package that pip has resolved, as `child/pip_driver.py` reports it."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class ResolvedPackage:
    name: str
    version: str
    is_named: bool  # the user asked for it, so it is not only a dependency
    names_its_file: bool | None  # the requirement has a path, a URL or a hash
    is_new: bool  # false if the installed copy stays
    url: str | None  # the URL in the requirement, if it has one
    archive: str | None  # the wheel or sdist, once it is downloaded
    source: str | None  # the folder to build from
    needs: list[str]  # the names of its dependencies
    has_sdist: bool  # pip could take an sdist in place of this wheel
    own_places: Mapping[str, list[str]] | None  # the only index that it may come from

    @property
    def ready_wheel(self) -> str | None:
        """Returns the path of the prebuilt wheel, if that is what pip has downloaded."""
        return None if self.source else self.archive
