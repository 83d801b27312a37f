"""Running commands, and making environments and checkouts for them."""

import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import time
import venv
from importlib.metadata import version
from pathlib import Path

REPOSITORY = Path(__file__).parents[2]
PLUGIN = REPOSITORY / "build_hooks"
TORCH = version("torch").partition("+")[0]  # the release that the tests run with
STEERING_VARIABLES = (
    "TORCH_CUDA_ARCH_LIST",
    "FORCE_CUDA",
    "MAX_JOBS",
    "CUTLASS_DIR",
    "VIRTUAL_ENV",
    "CONDA_PREFIX",
    "PYTHONPATH",
    "CC",
    "NVCC_CCBIN",
)


def run(*command, cwd=None, env=None, status=0):
    """Returns stdout and stderr as one text. `status=None` accepts any failure."""
    done = subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env={**os.environ, **{name: str(value) for name, value in (env or {}).items()}},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert done.returncode != 0 if status is None else done.returncode == status, done.stdout[
        -6000:
    ]
    return done.stdout


def archfit(*arguments, env=None, **options):
    environ = {"PYTHONPATH": PLUGIN, **(env or {})}
    return run(sys.executable, "-m", "archfit", *arguments, env=environ, **options)


def copy_sources(source, destination):
    """What a fresh clone would hold."""
    ignored = (".*", "build", "dist", "*.egg-info", "__pycache__", "*.so", "_archfit.py", "tests")
    return Path(shutil.copytree(source, destination, ignore=shutil.ignore_patterns(*ignored)))


class Environment:
    """A new virtual environment. It can borrow the tests' packages, since torch takes gigabytes."""

    def __init__(self, path, borrow=True):
        venv.create(path, symlinks=True)
        self.path, self.python = path, path / "bin" / "python"
        (self.site,) = path.glob("lib/python*/site-packages")
        shutil.copy(Path(__file__).with_name("less_gc.pth"), self.site)
        if borrow:
            (self.site / "borrowed.pth").write_text(sysconfig.get_path("platlib") + "\n")

    def pip(self, *arguments, **options):
        return run(sys.executable, "-m", "pip", "--python", self.python, *arguments, **options)

    def evaluate(self, code, **options):
        return run(self.python, "-W", "ignore", "-c", code, cwd=self.path, **options).strip()


def wait_until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def start(*command, cwd=None, env=None):
    """In the background, with the plugin importable."""
    environ = {**os.environ, "PYTHONPATH": str(PLUGIN), **(env or {})}
    return subprocess.Popen(
        list(map(str, command)),
        cwd=cwd,
        env=environ,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a shell's & ignores it
    )
