"""The visible GPUs, from the CUDA driver in a child process."""

import json
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from archfit.gpu.targets import Target
from archfit.support.errors import ArchfitError
from archfit.support.processes import run
from archfit.support.versions import cuda_release

_NO_GPU = {34: "the driver is a stub", 100: "the driver sees no GPU"}
_MEANINGS = {803: ": the driver library does not match the kernel module"}
_FIX = "repair the driver (try nvidia-smi), or name the targets, as in -C archs=9.0"


@dataclass(frozen=True)
class Gpu:
    index: int  # among the visible ones, in CUDA's order
    name: str
    major: int
    minor: int

    @property
    def target(self) -> Target:
        return Target(self.major, self.minor)

    def __str__(self) -> str:
        return f"{self.name} ({self.target})"


@dataclass(frozen=True)
class Driver:
    gpus: tuple[Gpu, ...] = ()
    version: str | None = None  # the newest CUDA that it supports
    absence: str = ""  # why there is no GPU


def probe_driver(environ: Mapping[str, str], timeout: float) -> Driver:
    if environ.get("CUDA_VISIBLE_DEVICES") == "":
        return Driver(absence="CUDA_VISIBLE_DEVICES is empty")
    script = Path(__file__).with_name("driver_query.py")
    finished = run([sys.executable, "-I", "-S", script], environ, timeout)
    if finished.failure:
        raise ArchfitError(f"cannot list the GPUs: the CUDA driver {finished.failure}", _FIX)
    answer = json.loads(finished.stdout.splitlines()[-1])
    if not answer["loaded"]:
        return Driver(absence="no CUDA driver is installed")
    version, status = cuda_release(answer["version"]), answer.get("status")
    if status and status not in _NO_GPU:
        raise ArchfitError(
            f"cannot list the GPUs: {answer['call']} failed with CUDA error {status}"
            + _MEANINGS.get(status, ""),
            _FIX,
        )
    gpus = tuple(Gpu(**gpu) for gpu in answer["gpus"])
    return Driver(gpus, version, "" if gpus else _NO_GPU[status or 100])
