"""The lock file: everything a build must agree on to give the same wheel."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from archfit.config.declarations import Case, Params
from archfit.config.from_table import convert, key_of
from archfit.gpu.targets import Target, parse_targets, tidy
from archfit.support.console import say
from archfit.support.errors import ArchfitError
from archfit.support.files import read_text, write_atomically
from archfit.support.versions import parse_version

FORMAT = 1
HOST = "host"  # stands for the target where a tunable runs on the CPU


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
    case: Case
    params: Params
    timed: bool = True  # false if the budget ran out first; only then is the key written


@dataclass(frozen=True)
class Measured:
    """One tunable's winners on one target."""

    device: str  # the GPU or CPU model
    source: str  # the hash of the kernel sources that were timed
    choices: tuple[Choice, ...]

    @property
    def timed_cases(self) -> list[Case]:
        return [choice.case for choice in self.choices if choice.timed]


Tuning = dict[str, dict[str, Measured]]  # by tunable, then by capability or HOST


@dataclass(frozen=True)
class Lock:
    format: int
    targets: tuple[str, ...]
    torch: TorchIdentity | None
    toolkit: str | None
    cutlass: str | None
    compiler: str
    options: dict[str, Any] = field(default_factory=dict)
    tuning: Tuning = field(default_factory=dict)

    @property
    def parsed_targets(self) -> tuple[Target, ...]:
        return parse_targets(" ".join(self.targets), "the lock's targets")


def read_lock(path: Path) -> Lock:
    text = read_text(path)
    restore = "restore it from version control, or write it again with `archfit tune --force`"
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ArchfitError(f"the lock {path} is damaged: {error}", restore) from error
    version = document.get("format") if isinstance(document, dict) else None
    if type(version) is not int or version < 1:
        raise ArchfitError(f"{path} is not an archfit lock: it has no format number", restore)
    if version > FORMAT:
        raise ArchfitError(
            f"the lock {path} has format {version}; this archfit reads up to format {FORMAT}",
            "upgrade archfit",
        )
    try:
        lock = convert(Lock, document, "lock")
        parse_targets(" ".join(lock.targets), "its targets")
        torch = lock.torch.version if lock.torch else None
        for release in filter(None, (lock.toolkit, lock.cutlass, torch)):
            parse_version(release)
    except ArchfitError as error:
        raise ArchfitError(f"the lock {path} is damaged: {error.problem}", restore) from error
    return lock


def _losses(old: Lock, new: Lock) -> Iterator[tuple[str, str]]:
    """Yields each loss of tuning, and how to keep it."""
    for name, tables in old.tuning.items():
        for key, before in tables.items():
            after = new.tuning.get(name, {}).get(key)
            if after is None:
                yield (
                    f"{name} on {key}",
                    "write elsewhere with --out and join them with `archfit lock --merge`, "
                    "keep it with `archfit lock --update`",
                )
            elif after.device != before.device:
                yield (
                    f"{name} on {key}, measured on {before.device} and now on {after.device}",
                    "keep a lock for each model with --out",
                )
            elif lost := [case for case in before.timed_cases if case not in after.timed_cases]:
                yield (
                    f"{name} on {key}, {len(lost)} of its cases, such as {json.dumps(lost[0])}",
                    "time those cases too, with --tune-cases and enough --tune-budget",
                )


def _refuse_to_lose_tuning(path: Path, lock: Lock) -> None:
    try:
        losses = dict(_losses(read_lock(path), lock))
    except ArchfitError:
        was_tuned = path.is_file() and b'"choices"' in path.read_bytes()
        losses = {"a form that cannot be read": "write elsewhere with --out"} if was_tuned else {}
    if losses:
        raise ArchfitError(
            f"{path} would lose its tuning ({'; '.join(losses)})",
            ", ".join([*dict.fromkeys(losses.values()), "or overwrite it with --force"]),
        )


def _as_table(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    return {key_of(name): value for name, value in fields if (name, value) != ("timed", True)}


def write_lock(path: Path, lock: Lock, force: bool = False) -> None:
    if not force:
        _refuse_to_lose_tuning(path, lock)
    document = asdict(lock, dict_factory=_as_table)
    try:
        write_atomically(path, (json.dumps(document, indent=1, sort_keys=True) + "\n").encode())
    except OSError as error:
        raise ArchfitError(
            f"cannot write the lock {path}: {error.strerror}; any lock there is unchanged",
            "make room there, or name another file with --out",
        ) from error


def differences(first: Lock, second: Lock, names: tuple[str, str]) -> list[str]:
    """Where two locks' torch, toolkit and CUTLASS differ, a line each."""
    return [
        f"{key}: {a or 'none'} {names[0]}, {b or 'none'} {names[1]}"
        for key in ("torch", "toolkit", "cutlass")
        if (a := getattr(first, key)) != (b := getattr(second, key))
    ]


def merge_locks(paths: Sequence[Path]) -> Lock:
    merged = read_lock(paths[0])
    for path in paths[1:]:
        other = read_lock(path)
        conflicts = differences(merged, other, ("before", f"in {path}"))
        if merged.options != other.options:
            conflicts.append(f"options: {merged.options} before, {other.options} in {path}")
        tuning = {name: dict(tables) for name, tables in merged.tuning.items()}
        for name, tables in other.tuning.items():
            ours = tuning.setdefault(name, {})
            if len({table.source for table in (*ours.values(), *tables.values())}) > 1:
                conflicts.append(f"{name}: {path} was measured on other kernel sources")
            for target, table in tables.items():
                if (kept := ours.setdefault(target, table)) is not table:
                    say(
                        f"{name} on {target}: kept the first choices ({kept.device}), "
                        f"not those of {path} ({table.device})"
                    )
        if conflicts:
            raise ArchfitError(
                "\n  ".join([f"cannot merge {path}:", *conflicts]),
                "tune every node from one checkout with the same options, and bring the locks to "
                "one torch and toolkit with `archfit lock --update --lock FILE`",
            )
        targets = tidy(merged.parsed_targets + other.parsed_targets)
        merged = replace(merged, targets=tuple(map(str, targets)), tuning=tuning)
    return merged
