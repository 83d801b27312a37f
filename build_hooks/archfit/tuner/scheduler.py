"""Runs jobs on slots, with a thread for each slot. A lost slot's job goes back in the queue."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import TypeVar

from archfit.support.console import say
from archfit.support.errors import ArchfitError
from archfit.tuner.slots import Slot, SlotLostError

Job = TypeVar("Job")
_LOSSES_BEFORE_RETIRING = 3


def run_on_slots(
    slots: Sequence[Slot], jobs: Sequence[Job], do: Callable[[Slot, Job], None]
) -> None:
    waiting, errors = deque(jobs), []
    losses = dict.fromkeys(slots, 0)
    stopping = threading.Event()

    def serve(slot: Slot) -> None:
        while not stopping.is_set() and losses[slot] < _LOSSES_BEFORE_RETIRING:
            try:
                job = waiting.popleft()
            except IndexError:
                return
            try:
                do(slot, job)
            except SlotLostError as loss:
                losses[slot] += 1
                waiting.append(job)
                if not stopping.is_set():
                    say(f"lost a worker on {slot.model}, whose candidates will run again: {loss}")
            except Exception as error:
                errors.append(error)
                stopping.set()

    try:
        while waiting and not errors:
            alive = [slot for slot in slots if losses[slot] < _LOSSES_BEFORE_RETIRING]
            if not alive:
                raise ArchfitError(
                    f"every worker on {slots[0].model} is lost",
                    "bring a node back and run the same command: it resumes from the cache",
                )
            threads = [threading.Thread(target=serve, args=(s,), daemon=True) for s in alive]
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()
    finally:
        stopping.set()
    if errors:
        raise errors[0]
