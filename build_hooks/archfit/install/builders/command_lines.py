"""Parses a compiler's command line that a package's own build system wrote."""

import itertools
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from archfit.config.flags import forced_headers, parse, split
from archfit.config.validation import COMPILED_SUFFIXES

_SWITCHES = ("-c", "-dc", "-MD", "-MMD", "-MP", "--generate-dependencies-with-compile")


@dataclass(frozen=True)
class CompileCommand:
    tool: tuple[str, ...]
    flags: tuple[str, ...]
    source: str
    output: str
    dependency_file: str | None


def _expanded(words: Sequence[str], folder: Path) -> Iterator[str]:
    """Yields the words, with each `@FILE` or `--options-file FILE` replaced by its content."""
    for flag in parse(words, "-optf|--options-file"):
        file = flag.value if flag.name else flag.words[0].partition("@")[2]
        if file and (flag.name or flag.words[0][0] == "@"):
            yield from _expanded(shlex.split((folder / file).read_text()), folder)
        else:
            yield from flag.words


def read_command(words: Sequence[str], folder: Path) -> CompileCommand | None:
    """Parses a command that runs in `folder`.

    Returns None unless the command compiles exactly one source to one object.
    """
    words = list(_expanded(words, folder))
    tool = tuple(itertools.takewhile(lambda word: not word.startswith("-"), words))
    outputs, flags = split(words[len(tool) :], "-o")
    listings, flags = split(flags, "-MF|--dependency-output")
    flags = split(flags, "-MT|-MQ")[1]
    named = (word for word in flags if word.endswith(COMPILED_SUFFIXES) and word[0] != "-")
    sources = [word for word in named if word not in forced_headers(flags)]
    if len(sources) != 1 or len(outputs) != 1 or not {"-c", "-dc"} & set(flags):
        return None
    flags = [flag for flag in flags if flag not in (*_SWITCHES, *sources)]
    flags += ["-rdc=true"] if "-dc" in words else []
    return CompileCommand(tool, tuple(flags), sources[0], outputs[0], next(iter(listings), None))
