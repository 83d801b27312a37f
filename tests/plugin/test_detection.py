"""`archfit plan` and `archfit doctor`, against a stand-in driver and the real one."""

import json
import os
import pty
import subprocess
import sys

import pytest

from support import fakes
from support.builds import script
from support.shell import PLUGIN, archfit, run

TWO_CARDS = {"FAKE_GPUS": "H100:9.0,RTX 3090:8.6"}


@pytest.fixture
def plan(example, fake_driver):
    project = example("templated")

    def run_plan(*arguments, status=0, **variables):
        env = {**fake_driver, **variables}
        printed = archfit("plan", "--json", *arguments, cwd=project, env=env, status=status)
        return printed if status else json.loads(printed)

    return run_plan


def test_every_visible_gpu(plan):
    made = plan(**TWO_CARDS)
    assert (made["targets"], made["targets_from"]) == (["8.6", "9.0"], "gpus")
    assert made["toolkit"]["version"] in run(made["toolkit"]["nvcc"], "--version")


@pytest.mark.parametrize("visible", ["1", "GPU-1", "MIG-1"])
def test_cuda_visible_devices(plan, visible):
    assert plan(**TWO_CARDS, CUDA_VISIBLE_DEVICES=visible)["gpus"] == ["RTX 3090"]


@pytest.mark.parametrize(
    ("variables", "reason"),
    [
        ({"FAKE_INIT": 34}, "a stub"),
        ({}, "sees no GPU"),
        ({**TWO_CARDS, "CUDA_VISIBLE_DEVICES": ""}, "is empty"),
    ],
)
def test_no_gpu_means_the_fallback_list(plan, variables, reason):
    made = plan(**variables)
    assert (made["targets"], made["targets_from"]) == (["8.0", "9.0"], "fallback-archs")
    assert reason in made["notices"][0]


@pytest.mark.parametrize(
    ("behaviour", "message"),
    [
        ("hang", "no answer within 1 s"),
        ("crash", "signal 11"),
        (802, "Fabric Manager"),
        (803, "does not match the kernel"),
        (804, "forward-compatibility"),
    ],
)
def test_a_broken_driver_stops_only_what_needs_it(plan, behaviour, message):
    printed = plan("--driver-timeout", 1, status=2, FAKE_INIT=behaviour)
    assert message in printed and "archs=9.0" in printed and "Traceback" not in printed
    assert plan("--archs", "8.0", FAKE_INIT=behaviour)["targets"] == ["8.0"]


def test_planning_imports_no_torch(example):
    code = (
        "import sys; import archfit.cli as c; c.main(['plan']); assert 'torch' not in sys.modules"
    )
    printed = run(
        sys.executable, "-c", code, cwd=example("conventional"), env={"PYTHONPATH": PLUGIN}
    )
    assert "the build environment" in printed


def test_options_and_mistakes_on_the_command_line(plan):
    assert plan("--radii", "2,3", "--title=x y")["options"] == {"radii": [2, 3], "title": "x y"}
    assert "did you mean 'radii'" in plan("--radi", "2", status=2)
    assert "--project" in plan("--project", "/", status=2)


def test_a_terminal_gets_a_table_and_a_log_gets_lines(example):
    project, (ours, theirs) = example("templated"), pty.openpty()
    environ = {**os.environ, "PYTHONPATH": str(PLUGIN), "LC_ALL": "C.UTF-8"}
    subprocess.run(
        [sys.executable, "-m", "archfit", "plan"],
        cwd=project,
        env=environ,
        stdout=theirs,
        check=True,
    )
    assert "╭" in os.read(ours, 4096).decode(errors="ignore")
    assert archfit("plan", cwd=project).isascii()


def test_doctor_lists_every_conflict_without_a_project(tmp_path, fake_driver):
    fakes.install_torch(tmp_path / "site")
    env = {
        **fake_driver,
        **TWO_CARDS,
        "FAKE_DRIVER": 12040,
        "PYTHONPATH": f"{PLUGIN}:{tmp_path / 'site'}",
        "CUDA_HOME": fakes.install_toolkit(tmp_path / "cuda"),
        "CXX": script(tmp_path / "g++-9", "echo 9.5.0"),
    }
    report = json.loads(archfit("doctor", "--json", cwd=tmp_path, env=env))
    assert [gpu["capability"] for gpu in report["gpus"]] == ["9.0", "8.6"]
    driver, compiler = report["problems"]
    assert "up to 12.4" in driver["problem"] and "set CXX" in compiler["fix"]

    (tmp_path / "site" / "torch" / "version.py").write_text("__version__ = (")
    printed = archfit("doctor", cwd=tmp_path, env={**env, "FAKE_INIT": "crash", "MAX_JOBS": "x"})
    assert all(part in printed for part in ("is broken", "crashed", "MAX_JOBS is 'x'", "limits"))


@pytest.mark.gpu
def test_the_real_driver_agrees_with_torch(example):
    import torch

    cards = {torch.cuda.get_device_capability(i) for i in range(torch.cuda.device_count())}
    made = json.loads(archfit("plan", "--json", cwd=example("templated")))
    assert made["targets_from"] == "gpus"
    assert made["targets"] == [f"{major}.{minor}" for major, minor in sorted(cards)]
