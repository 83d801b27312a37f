"""The paths inside a project's compiler and linker flags. They start at the project's root."""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

# gcc's spellings, then nvcc's. The path is attached, with or without "=", or is the next word.
_HEADER_DIRECTORY = (
    "-I|-isystem|-iquote|-idirafter|--include-directory|--include-path|--system-include"
)
_FORCED_HEADER = "-include|-imacros|--pre-include"
_ATTACHED = re.compile(f"((?:{_HEADER_DIRECTORY}|{_FORCED_HEADER}|-L|-T)=?)?(.*)", re.S)
# Not any word after -Wl: an -rpath or a -soname must stay as it is written.
_FOR_THE_LINKER = re.compile(r"(,(?:-[LT],?|--?(?:version-script|dynamic-list|script)[=,]))([^,]+)")


def anchored(root: Path, flags: Iterable[str]) -> list[str]:
    """With those paths made absolute, because compilers run in the build directory."""

    def anchor(match: re.Match[str]) -> str:
        option, path = match.groups("")
        return f"{option}{root / path}" if path and os.path.exists(root / path) else match[0]

    return [
        _FOR_THE_LINKER.sub(anchor, flag)
        if flag.startswith("-Wl,")
        else _ATTACHED.sub(anchor, flag)
        for flag in flags
    ]


def _values(options: str, flags: Sequence[str]) -> list[str]:
    matches = (re.fullmatch(f"(?:{options})=?(.*)", flag) for flag in flags)
    following = (*flags[1:], "")
    return [match[1] or word for match, word in zip(matches, following, strict=False) if match]


def header_directories(root: Path, flags: Sequence[str]) -> list[Path]:
    """The project's own; one such as /usr/include differs from machine to machine."""
    named = (root / value for value in _values(_HEADER_DIRECTORY, flags))
    return [directory for directory in named if directory.is_relative_to(root)]


def forced_headers(flags: Sequence[str]) -> list[str]:
    return _values(_FORCED_HEADER, flags)
