"""Reads what a preprocessor wrote."""

import codecs
import os
import re
from collections.abc import Iterable

from archfit.compiling.context import CannotKeyError, Context
from archfit.compiling.view import LINE_INFO_ROOT
from archfit.support.files import digest_bytes, digest_of

_ENTERS_A_FILE = re.compile(rb'# 1 "([^<"].*)" 1')  # indented, with -fdirectives-only
_ASSEMBLER_READS = re.compile(rb'\.inc(?:bin\b|lude(?:\s|\\t)*\\?")')
_CLOCK_MACRO = re.compile(rb"__(?:DATE|TIME|TIMESTAMP)__")


class Preprocessed:
    """One source as the compiler sees it. nvcc has a text for the host, and one for each target."""

    def __init__(self, context: Context, names: Iterable[str]) -> None:
        self._texts = []
        for name in names:
            try:
                with open(context.view.path(name), "rb") as file:
                    self._texts.append(file.read())
            except FileNotFoundError as error:
                raise CannotKeyError("the compiler left no preprocessed input") from error

    def digest(self) -> str:
        return digest_of(*map(digest_bytes, self._texts))

    def headers(self) -> set[str]:
        names = {name for text in self._texts for name in _ENTERS_A_FILE.findall(text)}
        unescaped = (os.fsdecode(codecs.escape_decode(name)[0]) for name in names)
        return {name.removeprefix(LINE_INFO_ROOT) for name in unescaped}

    def needs_expanding(self) -> bool:
        """For a text whose macros are not expanded: whether it may use the clock or read a file."""
        patterns = (_CLOCK_MACRO, _ASSEMBLER_READS)
        return any(pattern.search(text) for pattern in patterns for text in self._texts)

    def require_self_contained(self) -> None:
        if any(map(_ASSEMBLER_READS.search, self._texts)):
            raise CannotKeyError("its assembly reads a file, with .incbin or .include")
