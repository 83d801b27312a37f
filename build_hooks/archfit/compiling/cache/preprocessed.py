"""Reads a preprocessor's output and dependency files."""

import codecs
import os
import re
from collections.abc import Iterable
from pathlib import Path

from archfit.compiling.cache.context import CannotKeyError, Context
from archfit.compiling.view import LINE_INFO_ROOT
from archfit.support.files import digest_bytes, digest_of

_ENTERS_A_FILE = re.compile(rb'# 1 "([^<"].*)" 1')
_LISTED_FILE = re.compile(r"(?:[^\s\\]+|\\.)+")  # a path with Makefile escapes
_ASSEMBLER_READS = re.compile(rb'\.inc(?:bin\b|lude(?:\s|\\t)*\\?")')
_CLOCK_MACRO = re.compile(rb"__(?:DATE|TIME|TIMESTAMP)__")


class Preprocessed:
    """One source's preprocessed text. nvcc has one text for the host and one for each target."""

    def __init__(self, context: Context, names: Iterable[str]) -> None:
        self._texts = []
        for name in names:
            try:
                with open(context.view.path(name), "rb") as file:
                    self._texts.append(file.read())
            except FileNotFoundError as error:
                raise CannotKeyError("the compiler left no preprocessed input") from error
        self.digest = digest_of(*map(digest_bytes, self._texts))

    def headers(self) -> set[str]:
        """Returns the headers that the texts' line markers enter."""
        names = {name for text in self._texts for name in _ENTERS_A_FILE.findall(text)}
        unescaped = (os.fsdecode(codecs.escape_decode(name)[0]) for name in names)
        return {os.path.normpath(name.removeprefix(LINE_INFO_ROOT)) for name in unescaped}

    def require_self_contained(self) -> None:
        if any(map(_ASSEMBLER_READS.search, self._texts)):
            raise CannotKeyError("its assembly reads a file, with .incbin or .include")


def needs_expanding(source: bytes) -> bool:
    """Returns whether the text mentions `__DATE__`, `__TIME__`, `.incbin` or the like.

    Only expanding its macros shows whether the object then depends on the clock or on another file.
    """
    return bool(_CLOCK_MACRO.search(source) or _ASSEMBLER_READS.search(source))


def depfile_flags(name: str) -> tuple[str, ...]:
    """Returns the flags that make a preprocessor write the dependency file `name`."""
    return "-MD", "-MF", name, "-MT", "object"


def take_depfile(context: Context, name: str) -> set[str]:
    """Returns the paths in a dependency file, and deletes it so that no stale copy is read."""
    path = Path(context.view.path(name))
    if not path.exists():
        raise CannotKeyError("the compiler did not list what it read")
    rule = os.fsdecode(path.read_bytes()).replace("\\\n", " ").partition("\n")[0]
    path.unlink()
    words = _LISTED_FILE.findall(rule.partition(": ")[2])
    return {re.sub(r"\\([ #])|\$(\$)", r"\1\2", w) if "\\" in w or "$" in w else w for w in words}
