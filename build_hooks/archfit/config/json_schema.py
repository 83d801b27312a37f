"""Generates a JSON schema of `[tool.archfit]` from the declarations, for editors."""

import dataclasses
import inspect
import types
import typing
from typing import Annotated, Any

from archfit.config.declarations import MACRO_KEYS, Config, Option, Source, Submodule, Tunable
from archfit.config.from_table import keys_of
from archfit.config.settings import FIELDS

Schema = dict[str, Any]

_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean"}
_SCALAR = ["string", "number", "boolean"]
# These classes also accept a plain value in place of a table.
_SHORT_FORMS: dict[type, Schema] = {
    Source: {"type": "string"},
    Submodule: {"type": "string"},
    Tunable: {"type": "string"},
    Option: {"type": [*_SCALAR, "array"]},
}
_MACROS = {
    "anyOf": [
        {"type": "array", "items": {"type": ["string", "array"]}},
        {"type": "object", "additionalProperties": {"type": _SCALAR}},
    ]
}


def _schema_of(kind: Any) -> Schema:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if kind is Any:
        return {}
    if origin is Annotated:
        return {"description": arguments[1], **_schema_of(arguments[0])}
    if origin in (types.UnionType, typing.Union):  # only ever `X | None`, and TOML has no null
        return _schema_of(arguments[0])
    if origin is tuple:
        return {"type": "array", "items": _schema_of(arguments[0])}
    if origin is dict:
        return {"type": "object", "additionalProperties": _schema_of(arguments[1])}
    if kind in _TYPES:
        return {"type": _TYPES[kind]}
    return {"anyOf": [_SHORT_FORMS[kind], _table(kind)]} if kind in _SHORT_FORMS else _table(kind)


def _table(kind: type) -> Schema:
    hints = typing.get_type_hints(kind, include_extras=True)
    properties, required = {}, []
    for key, field in keys_of(kind).items():
        schema = _schema_of(hints[field.name])
        is_macros = key in MACRO_KEYS
        properties[key] = {"description": schema["description"], **_MACROS} if is_macros else schema
        if field.default is field.default_factory is dataclasses.MISSING:
            required.append(key)
    return {
        "title": inspect.getdoc(kind),
        "type": "object",
        "properties": properties,
        "required": required,
        "additionalProperties": False,
    }


def pyproject_schema() -> Schema:
    table = _table(Config)
    for key, setting in FIELDS.items():
        table["properties"][key] = {
            "description": setting.metadata["meaning"],
            "type": [*_SCALAR, "array"],
        }
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "pyproject.toml of an archfit project",
        "type": "object",
        "properties": {"tool": {"properties": {"archfit": {**table, "title": "archfit"}}}},
    }
