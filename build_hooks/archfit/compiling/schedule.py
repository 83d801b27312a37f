"""Schedules steps, the longest first, as cores and memory become free."""

import os
import queue
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

from archfit.compiling.cache.context import Context
from archfit.compiling.repairs.tracker import RepairTracker
from archfit.compiling.step import Outcome, Step
from archfit.compiling.view import View
from archfit.planning.plan import Plan
from archfit.support.activity import Batch

Work = Callable[[Context, Step], Outcome]

_POLL_SECONDS = 0.2
_BYTES_THAT_DOUBLE_WEIGHT = 50_000


class Team:
    """The nodes that divide a build's steps among them.

    This base class is a team of one node. `StoreTeam` coordinates several through the wheel store.
    """

    def __init__(self) -> None:
        self.taken: list[str] = []  # the outputs that came from other nodes

    def refresh(self, waiting: Sequence[Step]) -> None:
        """Refreshes what is known about other nodes' work on the waiting steps."""

    def is_finished_elsewhere(self, step: Step) -> bool:
        """Returns whether another node has finished the step, so that the cache should have it."""
        return False

    def is_running_elsewhere(self, step: Step) -> bool:
        """Returns whether another node is working on the step."""
        return False

    def take(self, step: Step) -> bool:
        """Tries to claim the step, and returns whether this node may start it."""
        return True

    def perform(self, work: Work, context: Context, step: Step) -> Outcome:
        return work(context, step)


def weight_of(step: Step, tracker: RepairTracker, view: View) -> float:
    """Estimates a step's relative duration from its memory use and the size of its sources.

    The package's own headers count too, since its slowest sources are often a single line that
    instantiates a template from a header.
    """
    size = 0
    if not step.kind.endswith("link"):
        with suppress(OSError):  # the compiler will report the unreadable file
            size = sum(os.path.getsize(view.path(name)) for name in tracker.own_files(step))
    return step.memory * (1 + size / _BYTES_THAT_DOUBLE_WEIGHT)


def seconds_left(running: Sequence[float], waiting: Sequence[float], parallel: int) -> float:
    """Estimates the time until all steps end, if `parallel` of them run at once.

    `running` and `waiting` hold the seconds that each step still needs.
    """
    return max(*running, *waiting, sum((*running, *waiting)) / max(parallel, 1), 0)


class Schedule:
    def __init__(self, plan: Plan, weights: dict[str, float], team: Team, shown: Batch) -> None:
        """`weights` maps each step's output to its estimate from `weight_of`."""
        self._plan, self._weights, self._team, self._shown = plan, weights, team, shown
        self._running: dict[Future[Outcome], tuple[Step, float]] = {}  # with each start time
        self.seconds: dict[str, float] = {}  # how long each step ran on this node, by its output
        self.most_at_once = 0  # the peak number of running steps in the latest `outcomes` call

    def _has_room_for(self, step: Step) -> bool:
        steps = [step, *(other for other, _ in self._running.values())]
        return self._plan.jobs_for((s.memory, s.threads) for s in steps) >= len(steps)

    def with_spare_cores(self, steps: Sequence[Step]) -> list[Step]:
        """Gives each CUDA step a thread for its host front end, if all steps still fit at once."""
        wider = [replace(s, threads=s.threads + (s.kind == "cuda")) for s in steps]
        # `jobs_for` always allows one step, so ask whether an extra, empty step would fit too.
        demands = [*((s.memory, s.threads) for s in wider), (0, 0)]
        return wider if self._plan.jobs_for(demands) >= len(demands) else list(steps)

    def _in_order(self, waiting: list[Step]) -> list[Step]:
        """Orders the waiting steps: new work, steps that other nodes finished, then duplicates.

        No node is waiting for a finished step. A duplicate is a host source that is also being
        compiled for another extension, whose object may be reusable.
        """
        team, new, made, duplicates = self._team, list[Step](), list[Step](), list[Step]()
        begun = {step.inputs for step, _ in self._running.values()}
        begun |= {step.inputs for step in waiting if team.is_running_elsewhere(step)}
        for step in waiting:
            if team.is_finished_elsewhere(step):
                made.append(step)
            else:
                (duplicates if step.inputs in begun and step.kind != "cuda" else new).append(step)
                begun.add(step.inputs)
        return [*new, *made, *duplicates]

    def _to_start(self, waiting: list[Step], most: int) -> Iterator[Step]:
        """Yields the waiting steps that fit the limits and that this node has claimed."""
        too_large = set()
        for step in self._in_order(waiting):
            if len(self._running) >= most or (step.memory, step.threads) in too_large:
                continue
            if not self._has_room_for(step):
                too_large.add((step.memory, step.threads))
            elif self._team.take(step):
                yield step

    def _show(self, waiting: list[Step]) -> None:
        """Updates the progress display with the running steps and the estimated end."""
        shown, weights, now = self._shown, self._weights, time.monotonic()
        shown.running = tuple((step.label, began) for step, began in self._running.values())
        shown.elsewhere = sum(map(self._team.is_running_elsewhere, waiting))
        if timed := sum(weights[output] for output in self.seconds):
            pace = sum(self.seconds.values()) / timed
            begun = self._running.values()
            running = [max(weights[s.output] * pace - (now - began), 0) for s, began in begun]
            others = [
                weights[s.output] * pace for s in waiting if not self._team.is_finished_elsewhere(s)
            ]
            shown.ends_at = now + seconds_left(running, others, len(running) + shown.elsewhere)

    def outcomes(
        self, work: Work, context: Context, steps: Sequence[Step], most: int
    ) -> Generator[Outcome, None, None]:
        """Runs up to `most` steps at once, and yields each outcome as it arrives.

        Closing the generator early kills the compilers that still run.
        """
        waiting = sorted(steps, key=lambda step: -self._weights[step.output])
        finished: queue.SimpleQueue[Future[Outcome]] = queue.SimpleQueue()
        self.most_at_once = 0
        with ThreadPoolExecutor(most) as pool:
            try:
                while waiting or self._running:
                    self._team.refresh(waiting)
                    for step in self._to_start(waiting, most):
                        waiting.remove(step)
                        future = pool.submit(self._team.perform, work, context, step)
                        self._running[future] = step, time.monotonic()
                        future.add_done_callback(finished.put)
                    self.most_at_once = max(self.most_at_once, len(self._running))
                    self._show(waiting)
                    try:
                        future = finished.get(timeout=_POLL_SECONDS)
                    except queue.Empty:
                        continue
                    (step, began), outcome = self._running.pop(future), future.result()
                    if not (outcome.reused or outcome.status):
                        self.seconds[step.output] = time.monotonic() - began
                    yield outcome
            finally:
                context.lifeline.cut()
