"""Tells the code in a preprocessor's output from the rest, and writes the text less some of it."""

import bisect
import re
from collections.abc import Iterable

from archfit.compiling.lean.splitting import PINNED, Span

_NOT_CODE = re.compile(
    r"""\n[ \t]*\#.*
    | "(?: (?<=R")([^\s()\\]{0,16})\((?s:.*?)\)\1" | [^"\\\n]*(?:\\.[^"\\\n]*)*" )
    | '(?: (?<=[0-9A-Fa-f]')(?<!\bu8')(?<!\bcase')\w+ | [^'\\\n]*(?:\\.[^'\\\n]*)*' )
    | /(?: /.* | \*(?s:.*?)\*/ )""",
    re.X | re.A,
)
_LINE_MARKER = re.compile(r'\n# \d+ "(.*)"')
# These belong to no declaration, so they can stay when the one around them goes.
_ABOUT_WARNINGS = re.compile(r"\n[ \t]*#pragma (?:GCC diagnostic|clang diagnostic|nv_diag)")
_CODE_LINE = re.compile(r"\n(?![ \t]*#).+")


class Text:
    def __init__(self, text: str, folders: tuple[str, ...]) -> None:
        """`folders` start the names of the headers that may be pruned."""
        self._text, self._folders = "\n" + text, folders
        self._borders: list[int] = []  # where the text enters those headers, and leaves them
        self.pragmas: list[str] = []
        # It has the same length, with blanks for directives, comments and the insides of literals.
        self.code = _NOT_CODE.sub(self._blank, self._text)

    def _blank(self, found: re.Match[str]) -> str:
        text = found[0]
        if marker := _LINE_MARKER.match(text):
            if marker[1].startswith(self._folders) != len(self._borders) % 2:
                self._borders.append(found.start())
        elif text[0] == "\n":
            if not _ABOUT_WARNINGS.match(text):
                self.pragmas.append(text)
                return PINNED.ljust(len(text))
        elif "\n" in text:  # its lines may look like directives
            return PINNED.ljust(len(text))
        elif text[0] != "/":
            return '"' + '"'.rjust(len(text) - 1)
        return " " * len(text)

    def may_prune(self, span: Span) -> bool:
        """Whether all of it lies in the headers that may be pruned."""
        before = bisect.bisect(self._borders, span[0])
        return before % 2 == 1 and before == bisect.bisect(self._borders, span[1] - 1)

    def without(self, spans: Iterable[Span]) -> str:
        """All directives stay, and every other token keeps its file and line."""
        parts, at = [], 0
        for start, end in spans:
            _, newline, rest = self._text[start:end].partition("\n")
            parts += [self._text[at:start], _CODE_LINE.sub("\n", newline + rest) or " "]
            at = end
        return "".join([*parts, self._text[at:]])[1:]
