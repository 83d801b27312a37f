"""One run of a compiler or linker, and its name for files that move between machines."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path


class Roots:
    """Directories that differ between checkouts and environments, by a name that does not."""

    def __init__(self, directories: Mapping[str, Path]) -> None:
        self.directories = {f"/archfit/{name}": str(path) for name, path in directories.items()}
        self._names = {path: name for name, path in self.directories.items()}
        longest_first = "|".join(map(re.escape, sorted(self._names, key=len, reverse=True)))
        # A path starts a word, or follows an option such as -I, = or a comma.
        self._pattern = re.compile(f"(^|^-[IL]|^-i[a-z]+|[=,])({longest_first})(?=/|$)")

    def hide(self, text: str) -> str:
        return self._pattern.sub(lambda match: match[1] + self._names[match[2]], text)

    def reveal(self, hidden: str) -> str:
        name = "/".join(hidden.split("/", 3)[:3])
        return self.directories[name] + hidden[len(name) :] if name in self.directories else hidden

    def prefix_map_flags(self) -> list[str]:
        # The last match wins, so the innermost directory goes last.
        return [f"-ffile-prefix-map={p}={self._names[p]}" for p in sorted(self._names, key=len)]


@dataclass(frozen=True)
class Step:
    label: str
    command: tuple[str, ...]  # runs in the build directory
    output: str  # relative to it
    inputs: tuple[Path, ...]
    roots: Roots
    identity: tuple[str, ...]  # what decides the output besides the files: tools and flags
    header_dirs: tuple[Path, ...] = ()  # where a new header could hide one that was used
    side_files: Mapping[str, str] = field(default_factory=dict)  # that the command reads
    writes_depfile: bool = True
    cacheable: bool = True
    memory: float = 0.5  # GB


_DEPFILE_WORD = re.compile(r"(?:\\[ #]|\S)+")


def parse_depfile(text: str) -> list[str]:
    """The prerequisites of the first rule of a Makefile fragment from gcc, clang or nvcc."""
    rule = text.replace("\r\n", "\n").replace("\\\n", " ").partition("\n")[0]
    prerequisites = re.split(r":(?:\s|$)", rule, maxsplit=1)[-1]
    words = _DEPFILE_WORD.findall(prerequisites)
    return [re.sub(r"\\([ #])", r"\1", word).replace("$$", "$") for word in words]


def dependencies_of(step: Step, build_dir: Path) -> list[str]:
    if not step.writes_depfile:
        return []
    text = os.fsdecode((build_dir / f"{step.output}.d").read_bytes())
    return sorted({os.path.normpath(build_dir / path) for path in parse_depfile(text)})
