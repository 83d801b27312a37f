"""Reads the known repairs, and matches them to errors.

Each repair is a TOML file in `known/`, as CONTRIBUTING.md describes.
"""

import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from archfit.compiling.repairs.missing import missing_names, short_name
from archfit.compiling.view import REPAIRS
from archfit.config.from_table import convert
from archfit.support.files import read_toml

SCRIPT = "script"  # the kind of a failure in a package's own build code


@dataclass(frozen=True)
class Repair:
    cause: str  # what changed, and in which release
    kinds: tuple[str, ...] = ("c++", "cuda")  # the kinds of step that it applies to
    names: tuple[str, ...] = ()  # it applies when an error says that one of these is missing
    errors: tuple[str, ...] = ()  # it also applies when an error matches one of these patterns
    fails_at_link: bool = False  # the linker reports the error, but the sources get the repair
    signs: tuple[str, ...] = ()  # patterns that, like `names`, show that a source needs it
    flags: tuple[str, ...] = ()
    dropped_flags: tuple[str, ...] = ()
    requires: tuple[str, ...] = ()  # packages for the build script's temporary environment
    # These environment variables are set for the build script.
    variables: dict[str, str] = field(default_factory=dict, hash=False)
    fix: str = ""  # advice for the user, if no automatic repair is safe
    # One file can define many similar repairs. Each key fills `{each}`, and its value is `names`.
    each: dict[str, tuple[str, ...]] = field(default_factory=dict, hash=False)
    name: str = field(default="", metadata={"is_key": False})
    has_headers: bool = field(default=False, metadata={"is_key": False})

    @functools.cached_property
    def sign(self) -> re.Pattern[str]:
        """The pattern that finds, in a source's text, signs that the source needs this repair.

        If the repair has neither `names` nor `signs`, it matches every source.
        """
        spelled = (re.escape(short_name(name)).replace("::", r"\s*::\s*") for name in self.names)
        return re.compile("|".join([*(rf"\b{name}\b" for name in spelled), *self.signs]))


def _read(path: Path) -> Iterator[Repair]:
    repair = convert(Repair, read_toml(path), str(path))
    repair = replace(repair, name=path.stem, has_headers=path.with_suffix("").is_dir())
    if not repair.each:
        yield repair
    for key, names in repair.each.items():
        yield replace(
            repair,
            name=f"{repair.name}:{key}",
            names=names,
            cause=repair.cause.replace("{each}", key),
            fix=repair.fix.replace("{each}", key),
            flags=tuple(flag.replace("{each}", key) for flag in repair.flags),
            requires=tuple(text.replace("{each}", key) for text in repair.requires),
            each={},
        )


@functools.cache
def catalogue() -> dict[str, Repair]:
    return {each.name: each for path in sorted(REPAIRS.glob("*.toml")) for each in _read(path)}


def matching_entries(kind: str, printed: str) -> list[Repair]:
    """Returns the entries that match the output of a failed step of this kind."""
    missing, is_link = missing_names(printed), kind.endswith("link")
    return [
        repair
        for repair in catalogue().values()
        if (kind in repair.kinds or (is_link and repair.fails_at_link))
        and (
            missing.intersection(map(short_name, repair.names))
            or any(re.search(pattern, printed) for pattern in repair.errors)
        )
    ]


def repairs_for(kind: str, printed: str) -> list[Repair]:
    """Returns the matching entries that repair the failure, not those that only give advice."""
    return [repair for repair in matching_entries(kind, printed) if not repair.fix]


def advice_for(kind: str, printed: str, repairs_are_on: bool) -> str:
    """Returns the cause and the fix to show for a failure that was not repaired."""
    advice = (
        f"{repair.cause}; {repair.fix or 'repairs=on fixes that'}"
        for repair in matching_entries(kind, printed)
        if repair.fix or not repairs_are_on
    )
    return "\n  and: ".join(advice)
