"""`--patch NAME=FILE` and `--env NAME:KEY=VALUE`: the user's changes to one package's build."""

import difflib
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from packaging.utils import canonicalize_name

from archfit.check.receipts import Receipt
from archfit.install.patching import Patch, read_patch
from archfit.support.errors import ArchfitError
from archfit.support.secrets import watch_for

_PATCH = re.compile(r"(\w[\w.-]*)=(.+)", re.S)
_VARIABLE = re.compile(r"(\w[\w.-]*):([A-Za-z_]\w*)=(.*)", re.S)


@dataclass(frozen=True)
class Changes:
    patches: tuple[Patch, ...] = ()
    variables: Mapping[str, str] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.patches or self.variables)

    def __or__(self, later: "Changes") -> "Changes":
        texts = {patch.text for patch in self.patches}
        patches = (*self.patches, *(patch for patch in later.patches if patch.text not in texts))
        return Changes(patches, {**self.variables, **later.variables})

    def __str__(self) -> str:
        patches = (f"--patch {patch.name}" for patch in self.patches)
        return ", ".join([*patches, *(f"--env {name}" for name in self.variables)])

    def without(self, other: "Changes") -> "Changes":
        """Returns the changes that `other` neither repeats nor replaces.

        Patches match by text or by file name, so an edited patch replaces its old version.
        """
        kept = {part for patch in other.patches for part in (patch.name, patch.text)}
        return Changes(
            tuple(patch for patch in self.patches if not kept & {patch.name, patch.text}),
            {name: value for name, value in self.variables.items() if name not in other.variables},
        )

    def are_those_of(self, receipt: Receipt) -> bool:
        """Returns whether the receipt records exactly these changes.

        A secret value is not recorded, so it never matches.
        """
        texts = [patch.text for patch in self.patches]
        recorded = [patch.text for patch in recorded_changes(receipt, {}).patches]
        return texts == recorded and self.variables == receipt.own_variables


def recorded_changes(receipt: Receipt, environ: Mapping[str, str]) -> Changes:
    """Returns the changes in a receipt. Secret values are not in it, and come from `environ`."""
    return Changes(
        tuple(Patch(**patch) for patch in receipt.patches),
        {n: environ.get(n, "") if v is None else v for n, v in receipt.own_variables.items()},
    )


def parse_changes(patches: Iterable[str], variables: Iterable[str]) -> dict[str, Changes]:
    """Parses the values of --patch and --env. Returns the changes by canonical package name."""
    found: list[tuple[str, Changes]] = []
    for text in patches:
        if not (parts := _PATCH.fullmatch(text)):
            raise ArchfitError(f"cannot use --patch {text}", "write it as --patch NAME=FILE")
        found.append((parts[1], Changes((read_patch(Path(parts[2]).expanduser()),))))
    for text in variables:
        if not (parts := _VARIABLE.fullmatch(text)):
            raise ArchfitError(
                f"cannot use --env {text.partition('=')[0]}",  # the value may be secret
                "write it as --env NAME:KEY=VALUE, where NAME is the package",
            )
        watch_for(parts[2], parts[3])
        found.append((parts[1], Changes(variables={parts[2]: parts[3]})))
    by_name: dict[str, Changes] = {}
    for name, changes in found:
        key = canonicalize_name(name)
        by_name[key] = by_name.get(key, Changes()) | changes
    return by_name


def require_known(given: Mapping[str, Changes], names: Iterable[str]) -> None:
    """Raises if a change names none of `names`, the packages that the command installs."""
    known = sorted(set(map(canonicalize_name, names)))
    for name in (name for name in given if name not in known):
        nearest = difflib.get_close_matches(name, known, n=3, cutoff=0)
        raise ArchfitError(
            f"no package of this command is named {name}, so {given[name]} would have no effect",
            f"correct the name; the nearest are {', '.join(nearest) or 'none'}",
        )


def changes_for(names: Iterable[str], given: Mapping[str, Changes]) -> Changes:
    """Merges the changes that were given under any of one package's names."""
    known, joined = set(map(canonicalize_name, names)), Changes()
    for name in (name for name in given if name in known):
        joined |= given[name]
    return joined
