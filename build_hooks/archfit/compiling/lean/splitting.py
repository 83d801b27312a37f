"""Cuts code into declarations, by its brackets and semicolons alone."""

import re
from collections.abc import Iterator

Span = tuple[int, int]
Scope = tuple[str, ...]  # the names of the namespaces around a declaration, but for inline ones

UNNAMED = ""  # as such a name
WORD = re.compile(r"\w+", re.A)

# It stands where the text holds more than tokens, such as a pragma. Its declaration must stay.
PINNED = "@"


def _nested(depth: int) -> str:
    """Returns a pattern for code whose brackets close, and nest no deeper than this."""
    return rf"[^(){{}}]*(?:[({{]{_nested(depth - 1)}[)}}][^(){{}}]*)*" if depth else "[^(){}]*"


_BALANCED = re.compile(_nested(8))
_UP_TO_A_BODY = re.compile(rf"[^(){{}};]*(?:\({_nested(4)}\)[^(){{}};]*)*")
_BLANKS = re.compile(r"\s*")
_BRACKET = re.compile(r"[({]")
# A namespace's opening or an access label, neither of which ends as a declaration does.
_HEADING = re.compile(
    rf'[\s{PINNED}]*(?:(?:inline\s+)?namespace\b[^{{}};=]*\{{|extern\s*"\s*"\s*\{{'
    r"|(?:public|protected|private)\s*:(?!:))"
)
_CLOSING = re.compile(rf"[\s{PINNED}]*}}")
_ATTRIBUTES = re.compile(r"__attribute__\s*\(.*\)|\[\[.*]]", re.S)
_INLINE_NAME = re.compile(r"\binline\s+(?:namespace\b\s*)?(\w*)")
# What braces follow that are not a body, as in `requires requires(T t) { t + 1; } void f();`.
_REQUIREMENT = re.compile(r"(?:\brequires\s|[&|=!<,])\s*requires\s*(?:\(.*\)\s*)?$", re.S)
_GOES_ON = re.compile(r"\s*(?:[,;{(.<>&|=?+*/%^-]|\[(?!\s*\[))")


class CannotPruneError(Exception):
    """The text must be compiled as it is. The message says why."""


def _skip(pattern: re.Pattern[str], code: str, start: int) -> int:
    found = pattern.match(code, start)
    return found.end() if found else start


def _end_of_group(code: str, start: int) -> int:
    """Returns the place after the bracket that closes the one at `start`."""
    depth, at = 1, start + 1
    while depth:
        if (at := _skip(_BALANCED, code, at)) == len(code):
            raise CannotPruneError("its brackets do not match")
        depth, at = depth + (1 if code[at] in "({" else -1), at + 1
    return at


def groups_in(code: str) -> Iterator[Span]:
    """Yields the insides of the outermost round and curly brackets."""
    at = 0
    while found := _BRACKET.search(code, at):
        at = _end_of_group(code, found.start())
        yield found.end(), at - 1


def _end_of_declaration(code: str, start: int) -> int:
    """Two declarations that are taken for one are not read, and so both stay."""
    at = start
    while (opening := _skip(_UP_TO_A_BODY, code, at)) < len(code) and code[opening] in "({":
        at = _end_of_group(code, opening)
        if code[at - 1] == "}" and not _GOES_ON.match(code, at):
            head = code[start:opening]
            may_go_on = "requires" in head and _REQUIREMENT.search(head)
            if not may_go_on or _HEADING.match(code, at) or _CLOSING.match(code, at):
                return at
    return opening + 1


def in_namespaces(code: str) -> Iterator[tuple[Scope, Span]]:
    """Yields each declaration that is not inside another."""
    stack: list[Scope] = [()]
    inline: set[str] = set()
    for start, end in declarations_in(code, 0, len(code)):
        if code[end - 1] == "{":
            heading = _ATTRIBUTES.sub(" ", code[start:end])
            inline.update(_INLINE_NAME.findall(heading))
            names = WORD.findall(heading)
            opened = (n for n in names if n not in (*inline, "namespace", "inline", "extern"))
            stack.append((*stack[-1], *([UNNAMED] if names[-1] == "namespace" else opened)))
        elif len(stack) > 1 and _CLOSING.fullmatch(code, start, end):
            stack.pop()
        else:
            yield stack[-1], (start, end)
    if len(stack) > 1:
        raise CannotPruneError("a namespace is not closed")


def declarations_in(code: str, start: int, end: int) -> Iterator[Span]:
    """The opening of a namespace, its closing brace and an access label each count as one."""
    while (start := _skip(_BLANKS, code, start)) < end:
        heading = _HEADING.match(code, start)
        stop = heading.end() if heading else min(end, _end_of_declaration(code, start))
        yield start, stop
        start = stop
