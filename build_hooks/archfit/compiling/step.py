"""One run of a compiler or linker, and what came of it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class Pruning:
    """What a step's headers may lose."""

    compiler: tuple[str, ...]  # which builds the pruner
    # The headers' names start with these. lean/pruner/text.h says what each kind may lose.
    of_torch: tuple[str, ...]
    of_libraries: tuple[str, ...]
    of_runtime: tuple[str, ...]
    may_stub: bool = True


@dataclass(frozen=True)
class Step:
    """Its paths are those of the view (see view.py), so they are the same in every checkout."""

    label: str
    kind: Literal["c", "c++", "cuda", "device link", "link"]
    tool: tuple[str, ...]
    flags: tuple[str, ...]
    inputs: tuple[str, ...]
    output: str
    side_files: Mapping[str, str] = field(default_factory=dict)  # to write before it runs
    memory: float = 0.5  # GB, for each of its compilers
    threads: int = field(default=1, compare=False)  # compilers at once, which change no output
    pruning: Pruning | None = None
    repairs: tuple[str, ...] = ()  # those that its flags hold

    @property
    def command(self) -> tuple[str, ...]:
        if self.kind in ("link", "device link"):  # libraries come after the objects that use them
            return (*self.tool, *self.inputs, *self.flags, "-o", self.output)
        return (*self.tool, *self.flags, "-c", *self.inputs, "-o", self.output)

    @property
    def scratch(self) -> str:
        """The folder for its preprocessed input and other files along the way."""
        return scratch_of(self.output)

    @property
    def start_mark(self) -> str:
        """An empty file that is made as the step begins."""
        return f"{self.scratch}/started"


def scratch_of(output: str) -> str:
    return f"{output}.tmp"


@dataclass(frozen=True)
class Outcome:
    step: Step
    status: int
    printed: str
    reused: bool = False  # it came from the cache
    not_cached: str = ""  # why it could not be stored
