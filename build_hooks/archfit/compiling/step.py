"""Describes one run of a compiler or linker, and its outcome."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class Pruning:
    """Says which of a step's headers the pruner may shorten."""

    compiler: tuple[str, ...]  # the command that compiles the pruner
    # These are path prefixes. `Origin` in lean/pruner/text.h says what is pruned from each group.
    torch_prefixes: tuple[str, ...]
    library_prefixes: tuple[str, ...]
    runtime_prefixes: tuple[str, ...]
    # Whether the bodies of functions that seem unused may be replaced with stubs.
    may_stub: bool = True


@dataclass(frozen=True)
class Step:
    """One compiler or linker command.

    Its paths are those of the view (see view.py), so they are the same in every checkout.
    """

    label: str
    kind: Literal["c", "c++", "cuda", "device link", "link"]
    tool: tuple[str, ...]
    flags: tuple[str, ...]
    inputs: tuple[str, ...]
    output: str
    side_files: Mapping[str, str] = field(default_factory=dict)  # path to text, written first
    memory: float = 0.5  # GB, for each of its compilers
    # How many compilers it runs at once. This does not affect the output.
    threads: int = field(default=1, compare=False)
    pruning: Pruning | None = None
    repairs: tuple[str, ...] = ()  # the names of the repairs that `flags` includes

    @property
    def command(self) -> tuple[str, ...]:
        if self.kind in ("link", "device link"):  # libraries come after the objects that use them
            return (*self.tool, *self.inputs, *self.flags, "-o", self.output)
        return (*self.tool, *self.flags, "-c", *self.inputs, "-o", self.output)

    @property
    def scratch(self) -> str:
        """The folder for the step's preprocessed input and other intermediate files."""
        return scratch_of(self.output)

    @property
    def start_mark(self) -> str:
        """An empty file whose timestamp records when the step began."""
        return f"{self.scratch}/started"


def scratch_of(output: str) -> str:
    return f"{output}.tmp"


@dataclass(frozen=True)
class Outcome:
    step: Step
    status: int
    printed: str
    reused: bool = False  # whether it came from the cache
    not_cached: str = ""  # why the cache could not store it
