"""Runs candidates in worker processes. A slot is a GPU or CPU that runs one at a time."""

import contextlib
import json
import os
import select
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from archfit.planning.candidates import TunableOnTarget
from archfit.planning.plan import Plan
from archfit.probes.gpus import Gpu
from archfit.support.processes import describe_exit, kill_group

Message = dict[str, Any]


class SlotLostError(Exception):
    """The slot's machine went away, through no fault of the candidate."""


class Slot(Protocol):
    model: str
    gpu: Gpu | None

    def call(self, request: Message, timeout: float) -> Message:
        """Sends a request to the slot's worker, and returns its reply.

        After a reply with "error", "timeout" or a wrong result, the next call starts a new worker.
        """

    def close(self) -> None: ...


class WorkerProcess:
    """Starts a worker on demand, and kills it after a failure."""

    def __init__(self, python: str, environ: Mapping[str, str], directory: Path) -> None:
        self._command = [python, str(Path(__file__).with_name("worker.py"))]
        self._environ = {**environ, "PYTHONDONTWRITEBYTECODE": "1"}
        self._directory = directory
        self._child: subprocess.Popen[bytes] | None = None
        self._files = contextlib.ExitStack()

    def _start(self) -> "subprocess.Popen[bytes]":
        (their_requests, requests), (replies, their_replies) = os.pipe(), os.pipe()
        self._requests = self._files.enter_context(open(requests, "wb", buffering=0))  # noqa: SIM115
        self._replies = self._files.enter_context(open(replies, "rb"))  # noqa: SIM115
        self._printed = self._files.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        try:
            return subprocess.Popen(
                [*self._command, str(their_requests), str(their_replies)],
                cwd=self._directory,
                env=self._environ,
                stdin=subprocess.DEVNULL,
                stdout=self._printed,
                stderr=self._printed,
                pass_fds=(their_requests, their_replies),
                start_new_session=True,
            )
        finally:
            os.close(their_requests)
            os.close(their_replies)

    def call(self, request: Message, timeout: float) -> Message:
        child = self._child = self._child or self._start()
        with contextlib.suppress(BrokenPipeError):  # the worker has died, which is reported below
            self._requests.write(json.dumps(request).encode() + b"\n")
        answer = select.poll()
        answer.register(self._replies)
        reply: Message
        if not answer.poll(timeout * 1000):
            reply = {"timeout": f"no answer within {timeout:g} s"}
        elif line := self._replies.readline():
            reply = json.loads(line)
        else:
            ending = describe_exit(child.wait())
            self._printed.seek(0)
            reply = {
                "error": ending,
                "trace": self._printed.read()[-2000:].decode(errors="replace"),
            }
        # An error leaves the CUDA context unusable, and a wrong candidate may have corrupted
        # memory.
        if "error" in reply or "timeout" in reply or reply.get("wrong"):
            self.close()
        return reply

    def interrupt(self) -> None:
        """Kills the worker. Another thread may call this, and a waiting `call` then returns."""
        if child := self._child:
            kill_group(child)

    def close(self) -> None:
        self.interrupt()
        self._child = None
        self._files.close()


class LocalSlot:
    def __init__(
        self, python: str, environ: Mapping[str, str], directory: Path, model: str, gpu: Gpu | None
    ) -> None:
        self.model, self.gpu = model, gpu
        if gpu:
            visible = environ.get("CUDA_VISIBLE_DEVICES")
            own = visible.split(",")[gpu.index].strip() if visible else str(gpu.index)
            environ = {**environ, "CUDA_VISIBLE_DEVICES": own}
        self._worker = WorkerProcess(python, environ, directory)
        self._closed = False

    def call(self, request: Message, timeout: float) -> Message:
        reply = {} if self._closed else self._worker.call(request, timeout)
        if self._closed:  # an interruption killed the worker, so the candidate is not at fault
            self._worker.close()
            raise SlotLostError
        return reply

    def close(self) -> None:
        self._closed = True
        self._worker.interrupt()


def slots_for(on_target: TunableOnTarget, slots: Sequence[Slot]) -> list[Slot]:
    return [slot for slot in slots if (slot.gpu.target if slot.gpu else None) == on_target.target]


@contextlib.contextmanager
def local_slots(plan: Plan) -> Iterator[list[Slot]]:
    """Yields a slot for each of the plan's GPUs and one for the CPU. Workers start on demand."""
    where = plan.environment.python, plan.environment.variables, plan.project.root
    slots: list[Slot] = [LocalSlot(*where, gpu.name, gpu) for gpu in plan.gpus]
    slots.append(LocalSlot(*where, plan.limits.cpu_model, None))
    try:
        yield slots
    finally:
        for slot in slots:
            slot.close()
