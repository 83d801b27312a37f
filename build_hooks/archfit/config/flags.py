"""Reads compiler flags. `parse` is the one place that pairs an option with its value."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

# gcc's spellings, then nvcc's.
_FOLDER = "-I|-isystem|-iquote|-idirafter|--include-directory|--include-path|--system-include"
_RESPONSE = "@|-Xcompiler=@|-optf|--options-file"
_FORCED = "-include|-imacros|--pre-include"
_MACRO = "-D|-U|--define-macro|--undefine-macro"
_PASSED_ON = "-Xassembler|-Xlinker|-Xpreprocessor"
_LISTING = "-MF|-MT|-MQ"
_THREADS = "--threads|-t(?![a-z])"


class Flag(NamedTuple):
    name: str  # empty for a word that is none of the wanted options
    value: str
    words: tuple[str, ...]  # as it was written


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
    """Returns the values of those options, and the other words."""
    found = list(parse(flags, names, attached))
    return [f.value for f in found if f.name and f.value], [f.words[0] for f in found if not f.name]


def header_folders(flags: Sequence[str]) -> list[str]:
    return split(flags, _FOLDER, attached=True)[0]


def forced_headers(flags: Sequence[str]) -> list[str]:
    return split(flags, _FORCED, attached=True)[0]


def response_files(flags: Sequence[str]) -> list[str]:
    return split(flags, _RESPONSE, attached=True)[0]


def macros_named_in(flags: Sequence[str]) -> set[str]:
    """The names that these flags define or undefine."""
    return {macro.partition("=")[0] for macro in split(flags, _MACRO, attached=True)[0]}


def with_header_paths(flags: Sequence[str], change: Callable[[str], str]) -> list[str]:
    changed: list[str] = []
    for _, path, (*first, last) in parse(flags, f"{_FOLDER}|{_FORCED}", attached=True):
        changed += [*first, last.removesuffix(path) + change(path) if path else last]
    return changed


def without_preprocessor_flags(flags: Sequence[str]) -> list[str]:
    """For gcc. A flag that is passed on to another program stays, with the word before it."""
    kept: list[str] = []
    for flag in parse(
        flags, f"{_PASSED_ON}|{_FOLDER}|{_FORCED}|{_MACRO}|{_LISTING}", attached=True
    ):
        is_dropped = flag.words in (("-MD",), ("-MMD",), ("-MP",)) or (
            flag.name and not re.fullmatch(_PASSED_ON, flag.name)
        )
        kept += () if is_dropped else flag.words
    return kept


def split_host_compiler(nvcc_flags: Sequence[str]) -> tuple[str, tuple[str, ...]]:
    """What the last -ccbin names (empty without one), and the other flags."""
    named, others = split(nvcc_flags, "-ccbin|--compiler-bindir")
    return named[-1] if named else "", tuple(others)


def without_threads(nvcc_flags: Sequence[str]) -> list[str]:
    return split(nvcc_flags, _THREADS, attached=True)[1]


def compilers_in_one_nvcc(nvcc_flags: Sequence[str], targets: int, cpus: int) -> int:
    """How many it runs at once. In both flags the last one counts, and 0 means every CPU."""

    def number(values: list[str]) -> int:
        return int(("1", *filter(str.isdecimal, values))[-1]) or cpus

    threads = number(split(nvcc_flags, _THREADS, attached=True)[0])
    parts = number(split(nvcc_flags, "--?split-compile(?:-extended)?")[0])
    return max(min(threads, targets), 1) * parts


def possible_files(words: Iterable[str]) -> set[str]:
    """Every part of these words that could name a file, as in `@a` or `-Wl,--script=a`."""
    return {part.removeprefix("@") for word in words for part in (word, *re.split("[=,]", word))}
