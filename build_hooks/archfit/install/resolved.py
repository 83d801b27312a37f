"""One package of those that pip has resolved, as `child/pip_driver.py` describes it."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class ResolvedPackage:
    name: str
    version: str
    is_named: bool  # by the user, and not as a dependency
    names_its_file: bool | None  # by a path, a URL or a hash
    is_new: bool  # else the installed one stays
    url: str | None  # if it was named by one
    archive: str | None  # the wheel or sdist, once it is downloaded
    source: str | None  # the folder to build from
    needs: list[str]  # the names of its dependencies
    has_sdist: bool  # that pip may take in place of this wheel
    own_places: Mapping[str, list[str]] | None  # the only index that it may come from

    @property
    def ready_wheel(self) -> str | None:
        return None if self.source else self.archive
