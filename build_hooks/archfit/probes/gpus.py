"""Lists the visible GPUs by asking the CUDA driver in a child process."""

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
_MEANINGS = {
    802: (
        ": the system is not ready, which on a machine with NVSwitch means that Fabric Manager "
        "is not running",
        "start it at the driver's own version (systemctl start nvidia-fabricmanager)",
    ),
    803: (
        ": the driver library does not match the kernel module",
        "reboot after a driver upgrade, or take an old libcuda out of LD_LIBRARY_PATH",
    ),
    804: (
        ": a forward-compatibility libcuda (cuda-compat) is loaded, which this GPU cannot use",
        "take its compat folder out of LD_LIBRARY_PATH or the image, or upgrade the host's driver",
    ),
}
_REPAIR = "repair the driver (try nvidia-smi)"
_OR_NAME_TARGETS = ", or name the targets, as in -C archs=9.0"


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
    why_no_gpu: str = ""


def probe_driver(environ: Mapping[str, str], timeout: float) -> Driver:
    if environ.get("CUDA_VISIBLE_DEVICES") == "":
        return Driver(why_no_gpu="CUDA_VISIBLE_DEVICES is empty")
    script = Path(__file__).with_name("driver_query.py")
    finished = run([sys.executable, "-I", "-S", script], environ, timeout)
    if finished.failure:
        problem = f"cannot list the GPUs: the CUDA driver {finished.failure}"
        raise ArchfitError(problem, _REPAIR + _OR_NAME_TARGETS)
    answer = json.loads(finished.stdout.splitlines()[-1])
    if not answer["loaded"]:
        return Driver(why_no_gpu="no CUDA driver is installed")
    version, status = cuda_release(answer["version"]), answer.get("status")
    if status and status not in _NO_GPU:
        meaning, fix = _MEANINGS.get(status, ("", _REPAIR))
        raise ArchfitError(
            f"cannot list the GPUs: {answer['call']} failed with CUDA error {status}{meaning}",
            fix + _OR_NAME_TARGETS,
        )
    gpus = tuple(Gpu(**gpu) for gpu in answer["gpus"])
    return Driver(gpus, version, "" if gpus else _NO_GPU[status or 100])
