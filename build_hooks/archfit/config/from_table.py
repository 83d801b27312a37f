"""Converts TOML and JSON tables to dataclasses, and reports unknown keys and wrong types."""

import dataclasses
import functools
import sys
import types
import typing
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any, TypeVar

from archfit.support.errors import ArchfitError, unknown

T = TypeVar("T")

_TYPE_NAMES = {str: "a string", int: "an integer", float: "a number", bool: "true or false"}
_hints = functools.cache(typing.get_type_hints)


def key_of(field_name: str) -> str:
    return field_name.replace("_", "-")


def keys_of(kind: Any) -> dict[str, dataclasses.Field[Any]]:
    """Returns the dataclass's fields that a table may set, by their keys."""
    return {key_of(f.name): f for f in dataclasses.fields(kind) if f.metadata.get("is_key", True)}


def convert(kind: type[T], value: object, where: str) -> T:
    """Converts a value to the type `kind`. `where` names the value in error messages.

    A dataclass may define `expand(value)`, which turns its short forms into a full table.
    """
    result: T = _convert(kind, value, where)
    return result


def _convert(kind: Any, value: Any, where: str) -> Any:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if kind is Any:
        return value
    if origin in (types.UnionType, typing.Union):  # only ever `X | None`
        return None if value is None else _convert(arguments[0], value, where)
    if origin is tuple:
        _require(isinstance(value, list | tuple), "a list", value, where)
        return tuple(_convert(arguments[0], item, f"{where}[{i}]") for i, item in enumerate(value))
    if origin is dict:
        _require(isinstance(value, Mapping), "a table", value, where)
        return {key: _convert(arguments[1], item, f"{where}.{key}") for key, item in value.items()}
    if dataclasses.is_dataclass(kind):
        return _convert_table(kind, value, where)
    if kind is str and isinstance(value, PurePath):
        return str(value)
    _require(
        type(value) is kind or (kind, type(value)) == (float, int), _TYPE_NAMES[kind], value, where
    )
    require_plain(value, where)
    return kind(value)


def require_plain(value: object, where: str) -> None:
    """Raises unless the value can be written to a lock, a C++ literal and `_archfit.py`."""
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            require_plain(item, where)
    elif isinstance(value, str):
        _require("\0" not in value, "text without a NUL character", value, where)
    elif isinstance(value, int | float):
        _require(abs(value) <= sys.float_info.max, "a finite number", value, where)
    else:
        _require(False, "a string, a number, true or false, a list or a table", value, where)


def _convert_table(kind: Any, value: Any, where: str) -> Any:
    fields = keys_of(kind)
    if isinstance(value, kind):
        value = {key: getattr(value, field.name) for key, field in fields.items()}
    if hasattr(kind, "expand"):
        value = kind.expand(value)
    _require(isinstance(value, Mapping), "a table", value, where)
    for key in value:
        if key not in fields:
            raise unknown("key", key, fields, where)
    for key, field in fields.items():
        if key not in value and field.default is field.default_factory is dataclasses.MISSING:
            raise ArchfitError(f"{where} lacks the key {key!r}", "add it")
    return kind(
        **{
            fields[key].name: _convert(_hints(kind)[fields[key].name], item, f"{where}.{key}")
            for key, item in value.items()
        }
    )


def _require(fits: bool, expected: str, value: object, where: str) -> None:
    if not fits:
        raise ArchfitError(f"{where} is {value!r:.80}", f"make it {expected}")
