"""Draws the live display at the bottom of a terminal. It needs rich, so it is imported late."""

import time
from collections.abc import Iterator

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from archfit.support.activity import BUILDING, BUILT, QUEUED, READING, Activity, Batch
from archfit.support.secrets import masked

_MOST_RUNNING_SHOWN = 8
_BAR_WIDTH = 24


def _minutes_and_seconds(seconds: float) -> str:
    return "{}:{:02}".format(*divmod(round(seconds), 60))


def _line(text: str, style: str = "") -> Text:
    return Text(masked(text), style, no_wrap=True, overflow="ellipsis")


def _packages(states: dict[str, str]) -> Iterator[Text]:
    for state in (BUILT, READING, BUILDING, QUEUED):
        if names := [name for name in states if states[name] == state]:
            count = f"{len(names)} of {len(states)}: " if state == BUILT else ""
            style = "" if state in (READING, BUILDING) else "dim"
            yield _line(f"{state:9}{count}{', '.join(names)}", style)


def _batch(batch: Batch, now: float) -> Iterator[RenderableType]:
    running, ends_at = batch.running, batch.ends_at
    words = [f"{batch.done}{f'/{batch.total}' if batch.total else ''} {batch.verb.rstrip(':')}"]
    if ends_at is not None and ends_at > now:
        words.append(f"about {_minutes_and_seconds(ends_at - now)} left")
    if batch.elsewhere:
        words.append(f"{batch.elsewhere} running on other nodes")
    row = Table.grid(padding=(0, 1))
    row.add_row(ProgressBar(batch.total, batch.done, _BAR_WIDTH), _line(", ".join(words)))
    yield row
    for label, began in running[:_MOST_RUNNING_SHOWN]:
        yield _line(f"{_minutes_and_seconds(now - began):>7}  {label}")
    if more := running[_MOST_RUNNING_SHOWN:]:
        yield _line(f"{'':9}and {len(more)} more", "dim")


def _render(activity: Activity) -> Group:
    now = time.monotonic()
    parts: list[RenderableType] = [*_packages(dict(activity.packages))]
    for name in activity.phases[-1:]:
        parts.append(_line(f"{_minutes_and_seconds(now - activity.began):9}{name}", "bold"))
    for batch in list(activity.batches):
        parts += _batch(batch, now)
    return Group(*parts)


def live_display(activity: Activity) -> Live:
    """Returns a rich display of the activity, which erases itself when it stops."""
    return Live(
        console=Console(stderr=True, markup=False, highlight=False, emoji=False),
        get_renderable=lambda: _render(activity),
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )
