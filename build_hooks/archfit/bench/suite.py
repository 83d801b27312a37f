"""The types that describe a benchmark and its results."""

import itertools
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

Case = Mapping[str, Any]
# A setup function takes a case's parameters, makes the inputs, and returns the call to time.
Setup = Callable[..., Callable[[], Any]]


class UnsupportedError(Exception):
    """A setup function raises this for a case that it cannot run, which is skipped and listed."""


def product(**values: Iterable[Any]) -> list[dict[str, Any]]:
    """Returns a case for every combination of the parameters' values."""
    return [
        dict(zip(values, combination, strict=True))
        for combination in itertools.product(*values.values())
    ]


@dataclass(frozen=True)
class Suite:
    """Functions and their baselines, each to be timed on every case."""

    name: str
    cases: Sequence[Case]
    functions: Mapping[str, Setup]
    baselines: Mapping[str, Setup] = field(default_factory=dict)  # speed-ups refer to the first
    work: Callable[..., float] | None = None  # returns a case's count of operations or bytes
    unit: str = "TOPS"  # the label of the throughput, which is `work` / 10^12 per second
    clock: str = "gpu"  # or "host": the time until the call returns
    graph: bool = False  # always replay from a CUDA graph

    def __post_init__(self) -> None:
        if self.clock not in ("gpu", "host"):
            raise ValueError(f"clock must be 'gpu' or 'host', not {self.clock!r}")
        if shared := set(self.functions) & set(self.baselines):
            raise ValueError(f"{min(shared)!r} is both a function and a baseline; rename one")


def normalize_name(name: str) -> str:
    """Normalizes white space and drops invisible characters, as a spreadsheet or a browser adds."""
    visible = "".join(c for c in name if unicodedata.category(c) != "Cf")
    return " ".join(visible.split())


@dataclass(frozen=True)
class Result:
    suite: str
    mode: str
    case: str
    function: str
    microseconds: float | None = None
    throughput: float | None = None
    peak_mb: float | None = None
    skipped: str = ""  # why there is no time

    @property
    def key(self) -> tuple[str, str, str, str]:
        return (
            normalize_name(self.suite),
            normalize_name(self.mode),
            normalize_name(self.case),
            normalize_name(self.function),
        )
