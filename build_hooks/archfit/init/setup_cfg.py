"""Reads the values that setup.cfg takes from elsewhere, with `attr:` or `file:`."""

import configparser
from pathlib import Path
from typing import Any

# Maps setup.cfg's keys to their names in `[tool.setuptools.dynamic]`.
DYNAMIC_KEYS = {
    "version": "version",
    "description": "description",
    "long_description": "readme",
    "classifiers": "classifiers",
    "entry_points": "entry-points",
}


def origins_in_config(root: Path) -> dict[str, dict[str, Any]]:
    """Returns each `attr:` or `file:` value by key, in the form of `[tool.setuptools.dynamic]`."""
    parser = configparser.ConfigParser(interpolation=None)
    parser.read(root / "setup.cfg", "utf-8")
    origins: dict[str, dict[str, Any]] = {}
    for section in (s for s in parser.sections() if s.startswith(("metadata", "options"))):
        for key, value in parser.items(section):
            kind, _, rest = value.strip().partition(":")
            if kind in ("attr", "file"):
                names = [name.strip() for name in rest.split(",")]
                origins[key] = {kind: names if kind == "file" else names[0]}
    return origins
