"""Reads what a declaration declares, if it has one of a few plain forms and no effect of its own.

Anything else is not read, and so stays. Patterns see an outline, in which brackets are empty.
"""

import re
from typing import Literal, NamedTuple

from archfit.compiling.lean.splitting import (
    PINNED,
    WORD,
    CannotPruneError,
    Span,
    declarations_in,
    groups_in,
)

OPERATOR = "operator"  # the one name of them all

_ATTRIBUTE = re.compile(
    r"__attribute__\s*\(\s*\(([^()]*(?:\([^()]*\)[^()]*)*)\)\s*\)|\[\[([^]]*)]]"
)
# None of these makes a compiler emit what nothing uses, as `used` or `global` does.
_PASSIVE_ATTRIBUTES = re.compile(
    r"(?:(?:__)?(?:gnu|clang|visibility|always_inline|noinline|deprecated|nodiscard|maybe_unused"
    r"|unused|noreturn|host|device|aligned|warn_unused_result|lifetimebound|cold|no_sanitize)"
    r"(?:__)?\b(?:\s*\([^()]*\))?|[\s,:])*"
)
_OPERATOR = re.compile(r"\boperator\b ?(?:\(\)|[^(;]*)")
_EMPTY_ANGLES, _ANGLES = re.compile(r"< ?>"), re.compile(r"<[^<>]*>")  # they become % and $

_TEMPLATE = r"(?P<template>(?:template ?[$%] ?)*)"
_NAME = r"(?P<owner>(?:\w+ ?\$? ?:: ?)*)(?P<name>~?\w+) ?(?P<arguments>[$%] ?)?"
_TYPE = r"(?P<type>(?:decltype ?\(\)|\w+\b|::|[ $%*&\"])*?)"
_CLASS = re.compile(
    _TEMPLATE + r"(?:class|struct|union) (?:alignas ?\(\) ?)?" + _NAME + r"(?:final ?)?"
    r"(?:(?::[^:;][^;]*)?(?P<body>\{}))? ?;"
)
_ENUM = re.compile(r"enum (?:class|struct) (\w+) ?(?::[\w :]+)?(?:\{})? ?;")
_ALIAS = re.compile(
    r"(?:template ?\$ ?)?(?:(?:using|concept) (\w+) ?=[^;{]*|using (?!namespace )[\w :]*:: ?(\w+) ?"
    r"|typedef [\w :$*&]*[ $*&](\w+) ?);"
)
_FUNCTION = re.compile(
    _TEMPLATE + _TYPE + _NAME + r"(?<!decltype)(?P<parameters>\(\)) ?"
    r"(?:(?:const|volatile|noexcept ?(?:\(\))?|&) ?)*"
    r"(?:(?:->|requires\b|:)(?:[^;{]|\{}(?= ?[,{]))*)?"
    r"(?:(?P<body>\{}) ?;?|(?P<special>= ?(?:delete|default) ?)?;)"
)
_VARIABLE = re.compile(_TEMPLATE + _TYPE + _NAME + r"(?:\[[^]]*] ?)*(?P<value>=[^;]*|\{} ?)?;")
_NEXT_VARIABLE = re.compile(r",[ *&]*\w+ ?[=({[;,]")

_INLINE = {"inline", "__inline__", "constexpr", "consteval"}
_SPECIFIERS = {*_INLINE, "static", "extern", "explicit", "mutable", "const", "volatile"}
_SPECIFIERS |= {"thread_local", "struct", "class", "union", "enum", "typename", "constinit"}
_NOT_A_PLAIN_FUNCTION = {"typedef", "using", "friend", "virtual", "template"}
_KEYWORD = re.compile(
    r"void|bool|w?char\w*|short|int|long|(un)?signed|float|double|auto|const|volatile"
    r"|decltype|__typeof\w*|noexcept|requires|alignas|_*asm_*|__attribute\w*"
)
# No expression looks like this, so the brackets hold parameters and do not initialize a variable.
_PARAMETER = re.compile(
    r"(?:[^({]*,)?\s*(?:const\b|(?!(?:new|delete|sizeof|not|compl|throw)\b)[\w:]+\s+\w+\s*(?:[,=]|$))"
)
_PARAMETER_OR_PRODUCT = re.compile(r"\s*[\w:]+\s*[$*&][\s*&]*\w*\s*(?:[,=]|$)")
_OF_A_VARIABLE = {"static", "inline", "const", "thread_local"}
_ONE_TYPE = re.compile(r"[^<]*<\s*>[^<]*<\s*((?:\w*::)*\w+)\s*>\s*(?:final\s*)?[:{]")


class Declared(NamedTuple):
    kind: Literal["class", "function", "other"]
    name: str
    owner: tuple[str, ...] = ()  # the names before its own, as in `A::B::name`
    body: Span | None = None  # of a class
    only_for: tuple[str, ...] = ()  # the qualified name that it specializes a template for


def _has_active_attribute(head: str) -> bool:
    return not all(_PASSIVE_ATTRIBUTES.fullmatch(a + b) for a, b in _ATTRIBUTE.findall(head))


def _without_angles(outline: str) -> str:
    outline, count = _EMPTY_ANGLES.sub("%", outline), 1
    while count and "<" in outline:
        outline, count = _ANGLES.subn("$", outline)
    return outline


def _outline(code: str, groups: list[Span]) -> str:
    edges = [0, *(edge for group in groups for edge in group), len(code)]
    outline = " ".join("".join(map(code.__getitem__, map(slice, edges[::2], edges[1::2]))).split())
    return _OPERATOR.sub(OPERATOR, outline, count=1) if OPERATOR in outline else outline


def read_declaration(code: str, is_member: bool = False) -> Declared | None:
    """Of a class's members, only ordinary functions and inner classes are read."""
    head, brace, rest = code.partition("{")
    if PINNED in code or code[-1] not in ";}" or _has_active_attribute(head):
        return None
    code = _ATTRIBUTE.sub(lambda found: " " * len(found[0]), head) + brace + rest
    groups = list(groups_in(code))
    with_angles = _outline(code, groups)
    outline = _without_angles(with_angles)
    if found := _CLASS.fullmatch(outline):
        return _class(found, code, groups)
    if "(" in outline and (found := _FUNCTION.fullmatch(outline)):
        return _function(found, code[slice(*groups[-1])], is_member)
    if is_member or OPERATOR in outline:
        return None
    if found := _ENUM.fullmatch(outline):
        return Declared("class", found[1])
    if found := _ALIAS.fullmatch(outline):
        return Declared("other", "".join(found.groups("")))
    if (found := _VARIABLE.fullmatch(outline)) and not _NEXT_VARIABLE.search(with_angles):
        return _variable(found, head)
    return None


def _may_have_inline_variable(code: str, body: Span) -> bool:
    """Its initializer runs even if nothing names the class."""
    members = (code[a:b] for a, b in declarations_in(code, *body)) if "inline" in code else ()
    return any(
        {"static", "inline"} <= set(WORD.findall(member))
        and not {"constexpr", OPERATOR} & set(WORD.findall(re.split("[={]", member)[0]))
        and not read_declaration(member, is_member=True)
        for member in members
        if member.endswith(";") and "inline" in member
    )


def _class(found: re.Match[str], code: str, groups: list[Span]) -> Declared | None:
    body = groups[-1] if found["body"] else None
    if body and _may_have_inline_variable(code, body):
        if "template" in code:
            raise CannotPruneError(f"the template {found['name']} may have a static initializer")
        return None
    argument = _ONE_TYPE.match(code) if found["template"].count("$") == 0 else None
    return Declared(
        "class",
        found["name"],
        tuple(WORD.findall(found["owner"])),
        body,
        tuple(WORD.findall(argument[1])) if argument and found["arguments"] else (),
    )


def _function(found: re.Match[str], last_group: str, is_member: bool) -> Declared | None:
    words, name = set(WORD.findall(found["type"])), found["name"]
    owner = tuple(WORD.findall(found["owner"]))
    is_special = name == OPERATOR or name[0] == "~" or (name,) == owner[-1:]
    # With no type before it, the name may be the type, as in `Type (variable);`.
    if not (is_special or words - _SPECIFIERS) or words & _NOT_A_PLAIN_FUNCTION:
        return None
    if _KEYWORD.fullmatch(name) or (is_member and is_special):
        return None
    if is_member or "constexpr" in words:
        is_passive = True
    elif found["body"] or found["special"]:
        is_passive = bool(words & _INLINE) or "$" in found["template"]
    else:
        is_passive = is_special or _has_parameters(found, last_group)
    name = OPERATOR if is_special else name
    return Declared("function", name, owner) if is_passive else None


def _has_parameters(found: re.Match[str], inside: str) -> bool:
    """Tells `Type name(parameters);` from `Type name(values);`."""
    has_more = found.string[found.end("parameters") :].strip() != ";"  # such as noexcept
    if has_more or found["type"].split()[-1] == "void" or inside.strip() in ("", "void"):
        return True
    if _PARAMETER.match(inside):
        return True
    # A header can define only a variable that each file has for itself, or that is inline.
    may_be_variable = _OF_A_VARIABLE.intersection(WORD.findall(found["type"]))
    return not may_be_variable and bool(_PARAMETER_OR_PRODUCT.match(_without_angles(inside)))


def _variable(found: re.Match[str], head: str) -> Declared | None:
    words = set(WORD.findall(found["type"]))
    if "constexpr" in words or ("extern" in words and not found["value"]):
        is_plain = not (found["owner"] or "template" in words or "device" in head)
        return Declared("other", found["name"]) if is_plain and words - _SPECIFIERS else None
    is_variable = "$" in found["template"] and not words & {"concept", "using"}
    if is_variable and (found["value"] or "const" not in words):
        raise CannotPruneError(f"the template {found['name']} may have a static initializer")
    return None
