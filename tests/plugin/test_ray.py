"""Tests tuning on a local Ray cluster of three nodes."""

import json
import os
import secrets
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from support.shell import REPOSITORY, archfit, start, wait_until
from support.tunables import doubling_project, logged, on_fake_gpus

pytest.importorskip("ray")

# These variables keep Ray on the loopback address.
LOCAL_ONLY = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(),
}


@pytest.fixture(scope="module")
def cluster(fake_driver):
    """Yields the cluster's address, and the directory that holds each node's files."""
    script, nodes = REPOSITORY / "tests/fixtures/ray_cluster.py", ["1=H100:9.0", "1=A10:8.6", "0"]
    environ = {**os.environ, **LOCAL_ONLY, **{k: str(v) for k, v in fake_driver.items()}}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, script, *nodes], env=environ, **pipes) as process:
        found, _, directory = process.stdout.readline().strip().partition(" ")
        assert found.startswith("127.0.0.1:")
        yield found, Path(directory)


@pytest.fixture
def address(cluster):
    return cluster[0]


@pytest.mark.slow
def test_a_killed_workers_case_runs_again(tmp_path, address):
    sizes = [8, 16, 32, 64, 128, 256]
    project = doubling_project(tmp_path, ("slow", "fast", "crash"), sizes)
    (project / "hold-16").touch()
    tuning = start(
        sys.executable, "-m", "archfit", "tune", "--ray", address, cwd=project, env=LOCAL_ONLY
    )
    wait_until(
        lambda: tuning.poll() is not None or 16 in [size for size, _, _ in logged(project)], 180
    )
    assert tuning.poll() is None, tuning.communicate()[0]
    os.kill(next(actor for size, _, actor in logged(project) if size == 16), signal.SIGKILL)
    (project / "hold-16").unlink()
    printed = tuning.communicate()[0]
    assert tuning.returncode == 0 and "lost a worker" in printed, printed
    assert "2 ok, 1 run failed" in printed
    assert len({actor for _, _, actor in logged(project)}) >= 3
    choices = json.loads((project / "archfit.lock").read_text())["tuning"]["double"]["host"][
        "choices"
    ]
    assert [(c["case"]["size"], c["params"]["kind"]) for c in choices] == [
        (s, "fast") for s in sizes
    ]


def test_one_lock_covers_each_gpu_model(tmp_path, cluster):
    address, nodes = cluster
    project = on_fake_gpus(doubling_project(tmp_path))
    archfit("tune", "--ray", address, cwd=project, env=LOCAL_ONLY)
    lock = json.loads((project / "archfit.lock").read_text())
    assert lock["targets"] == ["8.6", "9.0"]
    assert {t: m["device"] for t, m in lock["tuning"]["double"].items()} == {
        "8.6": "A10",
        "9.0": "H100",
    }
    # The tuner does not wait for the node without a GPU, so that node must not unpack the project
    # over a neighbour's copy.
    assert [any((nodes / n).rglob("double.cu.j2")) for n in ("node-1", "node-2")] == [True, False]


@pytest.mark.slow
def test_a_project_too_large_to_send_is_refused_with_its_fix(tmp_path, address):
    project = doubling_project(tmp_path)
    (project / "weights.bin").write_bytes(bytes(8 << 20))
    small_messages = {**LOCAL_ONLY, "RAY_max_grpc_message_size": 4 << 20}
    printed = archfit("tune", "--ray", address, cwd=project, env=small_messages, status=2)
    assert "exceeds the maximum size" in printed and "Traceback" not in printed
    assert str(project / ".gitignore") in printed.partition("fix:")[2]
    (project / ".gitignore").write_text("weights.bin")
    archfit("tune", "--ray", address, cwd=project, env=small_messages)
    assert (project / "archfit.lock").exists()


def test_another_failed_upload_is_not_blamed_on_size(tmp_path, address):
    failing = {**LOCAL_ONLY, "RAY_RUNTIME_ENV_FAIL_UPLOAD_FOR_TESTING": "1"}
    project = doubling_project(tmp_path)
    printed = archfit("tune", "--ray", address, cwd=project, env=failing, status=2)
    assert "Failed to store package" in printed and "ray status" in printed.partition("fix:")[2]


def test_a_neighbour_node_may_replace_the_projects_copy(tmp_path, monkeypatch):
    from archfit.tuner.ray_slots import WorkerActor

    copy = tmp_path / "copy"
    monkeypatch.chdir(doubling_project(copy))
    shutil.rmtree(copy)
    doubling_project(copy)
    actor = WorkerActor()
    tunable = {
        "inputs": "tuning:inputs",
        "reference": "tuning:reference",
        "bind": None,
        "rtol": 0,
        "atol": 0,
        "on_gpu": False,
    }
    try:
        reply = actor.call({"do": "prepare", "tunable": tunable, "case": {"size": 8}}, 60, {})
        assert list(reply) == ["read"] and list(reply["read"]) == ["tuning.py"]
    finally:
        actor._worker.close()
    assert [size for size, _, _ in logged(copy)] == [8]
