"""Parses and checks the values of a project's own options."""

from typing import Any

from archfit.config.declarations import Option
from archfit.config.from_table import require_plain
from archfit.support.errors import ArchfitError, unknown

SPELLINGS = {True: ("1", "true", "on", "yes", "y"), False: ("0", "false", "off", "no", "n")}


def parse_bool(text: str, where: str) -> bool:
    for value, spellings in SPELLINGS.items():
        if text.strip().lower() in spellings:
            return value
    raise unknown("value", text, SPELLINGS[True] + SPELLINGS[False], where)


def parse_option(name: str, option: Option, text: str, where: str) -> Any:
    value: Any
    if isinstance(option.default, list):
        like = next(iter([*option.default, *option.choices]), "")
        items = (_parse_like(like, item.strip(), where) for item in text.split(",") if item.strip())
        value = list(dict.fromkeys(items))
    else:
        value = _parse_like(option.default, text, where)
    check_option(name, option, value)
    return value


def _parse_like(example: object, text: str, where: str) -> object:
    """Parses the text as a value of the same type as `example`."""
    if isinstance(example, bool):
        return parse_bool(text, where)
    if isinstance(example, int | float):
        try:
            return type(example)(text)
        except ValueError as error:
            raise ArchfitError(f"{where} is {text!r}", f"give a number like {example}") from error
    if isinstance(example, str):
        return text
    raise ArchfitError(f"{where} sets a list of tables", "set it in pyproject.toml")


def check_option(name: str, option: Option, value: object) -> None:
    require_plain(value, f"the option {name}")
    if type(value) is not type(option.default):
        raise ArchfitError(
            f"the option {name} is {value!r:.80}", f"give a value like {option.default!r}"
        )
    for item in value if isinstance(value, list) else [value]:
        if option.choices and item not in option.choices:
            raise unknown(f"value of {name}:", item, map(str, option.choices))
