"""Everything that the steps of one build read, as the compilers and the linker reported it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from archfit.compiling.view import BUILD


@dataclass
class Observed:
    """Paths are those of the view. What the build made itself is left out."""

    files: dict[str, str | None] = field(default_factory=dict)  # None: looked for, and absent
    headers: set[str] = field(default_factory=set)  # those of the files that a preprocessor read
    programs: set[str] = field(default_factory=set)  # and those that ran, with their libraries
    search_folders: set[str] = field(default_factory=set)  # for headers
    texts: dict[str, str] = field(default_factory=dict)  # each object's preprocessed input, hashed
    doubts: list[str] = field(default_factory=list)  # why this may not be all

    def add(self, digests: Mapping[str, str | None]) -> None:
        for name, digest in digests.items():
            if not name.startswith(BUILD) and self.files.setdefault(name, digest) != digest:
                self.doubts.append(f"{name} changed during the build")
