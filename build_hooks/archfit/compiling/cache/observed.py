"""Records everything that a build's steps read, as the compilers and the linker reported it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from archfit.compiling.view import BUILD


@dataclass
class Observed:
    """A build's inputs, by their paths in the view. `files` omits those in the build folder."""

    files: dict[str, str | None] = field(default_factory=dict)  # digests; None if absent
    headers: set[str] = field(default_factory=set)  # the files that a preprocessor read
    programs: set[str] = field(default_factory=set)  # the programs that ran, and their libraries
    search_folders: set[str] = field(default_factory=set)  # the include search path
    # The digest of each object's preprocessed input, by the object's path.
    texts: dict[str, str] = field(default_factory=dict)
    doubts: list[str] = field(default_factory=list)  # reasons why this record may be incomplete

    def add(self, digests: Mapping[str, str | None]) -> None:
        for name, digest in digests.items():
            if not name.startswith(BUILD) and self.files.setdefault(name, digest) != digest:
                self.doubts.append(f"{name} changed during the build")
