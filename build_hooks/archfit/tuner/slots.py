"""A slot is a place where one candidate runs at a time: a GPU, or a machine's CPU."""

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
        """A reply with "error" or "timeout" means that the next call meets a new worker."""

    def close(self) -> None: ...


class WorkerProcess:
    """Starts a worker when it is needed, and ends it when it has failed."""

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
        with contextlib.suppress(BrokenPipeError):  # it has died; the missing reply says how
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
        # An error spoils a CUDA context, and a wrong candidate may have written anywhere.
        if "error" in reply or "timeout" in reply or reply.get("wrong"):
            self.close()
        return reply

    def interrupt(self) -> None:
        """Safe from another thread: a waiting `call` sees the worker die."""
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
        if self._closed:  # by an interruption, which is not the candidate's crash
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
    """This machine's CPU, and the GPUs that the plan knows. No worker starts until it is needed."""
    where = plan.environment.python, plan.environment.variables, plan.project.root
    slots: list[Slot] = [LocalSlot(*where, gpu.name, gpu) for gpu in plan.gpus]
    slots.append(LocalSlot(*where, plan.limits.cpu_model, None))
    try:
        yield slots
    finally:
        for slot in slots:
            slot.close()
