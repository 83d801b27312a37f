"""Reads `[tool.uv.sources]`, which says where a project's dependencies come from."""

import os
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit

from packaging.markers import Marker
from packaging.utils import canonicalize_name

from archfit.support.errors import ArchfitError
from archfit.support.files import read_toml
from archfit.support.processes import run

_KINDS = ("path", "git", "url", "workspace", "index")
_FLAGS = ("editable", "workspace", "package", "lfs")
_TEXTS = ("path", "git", "url", "index", "rev", "tag", "branch", "subdirectory", "marker", "extra")
_FIX = "correct it, or pass --no-sources to ignore the table"


@dataclass(frozen=True)
class Origin:
    """Says where a dependency comes from: a `url`, or the one index in `places`."""

    url: str | None = None
    editable: bool = False
    places: Mapping[str, list[str]] | None = None


@dataclass(frozen=True)
class Checkout:
    """Describes the temporary clone that pip made of a git requirement."""

    root: Path
    url: str

    def url_of(self, folder: Path) -> str:
        """Returns a git URL for `folder` at this commit, which outlives the clone for rebuilds."""
        parts, inner = urlsplit(self.url), folder.relative_to(self.root)
        commit = run(["git", "rev-parse", "HEAD"], os.environ, cwd=self.root).stdout.strip()
        url = f"{parts.scheme}://{parts.netloc}{parts.path.rsplit('@', 1)[0]}@{commit}"
        return f"{url}#subdirectory={inner}" if inner.parts else url


def _table(parent: Any, *keys: str) -> dict[str, Any]:
    for key in keys:
        parent = parent.get(key) if isinstance(parent, dict) else None
    return parent if isinstance(parent, dict) else {}


def _pyproject(folder: Path) -> dict[str, Any]:
    path = folder / "pyproject.toml"
    return read_toml(path) if path.is_file() else {}


def _members(folder: Path, pyproject: Mapping[str, Any]) -> set[Path]:
    """Returns the folders of the workspace's members, including the workspace's own."""
    workspace = _table(pyproject, "tool", "uv", "workspace")

    def matching(key: str) -> set[Path]:
        patterns = (os.path.normpath(str(pattern)) for pattern in workspace.get(key, ()))
        relative = (os.path.relpath(folder / pattern, folder) for pattern in patterns)
        return {p.resolve() for pattern in relative if pattern != "." for p in folder.glob(pattern)}

    return {folder, *(matching("members") - matching("exclude"))}


class UvProject:
    def __init__(
        self, root: Path, pyproject: dict[str, Any], checkout: Checkout | None = None
    ) -> None:
        """`pyproject` is the parsed pyproject.toml, which may come from a patched copy."""
        self._root, self._pyproject, self._checkout = root.resolve(), pyproject, checkout

    @cached_property
    def _tables(self) -> dict[Path, dict[str, Any]]:
        """Returns the project's pyproject.toml and then its workspace's, by their folders."""
        own = {self._root: self._pyproject}
        if "project" not in self._pyproject or _table(self._pyproject, "tool", "uv", "workspace"):
            return own
        for folder in self._root.parents:
            if self._checkout and not folder.is_relative_to(self._checkout.root):
                break
            if os.access(folder / "pyproject.toml", os.R_OK):  # uv looks no further than the first
                outer = _pyproject(folder)
                return own | ({folder: outer} if self._root in _members(folder, outer) else {})
        return own

    def origin_of(
        self, name: str, extras: Collection[str], markers: Mapping[str, str]
    ) -> Origin | None:
        """Returns where the dependency `name` comes from, or None if the table does not say.

        `extras` are the project's requested extras, and `markers` describe the interpreter.
        """
        for folder, pyproject in self._tables.items():
            sources = _table(pyproject, "tool", "uv", "sources")
            for key in (key for key in sources if canonicalize_name(key) == name):
                try:
                    entry = _applicable_entry(sources[key], extras, markers)
                    return self._origin(name, entry, folder) if entry else None
                except ValueError as error:
                    where = "its pyproject.toml" if self._checkout else folder / "pyproject.toml"
                    problem = f"cannot use tool.uv.sources.{key} in {where}: {error}"
                    raise ArchfitError(problem, _FIX) from error
        return None

    def _origin(self, name: str, entry: Mapping[str, Any], folder: Path) -> Origin:
        inner = f"#subdirectory={entry['subdirectory']}" if "subdirectory" in entry else ""
        if "git" in entry:
            revision = next((f"@{entry[k]}" for k in ("rev", "tag", "branch") if k in entry), "")
            return Origin(f"git+{entry['git'].removeprefix('git+')}{revision}{inner}")
        if "url" in entry:
            return Origin(entry["url"] + inner)
        if "index" in entry:
            return Origin(places=self._index(entry["index"]))
        if "path" in entry:
            return self._local((folder / entry["path"]).resolve(), entry.get("editable", False))
        return self._local(self._member(name), entry.get("editable", True))

    def _local(self, path: Path, editable: bool) -> Origin:
        if self._checkout and not path.is_relative_to(self._checkout.root):
            raise ValueError("its path leads out of the repository")
        if not path.exists():
            raise ValueError(f"{path} does not exist")
        if self._checkout and path.is_dir():
            return Origin(self._checkout.url_of(path))
        return Origin(path.as_uri(), editable and path.is_dir())

    def _member(self, name: str) -> Path:
        for member in sorted(_members(*[*self._tables.items()][-1])):
            if canonicalize_name(_table(_pyproject(member), "project").get("name", "")) == name:
                return member
        raise ValueError("no member of the workspace has that name")

    def _index(self, name: str) -> dict[str, list[str]]:
        for folder, pyproject in self._tables.items():
            for index in _table(pyproject, "tool", "uv").get("index", ()):
                if isinstance(index, dict) and index.get("name") == name and "url" in index:
                    url = str(index["url"])
                    url = _with_login(url, name) if "://" in url else (folder / url).as_uri()
                    is_flat = index.get("format") == "flat"
                    return {"indexes": [] if is_flat else [url], "links": [url] if is_flat else []}
        raise ValueError(f"no [[tool.uv.index]] with a url is named {name}")


def _with_login(url: str, index: str) -> str:
    """Adds the login from uv's variables for this index to a URL that has none."""
    prefix = f"UV_INDEX_{re.sub(r'[^A-Z0-9]', '_', index.upper())}"
    user, password = (os.environ.get(f"{prefix}_{part}", "") for part in ("USERNAME", "PASSWORD"))
    if not (user or password) or "@" in urlsplit(url).netloc:
        return url
    return url.replace("://", f"://{quote(user, safe='')}:{quote(password, safe='')}@", 1)


def _applicable_entry(
    source: object, extras: Collection[str], markers: Mapping[str, str]
) -> dict[str, Any] | None:
    """Validates one dependency's entries, and returns the first that applies, if any.

    An entry for a requested extra takes precedence over one for the project itself.
    """
    entries: list[Any] = source if isinstance(source, list) else [source]
    for entry in entries:
        if not isinstance(entry, dict) or sum(bool(entry.get(kind)) for kind in _KINDS) != 1:
            raise ValueError(f"it needs exactly one of {', '.join(_KINDS)}")
        for key, value in entry.items():
            if key not in (*_FLAGS, *_TEXTS, "group"):
                raise ValueError(f"{key} is an unknown key")
            if not isinstance(value, bool if key in _FLAGS else str):
                raise ValueError(f"{key} must be {'true or false' if key in _FLAGS else 'text'}")
    asked = set(map(canonicalize_name, extras))
    for entry in sorted(entries, key=lambda entry: "extra" not in entry):
        is_asked = "extra" not in entry or canonicalize_name(entry["extra"]) in asked
        is_here = "marker" not in entry or Marker(entry["marker"]).evaluate(dict(markers))
        if is_asked and is_here and "group" not in entry:
            return dict(entry)
    return None
