"""Reads from a tool's errors which names, headers, libraries and modules it did not find."""

import re

_NAME, _OWNER = r"(?P<name>[\w:]+)", r"(?P<owner>[\w:]+)"
_HEADER = r"fatal error: '?(?P<name>[^\s:']+)(?:: No such file|' file not found)"
_WORDINGS = (
    # gcc's
    rf"'{_NAME}' (?:was not declared|has not been declared|does not name a|undeclared)",
    rf"there are no arguments to '{_NAME}' that depend",
    rf"'{_NAME}' (?:is not a member of|in namespace|in) '(?:class |struct )?{_OWNER}",
    rf"{_OWNER}(?:<.*>)?'\}}? has no member named '{_NAME}'",
    # clang's
    rf"(?:undeclared identifier|unknown type name) '{_NAME}'",
    rf"no (?:member|type|template) named '{_NAME}' in (?:namespace )?'{_OWNER}",
    # nvcc's
    rf'identifier "{_NAME}" is undefined',
    rf'(?:namespace|class) "{_OWNER}[^"]*" has no member (?:class )?"{_NAME}"',
    # the linker's and Python's
    r"(?:cannot find|unable to find library) (?P<name>-l[^\s:]+)",
    r"ModuleNotFoundError: No module named '(?P<name>[\w.]+)'",
)


def missing_headers(printed: str) -> list[str]:
    return re.findall(_HEADER, printed)


def short_name(name: str) -> str:
    """Keeps the innermost namespace or class only, since tools spell the outer ones variously."""
    return "::".join(name.split("::")[-2:])


def missing_names(printed: str) -> set[str]:
    """Libraries put versioned namespaces inside their own, so each part of an owner counts."""
    names = set(missing_headers(printed))
    lines = (line for line in printed.splitlines() if not re.search(r"\b(note|warning):", line))
    for found in filter(None, (re.search(w, line) for line in lines for w in _WORDINGS)):
        name, owner = found["name"], found.groupdict().get("owner")
        names |= {f"{part}::{name}" for part in owner.split("::")} if owner else {short_name(name)}
    return names
