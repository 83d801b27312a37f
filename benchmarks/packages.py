"""Times building third-party packages with archfit and with plain pip. It needs no GPU.

    python benchmarks/packages.py [--archs 9.0] [--jobs N] [--store DIR] [REQUIREMENT ...]

The current environment needs torch, ninja and what the packages' setup.py files import.
--full-headers also builds each with lean-headers off, and compares the binaries. It needs cuobjdump
and nvdisasm on PATH.
"""

import argparse
import contextlib
import math
import os
import re
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import zipfile
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from archfit.install.node import open_node
from archfit.support.console import show_table

PACKAGES = ("causal-conv1d", "torch-scatter", "torch-cluster", "mamba-ssm", "grouped-gemm")
# Without these, torch's builder would leave CUDA out, or the package would download a wheel.
FOR_PIP = {
    "FORCE_CUDA": "1",
    "CAUSAL_CONV1D_FORCE_BUILD": "TRUE",
    "MAMBA_FORCE_BUILD": "TRUE",
    "FLASH_ATTENTION_FORCE_BUILD": "TRUE",
}
# The keys are nm's letters. Which such symbols a binary has depends on what the compiler inlined.
SYMBOL_KINDS = dict.fromkeys("Uwv", "imports") | dict.fromkeys("WVu", "weak exports")


@dataclass(frozen=True)
class Cost:
    seconds: float
    cpu_seconds: float
    failure: str = ""
    was_stopped: bool = False

    def __str__(self) -> str:
        bound = "over " if self.was_stopped else ""
        return self.failure or f"{bound}{self.seconds:.0f} s, {bound}{self.cpu_seconds:.0f} CPU-s"


def _cpu_of_children() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _cpu_of_running(session: int) -> float:
    ticks = 0
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            fields = stat.read_text().rpartition(") ")[2].split()
            ticks += sum(map(int, fields[11:15])) if int(fields[3]) == session else 0
    return ticks / os.sysconf("SC_CLK_TCK")


def measure(module: Sequence[object], variables: Mapping[str, str], cpu_limit: float) -> Cost:
    started, cpu = time.monotonic(), _cpu_of_children()
    with subprocess.Popen(
        [sys.executable, "-m", *map(str, module)],
        env={**os.environ, **variables},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as child:
        while True:
            with contextlib.suppress(subprocess.TimeoutExpired):
                printed = child.communicate(timeout=5)[0]
                break
            if (used := _cpu_of_running(child.pid)) > cpu_limit:
                subprocess.run(["pkill", f"-{signal.SIGKILL:d}", "--session", str(child.pid)])
                return Cost(time.monotonic() - started, used, was_stopped=True)
    cause = re.search(r"error: .*", printed)
    failure = f"fails: {cause[0][:70] if cause else ''}" if child.returncode else ""
    return Cost(time.monotonic() - started, _cpu_of_children() - cpu, failure)


def contents_of(folder: Path) -> set[tuple[str, str, str]]:
    """Returns (kind, binary, content) for each dynamic symbol and SASS listing in the wheel."""
    (wheel,) = folder.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder)
    found = set()
    for binary in folder.rglob("*.so"):
        for line in subprocess.check_output(["nm", "--dynamic", binary], text=True).splitlines():
            letter, name = line.split()[-2:]
            found.add((SYMBOL_KINDS.get(letter, "strong exports"), binary.name, name))
        if b".nv_fatbin" in binary.read_bytes():
            sass = subprocess.check_output(["cuobjdump", "--dump-sass", binary], text=True)
            found.add(("SASS listings", binary.name, sass))
    return found


def compare_binaries(lean: Path, full: Path) -> str:
    ours, theirs = contents_of(lean), contents_of(full)
    sets = ours | theirs, ours & theirs, ours - theirs
    total, same, new = (Counter(kind for kind, _, _ in each) for each in sets)
    return ", ".join(
        f"{same[kind]} of {total[kind]} {kind} match ({new[kind]} only when lean)"
        for kind in sorted(total)
    )


def archfit_wheel(package: str, archs: str, work: Path) -> list[object]:
    """Returns the command for a build with a cache of its own."""
    folders = ["-w", work / "wheel", "--cache-dir", work / "cache"]
    return ["archfit", "wheel", "--no-deps", package, "--archs", archs, *folders]


def variables_for_pip(archs: str) -> dict[str, str]:
    """Returns variables that give pip the toolkit and cuBLAS headers that archfit uses."""
    with open_node({"archs": archs}) as node:
        plan = node.plan(has_cuda_sources=True)
    assert plan.toolkit and plan.torch
    return FOR_PIP | {
        "TORCH_CUDA_ARCH_LIST": archs.replace(",", ";"),
        "CUDA_HOME": str(plan.toolkit.root),
        "CPATH": os.pathsep.join(map(str, plan.torch.nvidia_include_dirs)),
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("packages", nargs="*", default=PACKAGES, metavar="REQUIREMENT")
    parser.add_argument("--archs", default="9.0")
    parser.add_argument("--jobs", help="for both builders")
    parser.add_argument("--store", type=Path, help="an empty wheel store, to keep the wheels in")
    parser.add_argument(
        "--stop-at",
        type=float,
        default=math.inf,
        metavar="FACTOR",
        help="stop pip once it has used this many times archfit's CPU time",
    )
    parser.add_argument("--full-headers", action="store_true", help="compare with lean-headers off")
    args = parser.parse_args()
    if args.full_headers and not shutil.which("cuobjdump"):
        parser.error("--full-headers needs cuobjdump on PATH")
    common = {"MAX_JOBS": args.jobs} if args.jobs else {}
    for_pip, rows = variables_for_pip(args.archs) | common, []
    for package in args.packages:
        with tempfile.TemporaryDirectory() as work:
            lean, full = Path(work, "lean"), Path(work, "full")
            ours = archfit_wheel(package, args.archs, lean)
            first = measure(ours, common, math.inf)
            with_store = [*ours, "--wheel-store", args.store or Path(work, "store")]
            _, second = (measure(with_store, common, math.inf) for _ in ("adds", "takes"))
            print(f"{package}: {first}; from the store: {second}", flush=True)
            if args.full_headers and not first.failure:
                command = [*archfit_wheel(package, args.archs, full), "--lean-headers", "off"]
                cost = measure(command, common, math.inf)
                verdict = "" if cost.failure else compare_binaries(lean / "wheel", full / "wheel")
                print(f"{package} with the full headers: {cost}; {verdict}", flush=True)
            pip = ["pip", "wheel", "--no-deps", "--no-cache-dir", "--no-build-isolation"]
            pip += ["--no-binary", ":all:", "-w", work, package]
            theirs = measure(pip, for_pip, args.stop_at * first.cpu_seconds)
        ratio = f"{'under ' * theirs.was_stopped}{first.cpu_seconds / theirs.cpu_seconds:.2f}"
        compared = "" if first.failure or theirs.failure else ratio
        rows.append((package, str(first), str(theirs), compared, f"{second.seconds:.1f} s"))
    header = ("package", "archfit wheel", "pip wheel", "CPU ratio", "from the store")
    show_table(f"{len(os.sched_getaffinity(0))} cores, for {args.archs}", header, rows)


if __name__ == "__main__":
    main()
