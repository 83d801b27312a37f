"""Takes out of preprocessed texts the declarations whose names occur nowhere in the rest.

All that is not torch's stays, and all that `read_declaration` does not read. Each word in what
stays keeps every declaration of that name, in any namespace or class, whose words count in turn.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from archfit.compiling.lean.declarations import OPERATOR, Declared, read_declaration
from archfit.compiling.lean.splitting import (
    UNNAMED,
    WORD,
    CannotPruneError,
    Scope,
    Span,
    declarations_in,
    in_namespaces,
)
from archfit.compiling.lean.text import Text

# A compiler looks these up unasked: for operators, range-based loops and structured bindings.
_UNSPELLED = (OPERATOR, "begin", "end", "get")
_COROUTINES = ("co_await", "co_yield", "co_return")  # for which it looks up many more
_INSTANTIATION = re.compile(r"template\s+(?:class|struct|union)\b[^;]*")
_BETWEEN_WORDS = {c: " " for c in range(256) if not WORD.match(chr(c))}


class Piece(NamedTuple):
    """A declaration in a namespace. The texts for the host and for the targets share most."""

    scope: Scope
    code: str
    may_go: bool


class Part(NamedTuple):
    """A piece, or one of its members."""

    piece: Piece
    span: Span  # within the piece
    declared: Declared | None


class Reach:
    def __init__(self, pieces: Iterable[Piece], other_words: Iterable[str]) -> None:
        read = {piece: read_declaration(piece.code) if piece.may_go else None for piece in pieces}
        unread = (piece.code for piece, declared in read.items() if declared is None)
        # An explicit instantiation emits all members of a class.
        self._whole = set(WORD.findall(" ".join(_INSTANTIATION.findall("\n".join(unread)))))
        named = [(declared.name, declared.kind) for declared in read.values() if declared]
        self._classes = {name for name, kind in named if kind == "class"}
        self._classes -= {name for name, kind in named if kind != "class"}
        self._namespaces = {name for scope in {piece.scope for piece in read} for name in scope}
        self._namespaces -= {name for name, _ in named}
        self._used = {*_UNSPELLED, *other_words}
        self._waiting: dict[str, list[tuple[Part, list[str]]]] = defaultdict(list)
        self._ready = [
            (Part(piece, (0, len(piece.code)), declared), self._needs(piece.scope, declared))
            for piece, declared in read.items()
        ]
        while self._ready:
            part, needs = self._ready.pop()
            if missing := next((word for word in needs if word not in self._used), None):
                self._waiting[missing].append((part, needs))
            else:
                self._keep(part)
        if self._used.intersection(_COROUTINES):
            raise CannotPruneError("it has a coroutine")

    def unreached(self) -> dict[Piece, list[Span]]:
        spans = defaultdict(list)
        for parts in self._waiting.values():
            for part, _ in parts:
                spans[part.piece].append(part.span)
        return spans

    def _needs(self, scope: Scope, declared: Declared | None) -> list[str]:
        """Returns the words that must all occur for anything to find the declaration."""
        if declared is None:
            return []
        # An alias may go while its type stays, so only the name of a class is proof.
        classes = [name for name in declared.owner if name in self._classes]
        if self._namespaces.issuperset(declared.only_for[:-1]):
            classes += self._classes.intersection(declared.only_for[-1:])
        # A namespace is reached by its name, or from inside: `_keep` counts that as its name.
        return [declared.name, *classes, *scope]

    def _keep(self, part: Part) -> None:
        (start, end), declared = part.span, part.declared
        code = part.piece.code[start:end]
        if declared and declared.body and declared.name not in self._whole:
            for first, last in declarations_in(code, *declared.body):
                member = read_declaration(code[first:last], is_member=True)
                needs = [member.name] if member and member.kind == "function" else []
                self._ready.append((Part(part.piece, (start + first, start + last), member), needs))
            code = code[: declared.body[0]]
        for word in {*code.translate(_BETWEEN_WORDS).split(), *part.piece.scope} - self._used:
            self._used.add(word)
            self._ready += self._waiting.pop(word, ())


def prune(sources: Sequence[str], folders: tuple[str, ...]) -> list[str]:
    """The texts lose the same declarations, so that the host launches only kernels that exist."""
    texts = [Text(source, folders) for source in sources]
    places = [
        [
            (
                start,
                Piece(
                    scope,
                    text.code[start:end],
                    text.may_prune((start, end)) and UNNAMED not in scope,
                ),
            )
            for scope, (start, end) in in_namespaces(text.code)
        ]
        for text in texts
    ]
    pieces = dict.fromkeys(piece for in_text in places for _, piece in in_text)
    in_pragmas = WORD.findall(" ".join(pragma for text in texts for pragma in text.pragmas))
    unreached = Reach(pieces, in_pragmas).unreached()
    return [
        text.without(
            (at + start, at + end)
            for at, piece in in_text
            for start, end in sorted(unreached.get(piece, ()))
        )
        for text, in_text in zip(texts, places, strict=True)
    ]
