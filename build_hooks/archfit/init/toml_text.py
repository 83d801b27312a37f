"""Adds keys to a pyproject.toml, keeping its comments and its other tables as they are."""

import textwrap
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager
from typing import Any

import tomlkit
import tomlkit.items

_WIDTH = 100
_ARRAYS_OF_TABLES = ("extensions", "flags")
_INLINE_TABLES = (
    "when",
    "license",
    "readme",
    "version",
    "dependencies",
    "description",
    "classifiers",
)
_PARENTS_OF_INLINE_TABLES = ("options",)
_MEANINGFUL_WHEN_EMPTY = ("packages",)
_SHARED_TABLES = ("build-system", "project", "tool", "setuptools", "dynamic", "archfit")


def _inline(value: Any) -> Any:
    if isinstance(value, Mapping):
        table = tomlkit.inline_table()
        table.update({key: _inline(item) for key, item in value.items()})
        return table
    if isinstance(value, list | tuple):
        array = tomlkit.array()
        array.extend(map(_inline, value))
        return array
    return value


def _item(key: str, value: Any, parent_key: str) -> Any:
    if key in _ARRAYS_OF_TABLES and parent_key in ("archfit", "extensions"):
        tables = tomlkit.aot()
        for entry in value:
            tables.append(_table(entry, key))
        return tables
    if (
        isinstance(value, Mapping)
        and key not in _INLINE_TABLES
        and parent_key not in _PARENTS_OF_INLINE_TABLES
    ):
        return _table(value, key)
    item = _inline(value)
    if isinstance(value, list | tuple) and len(key) + len(item.as_string()) + 3 > _WIDTH:
        item.multiline(True)
    return item


def _table(values: Mapping[str, Any], name: str) -> Any:
    table = tomlkit.table()
    add_missing(table, values, name)
    return table


@contextmanager
def _above_last_comments(table: Any) -> Iterator[None]:
    """Makes keys that are added in this block go above the table's trailing comments.

    Those comments usually describe the next table, but tomlkit counts them as part of this one.
    """
    body = table.value.body if isinstance(table, tomlkit.items.Table) else []
    last: list[Any] = []
    while body and isinstance(body[-1][1], tomlkit.items.Comment | tomlkit.items.Whitespace):
        last.insert(0, body.pop())
    yield
    body += last


def add_missing(table: MutableMapping[str, Any], values: Mapping[str, Any], name: str = "") -> None:
    """Adds the keys that `table` lacks, and keeps those it has. Most empty values are left out."""
    keeps_empty = name in ("optional-dependencies", "tool", "package-dir")
    for key, value in values.items():
        is_empty = value is None or value in ("", [], {})
        if is_empty and (value is None or not (keeps_empty or key in _MEANINGFUL_WHEN_EMPTY)):
            continue
        if key not in table:
            table[key] = _item(key, value, name)
        elif isinstance(value, Mapping) and key in _SHARED_TABLES:
            with _above_last_comments(table[key]):
                add_missing(table[key], value, key)


def as_comments(heading: str, notes: Sequence[str]) -> str:
    lines = [heading]
    for note in notes:
        printable = "".join(c if c.isprintable() else " " for c in note)
        lines += textwrap.wrap(printable, _WIDTH - 2, initial_indent="- ", subsequent_indent="  ")
    return "".join(f"# {line}\n" for line in lines)
