"""The child process that runs candidates, so that a crash or a hang does not stop the tuner.

It is started as a script in the environment that has torch, and needs only the standard library.
Requests and replies are lines of JSON.
"""

import copy
import ctypes
import functools
import hashlib
import importlib
import json
import math
import numbers
import os
import queue
import resource
import runpy
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

# The module is loaded by path, since archfit's folder on sys.path could shadow the user's packages.
timing = runpy.run_path(str(Path(__file__).parents[1] / "support" / "timing.py"))

Message = dict[str, Any]


def load(import_path: str) -> Any:
    module, _, name = import_path.partition(":")
    return getattr(importlib.import_module(module), name)


def as_c_argument(value: Any) -> Any:
    if isinstance(value, numbers.Integral):
        return ctypes.c_int64(int(value))
    if isinstance(value, numbers.Real):
        return ctypes.c_double(float(value))
    if hasattr(value, "data_ptr"):
        return ctypes.c_void_p(value.data_ptr())
    for interface in ("__cuda_array_interface__", "__array_interface__"):
        if hasattr(value, interface):
            return ctypes.c_void_p(getattr(value, interface)["data"][0])
    return ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(value)))


def agrees(actual: Any, expected: Any, rtol: float, atol: float) -> bool:
    """Returns whether two arrays or sequences are equal within the tolerances. NaN equals NaN."""

    def close(a: Any, b: Any) -> Any:
        same = (a == b) | ((a != a) & (b != b))
        if not (rtol or atol):
            return same
        a, b = a * 1.0, b * 1.0  # small integers would wrap around
        return same | ((abs(b) < math.inf) & (abs(a - b) <= atol + rtol * abs(b)))

    if hasattr(actual, "shape"):
        return tuple(actual.shape) == tuple(expected.shape) and bool(close(actual, expected).all())
    return len(actual) == len(expected) and all(map(close, actual, expected))


def snapshot(values: Message) -> Message:
    """Returns copies of those values that are mutable buffers, such as tensors and arrays."""
    return {
        name: value.clone() if hasattr(value, "clone") else copy.copy(value)
        for name, value in values.items()
        if hasattr(value, "__setitem__") and not isinstance(value, numbers.Number | dict)
    }


class PreparedCase:
    """Holds one case's inputs and expected outputs, and checks and times candidates on them."""

    def __init__(self, tunable: Message, case: Message, clock: Any) -> None:
        self.tunable, self.clock = tunable, clock
        self.inputs = load(tunable["inputs"])(**case)
        if not isinstance(self.inputs, dict):
            raise TypeError("inputs must return a dict of the arguments")
        self.original_inputs = snapshot(self.inputs)
        expected = load(tunable["reference"])(**self.inputs)
        if not (
            isinstance(expected, dict) and expected and set(expected) <= set(self.original_inputs)
        ):
            raise TypeError(
                f"reference must return a dict of outputs, among {list(self.original_inputs)}"
            )
        # The reference may return the input buffers themselves, so its outputs are copied.
        self.expected = {**expected, **snapshot(expected)}
        if not self._wrong_outputs(self.original_inputs):
            raise ValueError(
                "the outputs match the reference before any candidate has run; "
                "make the inputs function fill them with other values"
            )
        self.bind = load(tunable["bind"]) if tunable["bind"] else self._bind_in_order

    def _wrong_outputs(self, outputs: Message) -> list[str]:
        """Returns the names of the outputs that differ from the reference's."""
        rtol, atol = self.tunable["rtol"], self.tunable["atol"]
        return [
            n for n, value in self.expected.items() if not agrees(outputs[n], value, rtol, atol)
        ]

    def _bind_in_order(self, function: Any, **inputs: Any) -> Callable[[], int]:
        stream = [None] if self.tunable["on_gpu"] else []
        return functools.partial(function, *map(as_c_argument, inputs.values()), *stream)

    def work(self, candidate: Message) -> Callable[[], object]:
        """Returns a function that runs the candidate once on this case's inputs."""
        if candidate["python"]:
            return functools.partial(load(candidate["python"]), **self.inputs)
        function = getattr(ctypes.CDLL(candidate["library"]), candidate["symbol"])
        call = self.bind(function, **self.inputs)

        def checked() -> None:
            if status := call():
                raise RuntimeError(f"it returned {status}")

        return checked

    def check(self, candidate: Message) -> Message:
        # The last run may have overwritten any input.
        for name, value in self.original_inputs.items():
            self.inputs[name][... if hasattr(value, "shape") else slice(None)] = value
        work = self.work(candidate)
        started = time.monotonic()
        returned = work()
        self.clock.synchronize()
        seconds = time.monotonic() - started
        outputs = {**self.inputs, **(returned if isinstance(returned, dict) else {})}
        return {"wrong": self._wrong_outputs(outputs), "seconds": seconds}

    def time(self, candidates: list[Message], repeats: int) -> Message:
        return {
            "samples": timing["interleave"](self.clock, list(map(self.work, candidates)), repeats)
        }


@functools.cache
def clock_for(on_gpu: bool) -> Any:
    return timing["GpuClock" if on_gpu else "HostClock"]()


def listen(descriptor: int, requests: "queue.Queue[Message]") -> None:
    with open(descriptor) as lines:
        for line in lines:
            requests.put(json.loads(line))
    # The tuner has exited. A signal ends this process even while a candidate hangs.
    os.killpg(0, signal.SIGKILL)


class FilesRead:
    """Tracks the project's files that this process reads, since a result may depend on them."""

    def __init__(self) -> None:
        self._root = os.getcwd()
        self._opened: set[str] = set()
        self._seen: set[str] = set()
        self._digests: dict[str, str] = {}
        sys.addaudithook(self._on_audit_event)

    def _on_audit_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        is_a_path = event == "open" and isinstance(arguments[0], str | os.PathLike)
        if is_a_path and arguments[2] & os.O_ACCMODE == os.O_RDONLY:
            self._opened.add(os.fsdecode(arguments[0]))

    def digests(self) -> dict[str, str]:
        for name in self._opened.copy() - self._seen:
            self._seen.add(name)
            path = Path(os.path.abspath(name))
            # Python does not open a source that has cached bytecode.
            if path.parent.name == "__pycache__":
                path = path.parent.with_name(path.name.partition(".")[0] + ".py")
            is_own = path.is_relative_to(self._root) and "site-packages" not in path.parts
            if is_own and path.is_file():
                digest = hashlib.sha256(path.read_bytes()).hexdigest()
                self._digests.setdefault(str(path.relative_to(self._root)), digest)
        return self._digests


def serve(request_descriptor: int, reply_descriptor: int) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    sys.path[0] = os.getcwd()  # the project, in place of this script's directory
    requests: queue.Queue[Message] = queue.Queue()
    threading.Thread(target=listen, args=(request_descriptor, requests), daemon=True).start()
    prepared, files_read = None, FilesRead()
    with open(reply_descriptor, "w") as replies:
        while request := requests.get():
            try:
                if request["do"] == "prepare":
                    prepared = None  # frees the last case's memory first
                    tunable = request["tunable"]
                    prepared = PreparedCase(tunable, request["case"], clock_for(tunable["on_gpu"]))
                    reply = {}
                else:
                    reply = getattr(prepared, request.pop("do"))(**request)
            except Exception as error:
                reply = {
                    "error": f"{type(error).__name__}: {error}",
                    "trace": traceback.format_exc(),
                }
            print(json.dumps({**reply, "read": files_read.digests()}), file=replies, flush=True)


if __name__ == "__main__":
    serve(int(sys.argv[1]), int(sys.argv[2]))
