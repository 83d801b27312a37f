"""Provides slots on a Ray cluster: an actor for each GPU or node, with one worker process each."""

import contextlib
import logging
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from archfit.config.project import Project
from archfit.probes.gpus import Gpu, probe_driver
from archfit.probes.limits import probe_limits
from archfit.support.console import say
from archfit.support.errors import ArchfitError, missing_extra
from archfit.tuner.slots import Message, Slot, SlotLostError, WorkerProcess

try:
    import ray
    from ray.exceptions import RayError, RuntimeEnvSetupError
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
except ImportError as error:
    raise missing_extra("--ray", "ray", "ray") from error

_START_TIMEOUT = 120
_TRANSPORT_TIME = 60  # seconds, added to a request's own timeout


def _project_copy() -> Path:
    """Returns the working directory, which is Ray's copy of the project.

    Nodes on one machine share the copy, and each deletes and unpacks it again as it starts.
    `Path.cwd` fails after that.
    """
    return Path(os.readlink("/proc/self/cwd").removesuffix(" (deleted)"))


class WorkerActor:
    """Passes requests to a worker on its node, in Ray's copy of the project."""

    def __init__(self) -> None:
        self._worker = WorkerProcess(sys.executable, dict(os.environ), _project_copy())
        # Unnamed files leave nothing behind, however this process ends.
        self._files = contextlib.ExitStack()
        self._paths: dict[str, str] = {}

    def describe(self, with_gpu: bool) -> tuple[str, Gpu | None]:
        """Returns the name of this actor's GPU or CPU model, and the GPU if it has one."""
        if not with_gpu:
            return probe_limits().cpu_model, None
        gpu = probe_driver(os.environ, _START_TIMEOUT).gpus[0]
        return gpu.name, gpu

    def call(self, request: Message, timeout: float, new_libraries: dict[str, bytes]) -> Message:
        for name, data in new_libraries.items():
            file = self._files.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            file.write(data)
            file.flush()
            self._paths[name] = f"/proc/{os.getpid()}/fd/{file.fileno()}"
        for candidate in _compiled_candidates(request):
            candidate["library"] = self._paths[candidate["library"]]
        return self._worker.call(request, timeout)


def _compiled_candidates(request: Message) -> list[Message]:
    listed = [request["candidate"]] if "candidate" in request else request.get("candidates", [])
    return [candidate for candidate in listed if candidate["library"]]


def _last_line(error: Exception) -> str:
    return str(error).strip().rpartition("\n")[2]


class RaySlot:
    def __init__(self, node: str, with_gpu: bool) -> None:
        self.node, self.model = node, ""
        self.gpu: Gpu | None = None
        self._options = {
            "num_cpus": 0 if with_gpu else 1,
            "num_gpus": int(with_gpu),
            "scheduling_strategy": NodeAffinitySchedulingStrategy(node, soft=False),
        }
        self._sent: set[str] = set()
        self._closed = False
        self._actor = self._start()
        self.description = self._actor.describe.remote(with_gpu)

    def _start(self) -> Any:
        self._sent.clear()
        return ray.remote(WorkerActor).options(**self._options).remote()

    def call(self, request: Message, timeout: float) -> Message:
        if self._closed:
            raise SlotLostError
        self._actor = self._actor or self._start()
        unsent = {candidate["library"] for candidate in _compiled_candidates(request)} - self._sent
        libraries = {name: Path(name).read_bytes() for name in unsent}
        try:
            answer = self._actor.call.remote(request, timeout, libraries)
            reply: Any = ray.get(answer, timeout=timeout + _TRANSPORT_TIME)
        except RayError as error:
            self._end_actor()
            raise SlotLostError(_last_line(error)) from error
        self._sent |= unsent
        return dict(reply)

    def _end_actor(self) -> None:
        actor, self._actor = self._actor, None
        if actor:
            ray.kill(actor)

    def close(self) -> None:
        self._closed = True
        self._end_actor()


@contextlib.contextmanager
def cluster_slots(address: str, project: Project) -> Iterator[list[Slot]]:
    if ray.is_initialized():
        raise ArchfitError(
            "this process is already connected to Ray, so the project cannot be sent to the nodes",
            "call ray.shutdown() first",
        )
    runtime_env = {
        "working_dir": str(project.root),
        "excludes": ["/build", ".git", ".venv", "*.so", "*.whl"],
        "py_modules": [str(Path(__file__).parents[1])],
        # Only nodes with slots then unpack the project, so no node replaces the shared copy after
        # all slots have answered.
        "config": {"eager_install": False},
    }
    try:
        ray.init(address, runtime_env=runtime_env, logging_level=logging.ERROR, log_to_driver=False)
    except RuntimeEnvSetupError as error:
        ray.shutdown()
        cause = str(error.error_message).partition("\n")[0]
        raise ArchfitError(
            f"cannot send the project to the Ray cluster: {cause}",
            f"list what tuning does not need, such as data, in {project.root / '.gitignore'}"
            if "exceeds the maximum size" in cause
            else "check the cluster with `ray status`, and try again",
        ) from error
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise ArchfitError(
            f"cannot use the Ray cluster at {address}: {error}",
            "give the address that `ray start --head` printed, and its token if it has one",
        ) from error
    with contextlib.ExitStack() as stack:
        stack.callback(ray.shutdown)
        slots = _responsive_slots(_start_slots(project))
        yield [stack.enter_context(contextlib.closing(slot)) for slot in slots]


def _start_slots(project: Project) -> list[RaySlot]:
    kinds = {tunable.on_gpu for tunable in project.config.tunables.values()}
    slots = []
    for node in sorted(ray.nodes(), key=lambda node: node["NodeID"]):
        resources = node["Resources"] if node["Alive"] else {}
        if True in kinds:
            slots += [RaySlot(node["NodeID"], True) for _ in range(int(resources.get("GPU", 0)))]
        if False in kinds and resources.get("CPU"):
            slots.append(RaySlot(node["NodeID"], False))
    return slots


def _responsive_slots(slots: list[RaySlot]) -> list[Slot]:
    """Returns the slots that answer in time. Raises if a node has slots and none of them does."""
    if slots:
        ray.wait(
            [slot.description for slot in slots], num_returns=len(slots), timeout=_START_TIMEOUT
        )
    ready: list[RaySlot] = []
    for slot in slots:
        try:
            slot.model, slot.gpu = ray.get(slot.description, timeout=1)
            ready.append(slot)
        except RayError as error:
            say(f"a Ray worker is busy or broken, and is left out: {_last_line(error)}")
            slot.close()
    if silent := {slot.node for slot in slots} - {slot.node for slot in ready}:
        raise ArchfitError(
            f"no worker answered on {len(silent)} node(s), so the lock could miss a GPU model",
            "free one GPU on each node, or take those nodes out of the cluster",
        )
    return list(ready)
