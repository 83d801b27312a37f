"""Reads an installed package without importing it: its files, its record and its source."""

import ast
import contextlib
import csv
import functools
import json
import os
import re
import urllib.parse
from collections.abc import Callable, Iterable, Iterator, Mapping
from importlib.metadata import Distribution, distributions
from pathlib import Path
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from archfit.probes.environments import Environment
from archfit.rendering.record import RECORD_FILE
from archfit.support.files import digest_file
from archfit.support.processes import run

RECORD_IN_DIST_INFO = "archfit.json"  # for a package that has no _archfit.py
LIBRARY = r"\.so(\.\d+)*$"
_RECORD_BESIDE_MODULES = rf"(^|/){re.escape(RECORD_FILE)}$"
_FIND_MODULES = """
import importlib.util, json, sys
sys.path[:] = filter(None, sys.path)
specs = filter(None, map(importlib.util.find_spec, sys.argv[1:]))
print(json.dumps([p for s in specs for p in s.submodule_search_locations or [s.origin] if p]))
"""


def distributions_in(*folders: str | Path) -> dict[str, Distribution]:
    """By canonical name. The first of a name hides the others, as it does for an import."""
    found: dict[str, Distribution] = {}
    for distribution in distributions(path=list(map(str, folders))):
        # Parsing all of each package's metadata would take most of a second.
        text = distribution.read_text("METADATA") or distribution.read_text("PKG-INFO") or ""
        if name := re.search(r"^Name: *(\S+)", text, re.M):
            found.setdefault(canonicalize_name(name[1]), distribution)
    return found


def is_met(requirement: Requirement, installed: Mapping[str, Distribution]) -> bool:
    found = installed.get(canonicalize_name(requirement.name))
    return found is not None and requirement.specifier.contains(found.version, prereleases=True)


@functools.cache  # a package is asked once for each of its extras
def _all_requirements_of(distribution: Distribution) -> list[Requirement]:
    found = []
    for text in distribution.requires or ():
        with contextlib.suppress(InvalidRequirement):  # old packages have them, and pip says so
            found.append(Requirement(text))
    return found


def requirements_of(distribution: Distribution, extra: str = "") -> Iterator[Requirement]:
    """Those that apply on this machine."""
    for needed in _all_requirements_of(distribution):
        if needed.marker is None or needed.marker.evaluate({"extra": extra}):
            yield needed


def needed_by(
    names: Iterable[str],
    installed: Mapping[str, Distribution],
    follows: Callable[[Requirement], bool] = lambda _: True,
) -> list[Requirement]:
    """The requirements of these packages, and theirs in turn, that are installed."""
    found, waiting = [], [(name, "") for name in names if name in installed]
    for name, extra in waiting:
        for needed in requirements_of(installed[name], extra):
            key = canonicalize_name(needed.name)
            if key in installed and follows(needed):
                found.append(needed)
                waiting += [(key, e) for e in ("", *needed.extras) if (key, e) not in waiting]
    return found


def build_of(record: bytes) -> dict[str, Any] | None:
    """The `BUILD` of an `_archfit.py`."""
    if b"Written by archfit" not in record:
        return None
    assignments = (node for node in ast.parse(record).body if isinstance(node, ast.AnnAssign))
    values = (node.value for node in assignments if ast.unparse(node.target) == "BUILD")
    return next((ast.literal_eval(value) for value in values if value), None)


def _origin(distribution: Distribution) -> dict[str, Any]:
    with contextlib.suppress(ValueError):  # a damaged one says nothing
        return dict(json.loads(distribution.read_text("direct_url.json") or "{}"))
    return {}


def _path_of(origin: dict[str, Any]) -> Path:
    return Path(urllib.parse.unquote(urllib.parse.urlparse(origin["url"]).path))


def listed_names(distribution: Distribution) -> list[str]:
    listing = distribution.read_text("RECORD") or distribution.read_text("installed-files.txt")
    return [row[0] for row in csv.reader((listing or "").splitlines()) if row]


def listed_files(distribution: Distribution, pattern: str) -> list[Path]:
    """Returns those whose names match. `Distribution.files` would look at every one."""
    names = filter(re.compile(pattern).search, listed_names(distribution))
    return [Path(str(distribution.locate_file(name))) for name in names]


def files_of(distribution: Distribution, pattern: str) -> list[Path]:
    return list(filter(Path.is_file, listed_files(distribution, pattern)))


def _is_in_place(distribution: Distribution) -> bool:
    """Whether its files are listed nowhere, as those of an editable install or of an egg are."""
    is_editable = _origin(distribution).get("dir_info", {}).get("editable")
    return bool(is_editable) or distribution.read_text("RECORD") is None


def files_in_use(distribution: Distribution, user: Environment, pattern: str) -> list[Path]:
    """With those that an editable install imports from its checkout."""
    found = files_of(distribution, pattern)
    if not _is_in_place(distribution):
        return found
    modules = (distribution.read_text("top_level.txt") or "").split()
    locations = _locations(user, modules) if modules else []
    if origin := _origin(distribution):  # another package may have a module of the same name
        locations = [p for p in locations if "site-packages" not in p.parts] or [_path_of(origin)]
    found += (file for location in locations for file in importable_files(location))
    of_other_pythons = re.compile(rf"\.(?!{re.escape(user.abi)}\.)cpython-[^/]+$")
    return [p for p in found if re.search(pattern, str(p)) and not of_other_pythons.search(p.name)]


def _locations(user: Environment, modules: list[str]) -> list[Path]:
    """Asks the interpreter where it would import these top-level modules from."""
    command = [user.python, "-c", _FIND_MODULES, *filter(str.isidentifier, modules)]
    answer = run(command, user.variables)
    locations = [] if answer.failure else json.loads(answer.stdout.splitlines()[-1])
    return list(filter(Path.exists, map(Path, locations)))


def importable_files(location: Path) -> Iterator[Path]:
    if location.is_file():
        yield location
    for folder, folders, files in os.walk(location):
        packages = (name for name in folders if name.isidentifier() and name != "build")
        folders[:] = [name for name in packages if not Path(folder, name, "pyvenv.cfg").exists()]
        yield from filter(Path.is_file, (Path(folder, name) for name in files))


def is_built_by_archfit(distribution: Distribution) -> bool:
    return bool(files_of(distribution, rf"{_RECORD_BESIDE_MODULES}|/archfit(-install)?\.json$"))


def record_of(distribution: Distribution, user: Environment) -> dict[str, Any] | None:
    """It has the key `is_outdated` if another build has since replaced a checkout's binaries."""
    if text := distribution.read_text(RECORD_IN_DIST_INFO):
        try:
            record: dict[str, Any] = json.loads(text)
        except ValueError:  # its binaries are then judged as anyone's are
            return None
        if not _origin(distribution).get("dir_info", {}).get("editable"):
            return record
        present = set(map(digest_file, files_in_use(distribution, user, LIBRARY)))
        is_current = "binaries" in record and present >= set(record["binaries"].values())
        return record if is_current else {**record, "is_outdated": True}
    paths = files_in_use(distribution, user, _RECORD_BESIDE_MODULES)
    return next(filter(None, (build_of(path.read_bytes()) for path in paths)), None)


def is_prebuilt(distribution: Distribution) -> bool:
    """Its makers built it for an index, and may publish no source."""
    return "manylinux" in (distribution.read_text("WHEEL") or "")


def came_from_an_index(distribution: Distribution) -> bool:
    """pip writes this file for every other source, so even a damaged one rules an index out."""
    return distribution.read_text("direct_url.json") is None


def _came_from_wheel_file(distribution: Distribution) -> bool:
    """Named by path or URL, so nothing says where its source is."""
    origin = _origin(distribution)
    return "archive_info" in origin and _path_of(origin).suffix == ".whl"


def direct_source(distribution: Distribution) -> list[str] | None:
    """pip's arguments for the folder, repository or sdist that it was installed from."""
    name, origin = distribution.name, _origin(distribution)
    if not origin or _came_from_wheel_file(distribution):
        return None
    if "dir_info" in origin:
        editable = ["-e"] if origin["dir_info"].get("editable") else []
        folder = _path_of(origin) / origin.get("subdirectory", "")
        return [*editable, str(folder)] if folder.is_dir() else None
    url = origin["url"].replace(" ", "%20")
    parts = [f"subdirectory={origin['subdirectory']}"] if "subdirectory" in origin else []
    if vcs := origin.get("vcs_info"):
        url = f"{vcs['vcs']}+{url}@{vcs['commit_id']}"
    elif checksum := origin["archive_info"].get("hash"):
        parts.insert(0, checksum)
    return [f"{name} @ {url}{'#' if parts else ''}{'&'.join(parts)}"]
