"""Tracks what this process is working on and how long each phase takes, for the live display."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

READING, QUEUED, BUILDING, BUILT = "reading", "to build", "building", "built"
_SHORTEST_PHASE_SHOWN = 0.05  # seconds


@dataclass(eq=False)
class Batch:
    """The progress of a group of items, such as the sources being compiled.

    The display's thread reads it, so replace a field's value rather than changing it in place.
    """

    verb: str
    total: int | None  # None if unknown, as when another program sends the items one by one
    done: int = 0
    running: tuple[tuple[str, float], ...] = ()  # each running item's label and start time
    elsewhere: int = 0  # how many are running on other nodes
    ends_at: float | None = None  # the estimated end, on time.monotonic's clock


@dataclass
class Activity:
    packages: dict[str, str] = field(default_factory=dict)  # each package's state, by name
    batches: list[Batch] = field(default_factory=list)
    phases: list[str] = field(default_factory=list)  # the innermost last
    began: float = field(default_factory=time.monotonic)
    _seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    _counted_until: float = 0

    def seconds(self) -> dict[str, float]:
        """Returns the time spent in each phase so far, not counting phases nested inside it."""
        now = time.monotonic()
        for name in self.phases[-1:]:
            self._seconds[name] += now - self._counted_until
        self._counted_until = now
        return dict(self._seconds)

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Counts the block's time as a phase. Only the main thread may enter one.

        `name` completes the sentence "it spent 3 s ...".
        """
        self.seconds()
        self.phases.append(name)
        try:
            yield
        finally:
            self.seconds()
            self.phases.pop()

    @contextlib.contextmanager
    def working_on(self, package: str, state: str, afterwards: str) -> Iterator[None]:
        self.packages[package] = state
        try:
            yield
        finally:
            self.packages[package] = afterwards

    def spent_since(self, before: Mapping[str, float]) -> str:
        """Describes each phase's time, longest first, since `seconds()` returned `before`."""
        spent = [(now - before.get(name, 0), name) for name, now in self.seconds().items()]
        first, *others = sorted(spent, reverse=True)
        named = [first, *(each for each in others if each[0] >= _SHORTEST_PHASE_SHOWN)]
        return ", ".join(f"{seconds:.1f} s {name}" for seconds, name in named)


ACTIVITY = Activity()
phase = ACTIVITY.phase
