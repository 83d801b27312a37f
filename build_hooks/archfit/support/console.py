"""Prints archfit's output: tables and a live display in a terminal, or plain lines in a log."""

import importlib.util
import os
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, TextIO

from archfit.support.activity import ACTIVITY, Batch
from archfit.support.secrets import masked

if TYPE_CHECKING:
    from rich.live import Live

Rows = Sequence[Sequence[str]]

_MOST_SOURCES_SHOWN = 3
_live: "Live | None" = None
_display_requests: dict[object, bool] = {}  # each open `display` block's `is_shown`, oldest first
_terminal_lock = threading.RLock()


def _update_display() -> None:
    """Starts or stops the live display, as the latest open `display` block asks."""
    global _live
    is_wanted = next(reversed(_display_requests.values()), False)
    if _live and not is_wanted:
        _live.stop()
        _live = None
    elif is_wanted and not _live and _is_terminal(sys.stderr):
        from archfit.support.live_display import live_display

        _live = live_display(ACTIVITY)
        _live.start(refresh=True)


@contextmanager
def display(is_shown: bool = True) -> Iterator[None]:
    """Shows the live display, or takes it down while something else writes to the terminal."""
    request = object()
    try:
        with _terminal_lock:
            _display_requests[request] = is_shown
            _update_display()
        yield
    finally:
        with _terminal_lock:
            _display_requests.pop(request, None)
            _update_display()


def say(message: str) -> None:
    with _terminal_lock, display(False):
        print(f"archfit: {masked(message)}", file=sys.stderr, flush=True)


def say_slowest_sources(seconds: Mapping[str, float]) -> None:
    """Prints the sources that took longest. `seconds` maps each source's label to its time."""
    if labels := sorted(seconds, key=lambda label: -seconds[label])[:_MOST_SOURCES_SHOWN]:
        say("longest: " + "; ".join(f"{seconds[label]:.1f} s {label}" for label in labels))


def describe(values: Mapping[str, object]) -> str:
    return " ".join(f"{key}={value}" for key, value in values.items())


def _is_terminal(stream: TextIO) -> bool:
    can_redraw = stream.isatty() and os.environ.get("TERM") not in ("dumb", "unknown")
    # rich is optional, and the plain lines say the same.
    return can_redraw and importlib.util.find_spec("rich") is not None


def plain_table(header: Sequence[str], rows: Rows) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    return "\n".join(
        "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()
        for row in (header, *rows)
    )


def show_table(title: str, header: Sequence[str], rows: Rows, stream: TextIO | None = None) -> None:
    stream, rows = stream or sys.stdout, [list(map(masked, row)) for row in rows]
    if not _is_terminal(stream):
        print(title, plain_table(header, rows), sep="\n", file=stream, flush=True)
        return
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    columns = (Column(name, overflow="fold") for name in header)
    table = Table(*columns, title=title, title_justify="left", box=box.ROUNDED)
    for row in rows:
        table.add_row(*row)
    with _terminal_lock, display(False):
        Console(file=stream, markup=False, highlight=False).print(table)


class Progress:
    """Counts a batch's finished items. Call it with an item's name, or None to print nothing."""

    def __init__(self, batch: Batch) -> None:
        self.batch, self._began = batch, time.monotonic()
        self.estimates_end = True  # set it to False to supply a better `batch.ends_at`

    def __call__(self, item: str | None) -> None:
        batch = self.batch
        batch.done += 1
        if batch.total and self.estimates_end:
            spent = time.monotonic() - self._began
            batch.ends_at = self._began + spent * batch.total / batch.done
        if batch.verb and item is not None and not _is_terminal(sys.stderr):
            count = f"[{batch.done}/{batch.total}] " if batch.total else ""
            say(f"{count}{batch.verb} {item}")


@contextmanager
def progress(verb: str | None, total: int | None) -> Iterator[Progress]:
    """Shows the progress of `total` items during the block. Without a verb, it shows nothing."""
    report = Progress(Batch(verb or "", total))
    if verb is None:
        yield report
        return
    ACTIVITY.batches.append(report.batch)
    try:
        with display():
            yield report
    finally:
        ACTIVITY.batches.remove(report.batch)
