"""Finds the files, folders and macros that compiler flags name."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence

# gcc's spellings, then nvcc's. The path is attached, with or without "=", or is the next word.
_FOLDER = "-I|-isystem|-iquote|-idirafter|--include-directory|--include-path|--system-include"
_RESPONSE = "@|-Xcompiler=@|-optf|--options-file"
_FORCED = "-include|-imacros|--pre-include"
_MACRO = "-D|-U|--define-macro|--undefine-macro"


def _paths(options: str, flags: Sequence[str]) -> Iterator[tuple[int, str]]:
    """The index of each word that ends with such a path, and the path."""
    for index, flag in enumerate(flags):
        if match := re.fullmatch(f"(?:{options})=?(.*)", flag):
            if match[1]:
                yield index, match[1]
            elif index + 1 < len(flags):
                yield index + 1, flags[index + 1]


def header_folders(flags: Sequence[str]) -> list[str]:
    return [path for _, path in _paths(_FOLDER, flags)]


def forced_headers(flags: Sequence[str]) -> list[str]:
    return [path for _, path in _paths(_FORCED, flags)]


def response_files(flags: Sequence[str]) -> list[str]:
    return [path for _, path in _paths(_RESPONSE, flags)]


def macros_named_in(flags: Sequence[str]) -> set[str]:
    """The names that these flags define or undefine."""
    return {macro.partition("=")[0] for _, macro in _paths(_MACRO, flags)}


def with_header_paths(flags: Sequence[str], change: Callable[[str], str]) -> list[str]:
    changed = list(flags)
    for index, path in _paths(f"{_FOLDER}|{_FORCED}", flags):
        changed[index] = flags[index].removesuffix(path) + change(path)
    return changed


def possible_files(words: Iterable[str]) -> set[str]:
    """Every part of these words that could name a file, as in `@a` or `-Wl,--script=a`."""
    return {part.removeprefix("@") for word in words for part in (word, *re.split("[=,]", word))}
