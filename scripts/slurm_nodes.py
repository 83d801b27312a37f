"""Tests and times builds shared between nodes, under a local Slurm or as plain processes.

    python scripts/slurm_nodes.py check
    python scripts/slurm_nodes.py measure [--nodes 4] [--cores 4] [PATH] [-- ARCHFIT ARGUMENTS]

`check` builds a small package on one node, on four, and on four of which one dies, one has no
compiler and one has a different compiler. `measure` times one node against several, with empty
caches; without a PATH, it builds 64 small files whose compilers sleep. Each node has its own
environment and cache, and its own cores if the machine has enough.

The current environment needs torch, archfit's dependencies and what the package's setup.py imports.
Slurm needs root, and its nodes reach no index. `--without-slurm` starts the same tasks directly.
"""

import argparse
import contextlib
import hashlib
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
import venv
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from slurm_cluster import isolate, slurm_cluster

REPOSITORY = Path(__file__).resolve().parents[1]
SETUP = """
import glob, setuptools
from torch.utils.cpp_extension import BuildExtension, CUDAExtension
extension = CUDAExtension("_C", sorted(glob.glob("*.c*")))
setuptools.setup(
    name="parts", version="1", ext_modules=[extension], cmdclass={"build_ext": BuildExtension}
)
"""
# These shell snippets are the nodes' behaviours. In each, "$@" is the archfit command.
AS_USUAL = 'exec "$@"'
# In its own PID namespace, the node looks like another machine, and its processes die with it.
DIES = """exec unshare --pid --fork --mount-proc sh -c \
'"$@" & until [ -e compiling ] || ! kill -0 $!; do sleep 0.1; done; exit 9' sh "$@" """
HAS_NO_COMPILER = 'PATH=/nowhere CUDA_HOME=/nowhere exec "$@"'
HAS_ANOTHER_COMPILER = """printf '#!/bin/sh\\nexec g++ "$@"\\n' >g++; chmod +x g++
CXX=$PWD/g++ exec "$@" """


@dataclass(frozen=True)
class Result:
    status: int
    printed: str
    files: Mapping[str, str]  # the hash of its wheel, or of each binary that it installed

    @property
    def compiled(self) -> list[str]:
        return re.findall(r"\] compiled (\S+)", self.printed)


def write_script(path: Path, body: str) -> Path:
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


def small_package(folder: Path, sources: int) -> Path:
    folder.mkdir()
    (folder / "setup.py").write_text(SETUP)
    shutil.copy(REPOSITORY / "tests/fixtures/answer.cpp", folder / "module.cpp")
    (folder / "kernel.cu").write_text("__global__ void k() {}\nint answer() { return 42; }\n")
    for number in range(sources - 2):
        (folder / f"part{number}.cpp").write_text(f"int part{number}() {{ return {number}; }}\n")
    return folder


@dataclass
class Cluster:
    work: Path
    cores: int  # of each node
    uses_slurm: bool
    arguments: Sequence[str]  # for archfit
    sleep: float | None  # seconds added to each compile of the small package; None if it is real

    def _make_node(self, home: Path, number: int, behaviour: str) -> None:
        venv.create(home / "env", symlinks=True)
        (home / "tmp").mkdir()
        (site,) = home.glob("env/lib/*/site-packages")
        (site / "borrowed.pth").write_text("\n".join(sys.path[1:]) + "\n")
        variables = {
            "PYTHONPATH": REPOSITORY / "build_hooks",
            "TMPDIR": home / "tmp",
            "ARCHFIT_PYTHON": home / "env",
            "ARCHFIT_CACHE_DIR": home / "cache",
        }
        if self.sleep is not None:
            shutil.copy(REPOSITORY / "tests/fixtures/quick_torch.py", site)
            line = f"import quick_torch; quick_torch.enable({sysconfig.get_path('platlib')!r})\n"
            (site / "quick_torch.pth").write_text(line)
            slow = f'case "$*" in *part*.cpp*) : >{home}/compiling; sleep {self.sleep} ;; esac'
            variables["ARCHFIT_LAUNCHER"] = write_script(home / "slow", f'{slow}\nexec "$@"')
        own = sorted(os.sched_getaffinity(0))[number * self.cores :][: self.cores]
        if len(own) == self.cores and self.sleep is None:
            pin = f"taskset -cp {','.join(map(str, own))} $$"
        else:
            pin = f"export ARCHFIT_JOBS={self.cores}"
        exports = shlex.join(f"{name}={value}" for name, value in variables.items())
        command = f'set -- {shlex.quote(sys.executable)} -m archfit "$@"'
        write_script(home / "task", f"export {exports}\n{pin}\n{command}\n{behaviour}")

    def run(self, name: str, behaviours: Sequence[str], *words: str) -> tuple[float, list[Result]]:
        """Runs `archfit WORDS` on one node for each behaviour, with a new wheel store."""
        folder = self.work / name.replace(" ", "-")
        homes = [folder / str(number) for number in range(len(behaviours))]
        for number, behaviour in enumerate(behaviours):
            self._make_node(homes[number], number, behaviour)
        task = f'cd {folder}/$SLURM_NODEID; ./task "$@" >log 2>&1; exit $(echo $? | tee status)'
        command = [write_script(folder / "archfit", task), *words, "--no-deps", *self.arguments]
        environ = {"ARCHFIT_ARCHS": "9.0", **os.environ, "ARCHFIT_WHEEL_STORE": f"{folder}/store"}
        started = time.monotonic()
        if self.uses_slurm:
            shape = [
                f"--nodes={len(homes)}",
                "--ntasks-per-node=1",
                f"--cpus-per-task={self.cores}",
            ]
            subprocess.run(["srun", *shape, *command], env=environ)
        else:
            environs = ({**environ, "SLURM_NODEID": home.name} for home in homes)
            for process in [subprocess.Popen(command, env=each) for each in environs]:
                process.wait()
        seconds, results = time.monotonic() - started, list(map(result_of, homes))
        counts = ", ".join(str(len(result.compiled)) for result in results)
        print(f"{name}: {seconds:.1f} s; its nodes compiled {counts} files", flush=True)
        for line in re.findall(r"archfit: (.* s in all: .*)", results[0].printed):
            print(f"  the first took {line}", flush=True)
        return seconds, results


def result_of(home: Path) -> Result:
    made = [*home.glob("*.whl"), *home.glob("env/lib/*/site-packages/**/*.so")]
    files = {str(p.relative_to(home)): hashlib.sha256(p.read_bytes()).hexdigest() for p in made}
    return Result(int((home / "status").read_text()), (home / "log").read_text(), files)


def require(is_true: object, claim: str, results: Sequence[Result]) -> None:
    if not is_true:
        sys.exit("\n".join([*(result.printed[-3000:] for result in results), f"FAILED: {claim}"]))
    print(f"  ok: {claim}", flush=True)


def require_the_same(results: Sequence[Result], claim: str) -> None:
    is_same = all(not each.status and each.files == results[0].files for each in results)
    require(is_same and results[0].files, claim, results)


def check(cluster: Cluster) -> None:
    package = str(small_package(cluster.work / "parts", 16))
    _, one = cluster.run("one node", [AS_USUAL], "wheel", package)
    _, four = cluster.run("four nodes", [AS_USUAL] * 4, "wheel", package)
    require_the_same([*one, *four], "every node's wheel is that of one node, byte for byte")
    require(all(result.compiled for result in four), "every node took a share", four)
    compiled = sorted(name for result in four for name in result.compiled)
    require(compiled == sorted(one[0].compiled), "each file was compiled once", four)
    left = [path.suffix for path in cluster.work.glob("four-nodes/store/*/*/*")]
    require(left == [".zip"], "the store holds one build, and nothing else", four)

    (listing := cluster.work / "requirements.txt").write_text(package)
    _, one = cluster.run("one install", [AS_USUAL], "install", "-r", str(listing))
    behaviours = [AS_USUAL, DIES, HAS_NO_COMPILER, HAS_ANOTHER_COMPILER]
    _, mixed = cluster.run("unlike nodes", behaviours, "install", "-r", str(listing))
    usual, dead, bare, other = mixed
    has_died = dead.status and (cluster.work / "unlike-nodes/1/compiling").exists()
    require(has_died, "one node died as it compiled", mixed)
    require_the_same([*one, usual, bare, other], "the other three installed one node's binary")
    require(not bare.compiled, "the one without a compiler took it from the store", mixed)
    require("other nodes" not in other.printed, "the other compiler's objects stayed apart", mixed)


def measure(cluster: Cluster, path: Path | None, nodes: int) -> None:
    package = str(path.resolve() if path else small_package(cluster.work / "parts", 64))
    if path and nodes * cluster.cores > len(os.sched_getaffinity(0)):
        print("warning: the nodes share cores, so the times mean little")
    # The multi-node run goes first, so that only it can be slowed by a cold disk cache.
    together, several = cluster.run(f"{nodes} nodes", [AS_USUAL] * nodes, "install", package)
    alone, one = cluster.run("one node", [AS_USUAL], "install", package)
    print(f"{nodes} nodes of {cluster.cores} cores against one: {alone / together:.2f} times")
    require_the_same([*one, *several], "every node installed the same binaries")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("command", choices=["check", "measure"])
    parser.add_argument("path", nargs="?", type=Path, help="a package's folder or sdist")
    parser.add_argument("--nodes", type=int, default=4, help="how many to measure")
    parser.add_argument("--cores", type=int, help="of each node: 4 to measure, 2 to check")
    parser.add_argument("--sleep", type=float, default=6, help="seconds for each small file")
    parser.add_argument("--without-slurm", action="store_true")
    parser.add_argument("--keep", type=Path, help="a new folder for the logs and all else")
    split = [*sys.argv, "--"].index("--")
    args = parser.parse_intermixed_args(sys.argv[1:split])
    is_check = args.command == "check"
    if not args.without_slurm:
        isolate()
    with contextlib.ExitStack() as stack:
        work = Path(args.keep or stack.enter_context(tempfile.TemporaryDirectory())).resolve()
        work.mkdir(exist_ok=True)
        cores, sleep = args.cores or (2 if is_check else 4), None if args.path else args.sleep
        cluster = Cluster(work, cores, not args.without_slurm, sys.argv[split + 1 :], sleep)
        if cluster.uses_slurm:
            stack.enter_context(slurm_cluster(work / "slurm", 4 if is_check else args.nodes, cores))
        check(cluster) if is_check else measure(cluster, args.path, args.nodes)


if __name__ == "__main__":
    main()
