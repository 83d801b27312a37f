"""Reads what an installed package was built for, and where it came from, without importing it."""

import ast
import csv
import json
import urllib.parse
from collections.abc import Mapping
from importlib.metadata import Distribution
from pathlib import Path
from typing import Any

from packaging.version import Version

from archfit.rendering.record import RECORD_FILE

RECORD_IN_DIST_INFO = "archfit.json"  # for a package that has no _archfit.py


def build_of(record: bytes) -> dict[str, Any] | None:
    """The `BUILD` of an `_archfit.py`."""
    if b"Written by archfit" not in record:
        return None
    assignments = (node for node in ast.parse(record).body if isinstance(node, ast.AnnAssign))
    values = (node.value for node in assignments if ast.unparse(node.target) == "BUILD")
    return next((ast.literal_eval(value) for value in values if value), None)


def _origin(distribution: Distribution) -> dict[str, Any]:
    origin: dict[str, Any] = json.loads(distribution.read_text("direct_url.json") or "{}")
    return origin


def _path_of(origin: dict[str, Any]) -> Path:
    return Path(urllib.parse.unquote(urllib.parse.urlparse(origin["url"]).path))


def installed_from(url: str, installed: Mapping[str, Distribution]) -> str | None:
    """The package that came from this archive or repository, at any revision."""

    def place(address: str, folder: str) -> tuple[str | None, str, str]:
        parts = urllib.parse.urlsplit(address)
        return parts.hostname, parts.path.partition("@")[0], folder

    fragment = dict(urllib.parse.parse_qsl(urllib.parse.urlsplit(url).fragment))
    wanted = place(url, fragment.get("subdirectory", ""))
    origins = ((name, _origin(distribution)) for name, distribution in installed.items())
    places = {place(o["url"], o.get("subdirectory", "")): name for name, o in origins if o}
    return places.get(wanted)


def record_of(distribution: Distribution) -> dict[str, Any] | None:
    if text := distribution.read_text(RECORD_IN_DIST_INFO):
        record: dict[str, Any] = json.loads(text)
        return record
    paths = files_of(distribution, RECORD_FILE)
    if (origin := _origin(distribution)).get("dir_info", {}).get("editable"):
        root = _path_of(origin)
        paths += [*root.glob(f"*/{RECORD_FILE}"), *root.glob(f"*/*/{RECORD_FILE}")]
    return next(filter(None, (build_of(path.read_bytes()) for path in paths)), None)


def files_of(distribution: Distribution, ending: str) -> list[Path]:
    """Quicker than `Distribution.files`, which looks at every file."""
    rows = csv.reader((distribution.read_text("RECORD") or "").splitlines())
    names = (row[0] for row in rows if row and row[0].endswith(ending))
    return [path for name in names if (path := Path(str(distribution.locate_file(name)))).is_file()]


def is_prebuilt(distribution: Distribution) -> bool:
    """Its makers built it for an index, and may publish no source."""
    return "manylinux" in (distribution.read_text("WHEEL") or "")


def came_from_wheel_file(distribution: Distribution) -> bool:
    """Named by path or URL, so nothing says where its source is."""
    origin = _origin(distribution)
    return "archive_info" in origin and _path_of(origin).suffix == ".whl"


def requirement_of(distribution: Distribution) -> list[str]:
    """The arguments that name its source again."""
    name, origin = distribution.name, _origin(distribution)
    folder = f"#subdirectory={origin['subdirectory']}" if "subdirectory" in origin else ""
    if vcs := origin.get("vcs_info"):
        return [f"{name} @ {vcs['vcs']}+{origin['url']}@{vcs['commit_id']}{folder}"]
    if "dir_info" in origin:
        editable = ["-e"] if origin["dir_info"].get("editable") else []
        return [*editable, str(_path_of(origin) / origin.get("subdirectory", ""))]
    if origin and not came_from_wheel_file(distribution):
        return [f"{name} @ {origin['url']}{folder}"]
    return [f"{name}=={Version(distribution.version).public}"]
