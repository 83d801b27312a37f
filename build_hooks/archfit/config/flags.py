"""Parses compiler flags. `parse` is the only place that pairs an option with its value."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

# Each pattern lists gcc's spellings of an option, then nvcc's.
_FOLDER = "-I|-isystem|-iquote|-idirafter|--include-directory|--include-path|--system-include"
_RESPONSE = "@|-Xcompiler=@|-optf|--options-file"
_FORCED = "-include|-imacros|--pre-include"
_MACRO = "-D|-U|--define-macro|--undefine-macro"
_FORWARDED = "-Xassembler|-Xlinker|-Xpreprocessor"
_DEPENDENCY_FILE = "-MF|-MT|-MQ"
_THREADS = "--threads|-t(?![a-z])"


class Flag(NamedTuple):
    name: str  # empty for a word that is none of the wanted options
    value: str
    words: tuple[str, ...]  # the original words on the command line


def parse(flags: Iterable[str], names: str, attached: bool = False) -> Iterator[Flag]:
    """Finds the options that the pattern `names` matches, and passes other words through.

    A value follows `=` or a space, or is the next word. With `attached`, as in `-Idir`, it may
    also follow the name directly.
    """
    pattern = re.compile(f" *({names})(?:[= ]{'*' if attached else '+'}(.*))?", re.S)
    words = iter(flags)
    for word in words:
        if not (match := pattern.fullmatch(word)):
            yield Flag("", "", (word,))
        elif match[2] or (value := next(words, None)) is None:
            yield Flag(match[1], match[2] or "", (word,))
        else:
            yield Flag(match[1], value, (word, value))


def split(flags: Iterable[str], names: str, attached: bool = False) -> tuple[list[str], list[str]]:
    """Returns the values of the options that `names` matches, and all the other words."""
    found = list(parse(flags, names, attached))
    return [f.value for f in found if f.name and f.value], [f.words[0] for f in found if not f.name]


def header_folders(flags: Sequence[str]) -> list[str]:
    return split(flags, _FOLDER, attached=True)[0]


def forced_headers(flags: Sequence[str]) -> list[str]:
    return split(flags, _FORCED, attached=True)[0]


def response_files(flags: Sequence[str]) -> list[str]:
    return split(flags, _RESPONSE, attached=True)[0]


def macros_named_in(flags: Sequence[str]) -> set[str]:
    """Returns the names of the macros that these flags define or undefine."""
    return {macro.partition("=")[0] for macro in split(flags, _MACRO, attached=True)[0]}


def with_header_paths(flags: Sequence[str], change: Callable[[str], str]) -> list[str]:
    """Returns the flags with `change` applied to each include folder and forced header."""
    changed: list[str] = []
    for _, path, (*first, last) in parse(flags, f"{_FOLDER}|{_FORCED}", attached=True):
        changed += [*first, last.removesuffix(path) + change(path) if path else last]
    return changed


def without_preprocessor_flags(flags: Sequence[str]) -> list[str]:
    """Removes gcc's flags for includes, macros and dependency files.

    The value of -Xassembler, -Xlinker or -Xpreprocessor stays, even if it looks like such a flag.
    """
    kept: list[str] = []
    for flag in parse(
        flags, f"{_FORWARDED}|{_FOLDER}|{_FORCED}|{_MACRO}|{_DEPENDENCY_FILE}", attached=True
    ):
        is_dropped = flag.words in (("-MD",), ("-MMD",), ("-MP",)) or (
            flag.name and not re.fullmatch(_FORWARDED, flag.name)
        )
        kept += () if is_dropped else flag.words
    return kept


def split_host_compiler(nvcc_flags: Sequence[str]) -> tuple[str, tuple[str, ...]]:
    """Returns the compiler that the last -ccbin names (or ""), and the other flags."""
    named, others = split(nvcc_flags, "-ccbin|--compiler-bindir")
    return named[-1] if named else "", tuple(others)


def without_threads(nvcc_flags: Sequence[str]) -> list[str]:
    return split(nvcc_flags, _THREADS, attached=True)[1]


def compilers_in_one_nvcc(nvcc_flags: Sequence[str], targets: int, cpus: int) -> int:
    """Returns how many compilers one nvcc runs at once, given --threads and --split-compile.

    For each of the two flags the last value counts, and 0 means every CPU.
    """

    def number(values: list[str]) -> int:
        return int(("1", *filter(str.isdecimal, values))[-1]) or cpus

    threads = number(split(nvcc_flags, _THREADS, attached=True)[0])
    parts = number(split(nvcc_flags, "--?split-compile(?:-extended)?")[0])
    return max(min(threads, targets), 1) * parts


def possible_files(words: Iterable[str]) -> set[str]:
    """Returns every part of these words that could name a file, as in `@a` or `-Wl,--script=a`."""
    return {part.removeprefix("@") for word in words for part in (word, *re.split("[=,]", word))}
