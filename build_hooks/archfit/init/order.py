"""Preserves the order of flags that override each other, such as -O0 and -O2."""

import itertools
import json
import re
from collections.abc import Iterator, Sequence

from archfit.init.modules import Entry, Module

Groups = dict[str, dict[str, list[Entry]]]  # entries by condition (as JSON), then by TOML key

ALWAYS = json.dumps({})
# Each substitution strips a flag's value or negation, leaving what the flag controls.
_TO_SUBJECT = ((r"-[DU] ?(\w+).*", r"-D\1"), (r"-O\w*", "-O"), (r"no-|=[^-].*", ""))


def _subject(entry: Entry) -> tuple[str, str]:
    """Returns what a flag controls, so that -DX and -UX, or -O0 and -O2, give the same result."""
    text = "" if entry.key.endswith("-dirs") else " ".join(entry.words)
    for pattern, replacement in _TO_SUBJECT:
        text = re.sub(pattern, replacement, text)
    return entry.key, text


def _conflict(one: Entry, other: Entry) -> bool:
    """Returns whether two different entries control the same thing, so that their order matters."""
    return one.words != other.words and _subject(one) == _subject(other)


def _in_order(groups: Groups) -> list[Entry]:
    return [entry for lists in groups.values() for entries in lists.values() for entry in entries]


def reordered_flags(groups: Groups, variants: Sequence[Module]) -> list[tuple[str, str]]:
    """Returns the pairs of conflicting flags whose order in `groups` differs from setup.py's."""
    places = {entry: index for index, entry in enumerate(_in_order(groups))}

    def pairs(entries: Sequence[Entry]) -> Iterator[tuple[str, str]]:
        for first, second in itertools.combinations(filter(places.__contains__, entries), 2):
            if places[first] > places[second] and _conflict(first, second):
                yield " ".join(first.words), " ".join(second.words)

    distinct = dict.fromkeys(variant.entries for variant in variants)
    return list(dict.fromkeys(pair for entries in distinct for pair in pairs(entries)))


def take_shared(per_extension: Sequence[Groups]) -> Groups:
    """Removes the leading flags that all extensions share from their groups, and returns them.

    Shared flags come before each extension's own, so a conditional flag is not moved if it
    conflicts with any other.
    """

    def may_move(entry: Entry, condition: str) -> bool:
        others = (other for groups in per_extension for other in _in_order(groups))
        return condition == ALWAYS or not any(_conflict(entry, other) for other in others)

    shared: Groups = {}
    for condition, lists in per_extension[0].items() if len(per_extension) > 1 else ():
        for key, first in lists.items():
            all_lists = [groups.get(condition, {}).get(key, []) for groups in per_extension]
            while first and all(entries[:1] == first[:1] for entries in all_lists):
                if not may_move(first[0], condition):
                    break
                shared.setdefault(condition, {}).setdefault(key, []).append(first[0])
                for entries in all_lists:
                    del entries[0]
    return shared
