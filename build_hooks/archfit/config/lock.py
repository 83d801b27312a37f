"""Defines and parses the lock file, which records what a build needs to give the same wheel."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from archfit.config.declarations import Case, Params
from archfit.config.from_table import convert, key_of
from archfit.gpu.targets import Target, parse_targets
from archfit.support.errors import ArchfitError
from archfit.support.files import MAX_STORED_BYTES, digest_of, read_text
from archfit.support.versions import parse_version

FORMAT = 2
HOST = "host"  # the target's name for a tunable that runs on the CPU
# A field that has one of these values is left out of the file.
_OMITTED_DEFAULTS = (("timed", True), ("files", None), ("verified", None))


@dataclass(frozen=True)
class TorchIdentity:
    """Two torch builds with the same identity can load the same binary."""

    version: str  # without its +local part
    cuda: str | None
    cxx11_abi: bool

    def __str__(self) -> str:
        variant = f"CUDA {self.cuda}" if self.cuda else "CPU only"
        return f"{self.version} ({variant}, {'C++11' if self.cxx11_abi else 'pre-C++11'} ABI)"


@dataclass(frozen=True)
class Choice:
    """The parameters that were chosen for one case."""

    case: Case
    params: Params
    timed: bool = True  # false if the tuning budget ran out before this case was timed


@dataclass(frozen=True)
class Verified:
    """The correctness checks that a tunable's winners have passed."""

    reference: str  # a hash of the checking functions' names and the tolerances
    checks: tuple[Case, ...]


@dataclass(frozen=True)
class TuningTable:
    """The tuning table of one tunable on one target: the winning parameters for each case."""

    device: str  # the GPU or CPU model
    source: str  # a hash of the winners' rendered text and flags; in format 1, of all sources
    choices: tuple[Choice, ...]
    # Locks of format 1 have neither of the next two fields.
    files: dict[str, str] | None = None  # the hash of each file that the winners depend on
    verified: Verified | None = None

    @property
    def winners(self) -> list[Params]:
        return list({digest_of(c.params): c.params for c in self.choices}.values())

    @property
    def timed_cases(self) -> list[Case]:
        return [choice.case for choice in self.choices if choice.timed]


Tuning = dict[str, dict[str, TuningTable]]  # by tunable, then by capability or HOST


@dataclass(frozen=True)
class Lock:
    targets: tuple[str, ...]
    torch: TorchIdentity | None
    toolkit: str | None
    cutlass: str | None
    compiler: str
    options: dict[str, Any] = field(default_factory=dict)
    tuning: Tuning = field(default_factory=dict)

    @property
    def format(self) -> int:
        """The oldest lock format that can hold this lock's contents."""
        tables = (table for by_target in self.tuning.values() for table in by_target.values())
        return FORMAT if any(table.files is not None for table in tables) else 1

    @property
    def parsed_targets(self) -> tuple[Target, ...]:
        return parse_targets(" ".join(self.targets), "the lock's targets")


def parse_lock(text: str, path: Path) -> Lock:
    restore = "restore it from version control, or write it again with `archfit tune --force`"
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        fix = f"check the path; if it was a lock, {restore}"
        raise ArchfitError(f"{path} is damaged, or is not a lock: {error}", fix) from error
    version = document.get("format") if isinstance(document, dict) else None
    if type(version) is not int or version < 1:
        raise ArchfitError(f"{path} is not an archfit lock: it has no format number", restore)
    if version > FORMAT:
        raise ArchfitError(
            f"the lock {path} has format {version}; this archfit reads up to format {FORMAT}",
            "upgrade archfit",
        )
    del document["format"]
    try:
        lock = convert(Lock, document, "lock")
        parse_targets(" ".join(lock.targets), "its targets")
        torch = lock.torch.version if lock.torch else None
        for release in filter(None, (lock.toolkit, lock.cutlass, torch)):
            parse_version(release)
    except ArchfitError as error:
        raise ArchfitError(f"the lock {path} is damaged: {error.problem}", restore) from error
    return lock


def read_lock(path: Path) -> Lock:
    return parse_lock(read_text(path, limit=MAX_STORED_BYTES), path)


def lock_text(lock: Lock) -> str:
    def without_defaults(fields: list[tuple[str, Any]]) -> dict[str, Any]:
        return {
            key_of(name): value for name, value in fields if (name, value) not in _OMITTED_DEFAULTS
        }

    document = {"format": lock.format, **asdict(lock, dict_factory=without_defaults)}
    return json.dumps(document, indent=1, sort_keys=True) + "\n"


def differences(first: Lock, second: Lock, names: tuple[str, str]) -> list[str]:
    """Returns a line for each of torch, the toolkit and CUTLASS on which two locks differ."""
    return [
        f"{key}: {a or 'none'} {names[0]}, {b or 'none'} {names[1]}"
        for key in ("torch", "toolkit", "cutlass")
        if (a := getattr(first, key)) != (b := getattr(second, key))
    ]
