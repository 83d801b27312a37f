"""A directory of finished wheels that machines share.

Each source tree has a folder, with a JSON file for each build and a folder for each wheel. Both are
named by their checksums and appear whole, so readers and writers need no lock.
"""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

from archfit.adopting.recipe import Recipe
from archfit.config.from_table import convert, key_of
from archfit.support.errors import ArchfitError
from archfit.support.files import digest_bytes, write_atomically

_NAME_LENGTH = 24


@dataclass(frozen=True)
class Entry:
    wheel: str
    sha256: str
    recipe: Recipe


class Shelf:
    """The builds of one source tree."""

    def __init__(self, store: Path, source_digest: str) -> None:
        self.folder = store / "v1" / source_digest[:_NAME_LENGTH]

    def entries(self) -> Iterator[Entry]:
        """Less those that are damaged, or that another release of archfit wrote differently."""
        for path in sorted(self.folder.glob("*.json")):
            with contextlib.suppress(OSError, ArchfitError):
                if digest_bytes(text := path.read_bytes()).startswith(path.stem):
                    yield convert(Entry, json.loads(text), str(path))

    def _path_of(self, entry: Entry) -> Path:
        return self.folder / entry.sha256[:_NAME_LENGTH] / entry.wheel

    def fetch(self, entry: Entry, directory: Path) -> Path | None:
        """A copy of the wheel, or None if it is damaged."""
        try:
            data = self._path_of(entry).read_bytes()
        except OSError:
            return None
        if digest_bytes(data) != entry.sha256:
            return None
        write_atomically(directory / entry.wheel, data)
        return directory / entry.wheel

    def publish(self, wheel: Path, recipe: Recipe) -> None:
        data = wheel.read_bytes()
        entry = Entry(wheel.name, digest_bytes(data), recipe)
        table = asdict(entry, dict_factory=lambda pairs: {key_of(k): v for k, v in pairs})
        text = json.dumps(table, indent=1, sort_keys=True).encode()
        write_atomically(self._path_of(entry), data)
        write_atomically(self.folder / f"{digest_bytes(text)[:_NAME_LENGTH]}.json", text)
