"""Applies `[tool.uv.sources]` across one command, and holds each package to a single index."""

from collections.abc import Collection, Iterable
from dataclasses import replace

from packaging.utils import canonicalize_name

from archfit.install.build_environment import parse_requirement
from archfit.install.pip_runner import Pip
from archfit.install.uv_sources import Origin, UvProject
from archfit.support.console import say
from archfit.support.errors import ArchfitError


class Origins:
    def __init__(self, pip: Pip, is_on: bool) -> None:
        self._pip, self._is_on = pip, is_on
        self._said: set[str] = set()

    def find(
        self, owner: str, project: UvProject, name: str, extras: Collection[str] = ()
    ) -> Origin | None:
        """Returns where the project `owner` takes the dependency `name` from, or None."""
        pip_options = self._pip.options
        origin = project.origin_of(name, extras, pip_options.markers) if self._is_on else None
        if origin is None:
            return None
        where = origin.url or next(url for urls in (origin.places or {}).values() for url in urls)
        notice = f"{owner} takes {name} from {where}, by its tool.uv.sources"
        if origin.places:
            if not ((pip_options.places or {}).get("indexes") or where.startswith("file:")):
                origin = replace(origin, places={"indexes": [], "links": []})
                notice += "; --no-index rules that out, and --no-sources ignores the table"
            if self._pip.own_places.setdefault(name, origin.places or {}) != origin.places:
                raise ArchfitError(
                    f"{owner} takes {name} from {where}, and another project from another index",
                    "make their tool.uv.sources agree, or pass --no-sources",
                )
        if notice not in self._said:
            self._said.add(notice)
            say(notice)
        return origin

    def for_building(self, owner: str, project: UvProject, requires: Iterable[str]) -> list[str]:
        """Returns the build requirements, with the URLs that `[tool.uv.sources]` gives them.

        uv does the same. torch is left alone, because the installed one is used.
        """
        found = []
        for text in requires:
            needed = parse_requirement(text)
            name = canonicalize_name(needed.name)
            origin = None if needed.url or name == "torch" else self.find(owner, project, name)
            extras = f"[{','.join(sorted(needed.extras))}]" if needed.extras else ""
            marker = f" ; {needed.marker}" if needed.marker else ""
            is_url = origin and origin.url
            found.append(f"{name}{extras} @ {origin.url}{marker}" if origin and is_url else text)
        return found
