"""Finds the header names that a source could include or test for, without a preprocessor.

The scan is conservative: an extra name only costs a file lookup, and when it cannot tell, the
stored build is not used.
"""

import codecs
import os
import re
from collections.abc import Iterable
from pathlib import Path

_DIRECTIVE = re.compile(
    rb"^(?:.*\*/)??[ \t]*(#[ \t]*(?:if|elif|define|include)(?:.*\\\r?\n)*.*)", re.M
)
_WITH_SUFFIX = re.compile(r"[\w./+-]+\.(?:hh?|h[px]{2}|cuh|in[cl]|def|[it]pp)\b")
_QUOTED = re.compile(r'(?=[<"]([^\n<>"]+)[>"])')
_DEFINITION = re.compile(r"^\s*#\s*define\s+(\w+)(?:\(([^)]*)\))?(.*)", re.M)
_IS_DEFINED = re.compile(r"^\s*#\s*(?:el)?ifn?def.*|\bdefined\b[\s(]*\w+", re.M)
_HAS_INCLUDE = r"\w*has_include\w*"


def directives_in(path: Path) -> str:
    """Returns the file's #if, #elif, #define and #include directives, one on each line."""
    source = path.read_bytes().removeprefix(codecs.BOM_UTF8)
    text = os.fsdecode(b"\n".join(_DIRECTIVE.findall(source)))
    return re.sub(r"\\\r?\n", " ", text)


def header_names_in(text: str) -> list[str]:
    """Returns the words that end in a header's suffix."""
    return _WITH_SUFFIX.findall(text)


def possible_names_in(directives: str) -> list[str]:
    """Returns all that could be a header's name: text in "" or <>, or with a header's suffix."""
    return [*_QUOTED.findall(directives), *header_names_in(directives)]


def _wraps_has_include(parameter: str, body: str) -> bool:
    """Returns whether a macro only wraps `__has_include`: `#define HAS(x) __has_include(x)`."""
    call = rf"[\s(]*{_HAS_INCLUDE}\s*\(\s*{re.escape(parameter.strip())}\s*\)[\s)]*"
    return bool(parameter and re.fullmatch(call, body, re.I))


def has_include_pattern(texts: Iterable[str]) -> str:
    """Returns a regular expression for `__has_include` and the macros that wrap it."""
    relevant = (text for text in texts if "has_include" in text.lower())
    definitions = (found for text in relevant for found in _DEFINITION.findall(text))
    wrappers = {
        name for name, parameter, body in definitions if _wraps_has_include(parameter, body)
    }
    return rf"\b(?:(?i:{_HAS_INCLUDE})|{'|'.join(sorted({*wrappers, '__has_include'}))})\b"


def computes_a_name(directives: str, has_include: str) -> bool:
    """Returns whether the directives call `__has_include` on anything but a literal name."""
    if not re.search(has_include, directives):
        return False
    for line in _IS_DEFINED.sub("", re.sub(r"/\*.*?\*/| //.*", " ", directives)).splitlines():
        definition = _DEFINITION.match(line)
        parameters, body = (definition[2] or "", definition[3]) if definition else ("", line)
        if _wraps_has_include(parameters, body):
            continue
        for name in re.findall(rf'{has_include}(?:\s*\(\s*([<"][^<>"]+[>"])\s*\))?', body):
            if not name or set(re.findall(r"\w+", name)) & set(re.findall(r"\w+", parameters)):
                return True
    return False
