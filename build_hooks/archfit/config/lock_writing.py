"""Writes a lock, refusing to lose tuning results or to overwrite a file that is not a lock."""

import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from archfit.config.lock import Lock, TuningTable, lock_text, parse_lock
from archfit.gpu.targets import parse_targets
from archfit.support.errors import ArchfitError
from archfit.support.files import (
    MAX_STORED_BYTES,
    read_text,
    replace_stored_file,
    require_file_or_nothing,
)

LOCK_FILE = "archfit.lock"
# A lock's keys are sorted, so these come first even if it is truncated or has merge conflicts.
_START_OF_A_LOCK = re.compile(r'"compiler":.*"cutlass":.*"format":', re.S)


def _is_lock(text: str) -> bool:
    try:
        return {"format", "targets", "compiler"} <= set(json.loads(text))
    except (ValueError, TypeError, RecursionError):
        return bool(_START_OF_A_LOCK.search(text[:1000]))


def require_lock_or_nothing(path: Path, force: bool) -> str:
    """Returns the file's text (or ""), and raises if the file holds anything but a lock.

    With `force`, a file named archfit.lock counts as a lock however damaged it is.
    """
    require_file_or_nothing(path)
    text = read_text(path, "latin-1", MAX_STORED_BYTES) if path.exists() else ""
    if text.strip() and not _is_lock(text) and not (force and path.resolve().name == LOCK_FILE):
        raise ArchfitError(
            f"{path} is not an archfit lock, so archfit will not overwrite it",
            "name another file with --out, or remove this one",
        )
    return text


def _losses(old: Lock, new: Lock, stale: Collection[TuningTable]) -> Iterator[tuple[str, str]]:
    """Yields each tuning result that `old` has and `new` lacks, with advice on keeping it."""
    for name, tables in old.tuning.items():
        for key, before in tables.items():
            if before in stale:
                continue
            after = new.tuning.get(name, {}).get(key)
            if after is None:
                yield (
                    f"{name} on {key}",
                    "write elsewhere with --out and join them with `archfit lock --merge`, "
                    "keep it with `archfit lock --update` or `archfit tune --lock`",
                )
            elif after.device != before.device:
                yield (
                    f"{name} on {key}, measured on {before.device} and now on {after.device}",
                    "keep a lock for each model with --out",
                )
            elif lost := [case for case in before.timed_cases if case not in after.timed_cases]:
                yield (
                    f"{name} on {key}, {len(lost)} of its cases, such as {json.dumps(lost[0])}",
                    "time those cases too, with --lock or --tune-cases and enough --tune-budget",
                )


def _refuse_to_lose_tuning(
    path: Path, text: str, lock: Lock, stale: Collection[TuningTable]
) -> None:
    try:
        losses = dict(_losses(parse_lock(text, path), lock, stale))
    except ArchfitError:
        was_tuned = '"choices"' in text
        losses = (
            {"results that archfit cannot read": "write elsewhere with --out"} if was_tuned else {}
        )
    if losses:
        raise ArchfitError(
            f"{path} would lose its tuning ({'; '.join(losses)})",
            ", ".join([*dict.fromkeys(losses.values()), "or overwrite it with --force"]),
        )


def write_lock(
    path: Path, lock: Lock, force: bool = False, stale: Collection[TuningTable] = ()
) -> None:
    """Writes the lock. Without `force`, it raises rather than drop any table but a `stale` one."""
    old_text = require_lock_or_nothing(path, force)
    if not force:
        _refuse_to_lose_tuning(path, old_text, lock, stale)
    # A merged lock may have more targets than the reader accepts.
    parse_targets(" ".join(lock.targets), "the new lock")
    try:
        replace_stored_file(path, lock_text(lock))
    except OSError as error:
        raise ArchfitError(
            f"cannot write the lock {path}: {error.strerror}; any lock there is unchanged",
            "make room there, or name another file with --out",
        ) from error
