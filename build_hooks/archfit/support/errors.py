"""Defines the exception for errors that a user can fix, and how it is reported."""

import difflib
import errno
import os
import shlex
import sys
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from archfit.support.secrets import masked

TRACEBACK_SWITCH = "ARCHFIT_TRACEBACK"


class ArchfitError(Exception):
    """An error that the user can fix. `problem` gives the cause, and `fix` says what to do."""

    def __init__(self, problem: str, fix: str = "") -> None:
        super().__init__(problem, fix)
        self.problem = problem
        self.fix = fix

    def __str__(self) -> str:
        return f"{self.problem}\n  fix: {self.fix}" if self.fix else self.problem


def unknown(kind: str, name: object, valid: Iterable[str], where: str = "") -> ArchfitError:
    """Returns the error for a name that is not in `valid`, suggesting the closest match."""
    names = sorted(valid)
    nearest = difflib.get_close_matches(str(name), names, n=1, cutoff=0.5)
    guess = f"did you mean {nearest[0]!r}? " if nearest else ""
    return ArchfitError(
        f"unknown {kind} {name!r}" + (f" in {where}" if where else ""),
        f"{guess}Valid: {', '.join(names) or 'none'}",
    )


def missing_extra(feature: str, requirement: str, extra: str) -> ArchfitError:
    """Returns the error for a feature whose optional dependency is not installed."""
    command = shlex.join(["pip", "install", requirement])
    return ArchfitError(
        f"{feature} needs {requirement}, which {sys.executable} lacks",
        f"run `{command}` for that Python, or install archfit with its extra [{extra}]",
    )


@contextmanager
def reporting_errors() -> Iterator[None]:
    """Turns an ArchfitError or OSError into a message and exit status 2, without a traceback."""
    try:
        yield
    except (ArchfitError, OSError) as error:
        if os.environ.get(TRACEBACK_SWITCH, "0") not in ("", "0"):
            print(masked(traceback.format_exc()), end="", file=sys.stderr)
        message = str(error)
        if isinstance(error, OSError):
            fix = "make room on that disk" if error.errno == errno.ENOSPC else "check that path"
            message = str(
                ArchfitError(message, f"{fix}; {TRACEBACK_SWITCH}=1 shows where it arose")
            )
    else:
        return
    sys.stdout.flush()  # an installer merges both streams, and the error belongs at the end
    print(f"archfit: error: {masked(message)}", file=sys.stderr, flush=True)
    raise SystemExit(2)
