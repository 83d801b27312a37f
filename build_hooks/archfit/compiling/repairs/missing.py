"""Parses a tool's errors for the names, headers, libraries and modules that it did not find."""

import re

_NAME, _OWNER = r"(?P<name>[\w:]+)", r"(?P<owner>[\w:]+)"
_HEADER = r"fatal error: '?(?P<name>[^\s:']+)(?:: No such file|' file not found)"
_ERROR_PATTERNS = (
    # gcc's
    rf"'{_NAME}' (?:was not declared|has not been declared|does not name a|undeclared)",
    rf"there are no arguments to '{_NAME}' that depend",
    rf"'{_NAME}' (?:is not a member of|in namespace|in) '(?:class |struct )?{_OWNER}",
    rf"[' ]{_OWNER}(?:<[^']*>)?'\}}? has no member named '{_NAME}'",
    rf"(?:aggregate|variable) '(?:const )?{_NAME}[^']*' has (?:initializer but )?incomplete type",
    rf"error: implicit declaration of function '{_NAME}'",
    # clang's
    rf"(?:undeclared identifier|unknown type name|undefined template) '{_NAME}",
    rf"no (?:member|type|template) named '{_NAME}' in (?:namespace )?'(?:struct )?{_OWNER}",
    # nvcc's
    rf'identifier "{_NAME}" is undefined',
    rf'(?:namespace|class) "{_OWNER}[^"]*" has no member (?:class )?"{_NAME}"',
    rf'incomplete type "{_NAME}',
    rf"error: {_NAME} is not a template",
    # the linker's and Python's
    r"(?:cannot find|unable to find library) (?P<name>-l[^\s:]+)",
    r"ModuleNotFoundError: No module named '(?P<name>[\w.]+)'",
)
_NOTE_OR_WARNING = re.compile(r"\b(note|warning( #\S+)?):")


def missing_headers(printed: str) -> list[str]:
    return re.findall(_HEADER, printed)


def short_name(name: str) -> str:
    """Drops all but a name's innermost namespace or class, since tools differ on the outer ones."""
    return "::".join(name.split("::")[-2:])


def missing_names(printed: str) -> set[str]:
    """Returns all that the output reports as missing, with qualified names as `scope::name`.

    Each enclosing scope gives one name, because libraries nest versioned namespaces in their own.
    """
    names = set(missing_headers(printed))
    lines = (line for line in printed.splitlines() if not _NOTE_OR_WARNING.search(line))
    for found in filter(None, (re.search(w, line) for line in lines for w in _ERROR_PATTERNS)):
        *owners, name = f"{found.groupdict().get('owner', '')}::{found['name']}".split("::")
        name = name.removeprefix("basic_")  # clang names the template behind std::ostringstream
        names |= {f"{owner}::{name}" for owner in owners if owner} or {name}
    return names
