"""Takes one source tree to its metadata and its wheel, trying one builder after another."""

import zipfile
from collections.abc import Callable, Iterator
from functools import cached_property
from importlib.metadata import Distribution
from pathlib import Path
from typing import TypeVar

from archfit.install.builders.plain import Builder
from archfit.store.stand_ins import STAND_INS, misused_stand_in
from archfit.support.console import say
from archfit.support.errors import ArchfitError

T = TypeVar("T")


class Package:
    def __init__(self, builders: Iterator[Builder]) -> None:
        """`builders` are tried in order. Those with stand-in tools can only use the store."""
        self._builders, self.builder = builders, next(builders)
        self._prepared: Builder | None = None
        self.name = self.builder.name  # a guess, until `metadata` has run
        self.modules: set[str] = set()  # the top-level modules that its metadata lists

    def _attempt(self, step: Callable[[Builder], T]) -> T:
        """Runs `step`, and moves to the next builder if one with stand-ins cannot finish it."""
        while True:
            builder = self.builder
            try:
                if self._prepared is not builder:
                    builder.prepare()
                    self._prepared = builder
                result = step(builder)
                if not misused_stand_in(builder.node.environ):
                    return result
            except ArchfitError as error:
                if STAND_INS not in builder.node.environ:
                    raise
                reason = error.problem
            if tool := misused_stand_in(builder.node.environ):
                reason = f"its build runs {tool} itself, so a stored build cannot be used"
            say(f"{builder.name}: {reason}")
            self.builder = next(self._builders)

    def metadata(self, directory: Path) -> str:
        """Writes the .dist-info folder into `directory`, and returns its name."""
        folder = self._attempt(lambda builder: builder.metadata(directory))
        folder = folder or self._metadata_from_wheel(directory)
        written = Distribution.at(directory / folder)
        self.name = written.metadata["Name"] if written.read_text("METADATA") else self.name
        self.modules = set((written.read_text("top_level.txt") or "").split())
        return folder

    def _metadata_from_wheel(self, directory: Path) -> str:
        with zipfile.ZipFile(self.wheel) as archive:
            members = [n for n in archive.namelist() if n.split("/")[0].endswith(".dist-info")]
            archive.extractall(directory, members)
        return members[0].split("/")[0]

    @cached_property
    def wheel(self) -> Path:
        return self._attempt(lambda builder: builder.build())
