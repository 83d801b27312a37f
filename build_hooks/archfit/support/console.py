"""What archfit prints: rich tables in a terminal, plain lines in a log."""

import importlib.util
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TextIO

from archfit.support.secrets import masked

Rows = Sequence[Sequence[str]]


def say(message: str) -> None:
    print(f"archfit: {masked(message)}", file=sys.stderr, flush=True)


def describe(values: Mapping[str, object]) -> str:
    return " ".join(f"{key}={value}" for key, value in values.items())


def _is_terminal(stream: TextIO) -> bool:
    # An in-tree backend runs without rich; it has no terminal either.
    return stream.isatty() and importlib.util.find_spec("rich") is not None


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
    Console(file=stream, markup=False, highlight=False).print(table)


@contextmanager
def progress(verb: str | None, total: int) -> Iterator[Callable[[str | None], None]]:
    """Yields a function to call with each finished item's name, or None to count it silently.

    Without a verb, nothing is shown.
    """
    if verb is None:
        yield lambda item: None
        return
    if not _is_terminal(sys.stderr):
        done = 0

        def report(item: str | None) -> None:
            nonlocal done
            done += 1
            if item is not None:
                say(f"[{done}/{total}] {verb} {item}")

        yield report
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

    columns = (BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}", markup=False))
    with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("", total=total)
        yield lambda item: bar.update(task, advance=1, description=item and f"{verb} {item}")
