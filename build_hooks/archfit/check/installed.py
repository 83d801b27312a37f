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
    """Returns the packages in these folders, by canonical name.

    If several have the same name, the first one wins, as it does for an import.
    """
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


@functools.cache  # `requirements_of` calls this for each extra of a package
def _all_requirements_of(distribution: Distribution) -> list[Requirement]:
    found = []
    for text in distribution.requires or ():
        # Old packages have invalid requirements, and pip already reports those.
        with contextlib.suppress(InvalidRequirement):
            found.append(Requirement(text))
    return found


def requirements_of(distribution: Distribution, extra: str = "") -> Iterator[Requirement]:
    """Yields the package's requirements whose markers hold in this interpreter, given `extra`."""
    for needed in _all_requirements_of(distribution):
        if needed.marker is None or needed.marker.evaluate({"extra": extra}):
            yield needed


def needed_by(
    names: Iterable[str],
    installed: Mapping[str, Distribution],
    follows: Callable[[Requirement], bool] = lambda _: True,
) -> list[Requirement]:
    """Returns the direct and indirect requirements of these packages, where they are installed.

    A requirement that `follows` rejects is left out, and its own requirements are not visited.
    """
    found, waiting = [], [(name, "") for name in names if name in installed]
    for name, extra in waiting:
        for needed in requirements_of(installed[name], extra):
            key = canonicalize_name(needed.name)
            if key in installed and follows(needed):
                found.append(needed)
                waiting += [(key, e) for e in ("", *needed.extras) if (key, e) not in waiting]
    return found


def build_of(record: bytes) -> dict[str, Any] | None:
    """Returns `BUILD` from the text of an `_archfit.py`, or None if archfit did not write it."""
    if b"Written by archfit" not in record:
        return None
    assignments = (node for node in ast.parse(record).body if isinstance(node, ast.AnnAssign))
    values = (node.value for node in assignments if ast.unparse(node.target) == "BUILD")
    return next((ast.literal_eval(value) for value in values if value), None)


def _origin(distribution: Distribution) -> dict[str, Any]:
    """Returns the package's `direct_url.json`, or an empty dict if that is missing or damaged."""
    with contextlib.suppress(ValueError):
        return dict(json.loads(distribution.read_text("direct_url.json") or "{}"))
    return {}


def _path_of(origin: dict[str, Any]) -> Path:
    return Path(urllib.parse.unquote(urllib.parse.urlparse(origin["url"]).path))


def listed_names(distribution: Distribution) -> list[str]:
    """Returns the relative paths of the files that the installer recorded for the package."""
    listing = distribution.read_text("RECORD") or distribution.read_text("installed-files.txt")
    return [row[0] for row in csv.reader((listing or "").splitlines()) if row]


def listed_files(distribution: Distribution, pattern: str) -> list[Path]:
    """Returns the package's recorded files that match `pattern`, whether or not they exist.

    `Distribution.files` is slower, because it looks at every file.
    """
    names = filter(re.compile(pattern).search, listed_names(distribution))
    return [Path(str(distribution.locate_file(name))) for name in names]


def files_of(distribution: Distribution, pattern: str) -> list[Path]:
    """Returns the package's recorded files that match `pattern` and exist."""
    return list(filter(Path.is_file, listed_files(distribution, pattern)))


def _is_in_place(distribution: Distribution) -> bool:
    """Returns whether the package is an editable install or an egg, whose files are not listed."""
    is_editable = _origin(distribution).get("dir_info", {}).get("editable")
    return bool(is_editable) or distribution.read_text("RECORD") is None


def files_in_use(distribution: Distribution, user: Environment, pattern: str) -> list[Path]:
    """Returns `files_of`, plus the matching files that an editable install or an egg imports."""
    found = files_of(distribution, pattern)
    if not _is_in_place(distribution):
        return found
    modules = (distribution.read_text("top_level.txt") or "").split()
    locations = _locations(user, modules) if modules else []
    # Another package may have a module of the same name, so ignore those in site-packages.
    if origin := _origin(distribution):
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
    """Yields the files at or under `location`, skipping folders that cannot be subpackages."""
    if location.is_file():
        yield location
    for folder, folders, files in os.walk(location):
        packages = (name for name in folders if name.isidentifier() and name != "build")
        folders[:] = [name for name in packages if not Path(folder, name, "pyvenv.cfg").exists()]
        yield from filter(Path.is_file, (Path(folder, name) for name in files))


def is_built_by_archfit(distribution: Distribution) -> bool:
    return bool(files_of(distribution, rf"{_RECORD_BESIDE_MODULES}|/archfit(-install)?\.json$"))


def record_of(distribution: Distribution, user: Environment) -> dict[str, Any] | None:
    """Returns archfit's record of the package's build, or None if it has none.

    For an editable install, the key `is_outdated` is added if the binaries in the checkout are not
    the recorded ones, as after another build there.
    """
    if text := distribution.read_text(RECORD_IN_DIST_INFO):
        try:
            record: dict[str, Any] = json.loads(text)
        except ValueError:  # The package is then checked like any that has no record.
            return None
        if not _origin(distribution).get("dir_info", {}).get("editable"):
            return record
        present = set(map(digest_file, files_in_use(distribution, user, LIBRARY)))
        is_current = "binaries" in record and present >= set(record["binaries"].values())
        return record if is_current else {**record, "is_outdated": True}
    paths = files_in_use(distribution, user, _RECORD_BESIDE_MODULES)
    return next(filter(None, (build_of(path.read_bytes()) for path in paths)), None)


def is_prebuilt(distribution: Distribution) -> bool:
    """Returns whether the package came from a manylinux wheel, which may have no public source."""
    return "manylinux" in (distribution.read_text("WHEEL") or "")


def came_from_an_index(distribution: Distribution) -> bool:
    """Returns whether pip took the package from an index.

    pip writes `direct_url.json` for every other source, so even a damaged one rules an index out.
    """
    return distribution.read_text("direct_url.json") is None


def _came_from_wheel_file(distribution: Distribution) -> bool:
    """Returns whether the package came from a wheel's path or URL, so its source is unknown."""
    origin = _origin(distribution)
    return "archive_info" in origin and _path_of(origin).suffix == ".whl"


def direct_source(distribution: Distribution) -> list[str] | None:
    """Returns pip's arguments for the folder, repository or sdist that the package came from.

    The result is None if it came from an index or a wheel file, or if its folder is gone.
    """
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
