"""Measures build times, as ratios within one run. It needs nvcc and no GPU.

    python benchmarks/builds.py [--other-python PYTHON_WITH_ANOTHER_TORCH] [--only NAME ...]
                                [--against CHECKOUT_OF_ANOTHER_ARCHFIT]

The current environment needs torch and what `archfit requirements` lists.
"""

import argparse
import json
import os
import re
import resource
import shutil
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
import venv
from collections.abc import Callable, Iterator
from pathlib import Path

from archfit.support.console import show_table

REPOSITORY = Path(__file__).parents[1]
Row = tuple[str, str, str, str]

# Prints archfit's own CPU seconds and peak memory, without the compilers'.
BUILD = """
import resource, sys, archfit.backend
archfit.backend.build_wheel("dist", dict(word.split("=", 1) for word in sys.argv[1:]))
own = resource.getrusage(resource.RUSAGE_SELF)
print("own:", own.ru_utime + own.ru_stime, own.ru_maxrss / 1e3)
"""
TORCH_SETUP = """
import glob, pathlib, setuptools, torch
from torch.utils.cpp_extension import BuildExtension, CUDAExtension
headers = glob.glob(str(pathlib.Path(torch.__file__).parents[1] / "nvidia/*/include"))
extension = CUDAExtension(
    "axpy._C", ["csrc/module.cpp", "csrc/kernel.cu"], define_macros=[("WITH_CUDA", None)],
    extra_compile_args={"cxx": [f"-idirafter{h}" for h in headers], "nvcc": ["-O3"]},
)
commands = {"build_ext": BuildExtension}
setuptools.setup(name="axpy", packages=["axpy"], ext_modules=[extension], cmdclass=commands)
"""


def timed(*command: str | Path, cwd: Path, **variables: str) -> tuple[float, str]:
    environ = {**os.environ, "PYTHONPATH": str(REPOSITORY / "build_hooks"), **variables}
    start = time.monotonic()
    done = subprocess.run(command, cwd=cwd, env=environ, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stdout + done.stderr)
    return time.monotonic() - start, done.stdout + done.stderr


def build(
    project: Path, *settings: str, python: str | Path = sys.executable, plugin: Path = REPOSITORY
) -> tuple[float, str]:
    command = (python, "-c", BUILD, "archs=9.0", f"cache-dir={project.parent / 'cache'}", *settings)
    return timed(*command, cwd=project, PYTHONPATH=str(plugin / "build_hooks"))


def build_step(printed: str) -> tuple[float, int]:
    """Returns the build's seconds and the number of compiler and linker runs, from its output."""
    ((seconds, steps),) = re.findall(r"built .* in ([\d.]+) s: (\d+) steps ran", printed)
    return float(seconds), int(steps)


def clone(source: Path, destination: Path) -> Path:
    ignored = shutil.ignore_patterns(".*", "build", "dist", "*.egg-info", "*.so", "__pycache__")
    return Path(shutil.copytree(source, destination, ignore=ignored))


def ratio(work: str, ours: float, other: float, against: str, unit: str = "s") -> Row:
    return work, f"{ours:.2f} {unit}", f"{other:.2f} {unit}, {against}", f"{ours / other:.3f}"


def conventional(work: Path, args: argparse.Namespace) -> Iterator[Row]:
    """Times the conventional example's build against torch's own builder."""
    ours, theirs = (clone(REPOSITORY / "examples/conventional", work / name) for name in "ab")
    (theirs / "pyproject.toml").unlink()
    (theirs / "setup.py").write_text(TORCH_SETUP)
    # torch's own search is misled by an nvcc that is a wrapper script.
    _, planned = timed(sys.executable, "-m", "archfit", "plan", "--json", cwd=ours)
    home = str(Path(json.loads(planned)["toolkit"]["nvcc"]).parents[1])
    torch_seconds, _ = timed(
        sys.executable,
        "setup.py",
        "bdist_wheel",
        cwd=theirs,
        TORCH_CUDA_ARCH_LIST="9.0",
        CUDA_HOME=home,
    )
    yield ratio("conventional example, cold", build(ours)[0], torch_seconds, "torch's builder")


def ops(work: Path, args: argparse.Namespace) -> Iterator[Row]:
    """Times archfit-ops's build: cold, from a warm cache, and for another torch."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    _, printed = build(clone(REPOSITORY, work / "first"))
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    cold, slowest = build_step(printed)[0], float(re.findall(r"longest: ([\d.]+) s", printed)[0])
    cpu = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    title = f"archfit-ops for 9.0, cold ({cpu:.0f} CPU-seconds)"
    yield ratio(title, cold, slowest, "its slowest compile")

    venv.create(work / "env", symlinks=True)
    (site,) = work.glob("env/lib/python*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("platlib"))
    _, printed = build(clone(REPOSITORY, work / "second"), python=work / "env/bin/python")
    warm, steps = build_step(printed)
    yield ratio(
        f"the same from a fresh clone and environment ({steps} compiler runs)", warm, cold, "cold"
    )

    if args.other_python:
        _, printed = build(work / "second", f"python={args.other_python}")
        nvcc_runs = len(re.findall(r"compiled \S+\.cu ", printed))
        yield ratio(
            f"the same for another torch ({nvcc_runs} nvcc runs)",
            build_step(printed)[0],
            cold,
            "cold",
        )


def against(work: Path, args: argparse.Namespace) -> Iterator[Row]:
    """Times this archfit against another, alternating them so that drift affects both alike."""
    if not args.against:
        return
    seconds: dict[Path, list[float]] = {REPOSITORY: [], args.against: []}
    for turn, plugin in enumerate([REPOSITORY, args.against, args.against, REPOSITORY]):
        project = clone(REPOSITORY, work / str(turn) / "project")
        (project / "setup.py").unlink()  # it would put this checkout's plugin first
        seconds[plugin].append(build_step(build(project, plugin=plugin)[1])[0])
    ours, theirs = map(statistics.mean, seconds.values())
    yield ratio("archfit-ops for 9.0, cold, mean of 2", ours, theirs, "the other archfit")


def plan(work: Path, args: argparse.Namespace) -> Iterator[Row]:
    """Times `archfit plan` against importing torch."""
    commands = (("-m", "archfit", "plan"), ("-c", "import torch"))
    runs = [[timed(sys.executable, *c, cwd=REPOSITORY)[0] for c in commands] for _ in range(7)]
    ours, importing = map(statistics.median, zip(*runs, strict=True))
    yield ratio("archfit plan", ours, importing, "import torch")


def scaling(work: Path, args: argparse.Namespace) -> Iterator[Row]:
    """Compares archfit's own CPU time and memory for 500 sources with those for 50."""

    def own_cost(count: int) -> list[float]:
        project = work / str(count) / "project"
        project.mkdir(parents=True)
        for i in range(count):
            (project / f"{i}.h").write_text("#include <vector>\n")
            (project / f"{i}.cpp").write_text(f'#include "{i}.h"\nint f{i}() {{ return {i}; }}\n')
        table = '[tool.archfit]\nextensions = [{ name = "many", sources = ["*.cpp"] }]\n'
        (project / "pyproject.toml").write_text(f'[project]\nname = "many"\nversion = "1"\n{table}')
        return list(map(float, re.findall(r"own: (\S+) (\S+)", build(project)[1])[0]))

    few, many = own_cost(50), own_cost(500)
    yield ratio("archfit's own CPU time, 500 sources", many[0], few[0], "50 sources")
    yield ratio("archfit's own memory, 500 sources", many[1], few[1], "50 sources", "MB")


MEASUREMENTS: dict[str, Callable[[Path, argparse.Namespace], Iterator[Row]]] = {
    measure.__name__: measure for measure in (conventional, ops, against, plan, scaling)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument(
        "--other-python", type=os.path.abspath, help="has another torch for this CUDA"
    )
    parser.add_argument(
        "--against", type=lambda path: Path(path).resolve(), help="a checkout of another archfit"
    )
    parser.add_argument("--only", nargs="+", choices=MEASUREMENTS, default=list(MEASUREMENTS))
    args = parser.parse_args()
    rows: list[Row] = []
    for name in args.only:
        with tempfile.TemporaryDirectory() as work:
            rows += MEASUREMENTS[name](Path(work), args)
    show_table(
        f"{len(os.sched_getaffinity(0))} cores", ("work", "archfit", "against", "ratio"), rows
    )


if __name__ == "__main__":
    main()
