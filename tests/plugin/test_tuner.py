"""Tests the tuner on host C++, with candidates that crash, hang or give wrong results."""

import json
import signal
import sys
import time

import pytest

import archfit
from archfit.config.lock import read_lock
from support import shell
from support.builds import binary_of, build, compiled, evaluate
from support.projects import edit_project
from support.shell import is_alive, start, wait_until
from support.tunables import doubling_project, logged, on_fake_gpus

OUTCOMES = {
    "slow": "ok",
    "fast": "ok",
    "vandal": "ok",  # it overwrites an input, which must not fail the next one
    "syntax": "compile failed",
    "undefined": "compile failed",
    "crash": "run failed",
    "late crash": "run failed",
    "error code": "run failed",
    "hang": "timed out",
    "wrong when odd": "wrong result",
    "idle": "wrong result",
}


def winners(report):
    return {r["case"]["size"]: r["params"]["kind"] for r in report.records() if r["chosen"]}


def test_every_failure_is_a_result(tmp_path):
    project = doubling_project(tmp_path, OUTCOMES)
    before = set(project.iterdir())
    report = archfit.tune(project)
    assert {r["params"]["kind"]: r["outcome"] for r in report.records()} == OUTCOMES
    assert winners(report) == {8: "fast", 64: "fast"}  # though the wrong ones are faster still
    assert "<td>kind=fast</td>" in report._repr_html_() and "kind=fast" in repr(report)
    assert not any(is_alive(worker) for _, worker, _ in logged(project))
    assert set(project.iterdir()) - before == {project / "build"}


def test_results_are_cached_and_a_users_shapes_are_added(tmp_path):
    project = doubling_project(tmp_path)
    archfit.tune(project)
    (project / "log").write_text("")
    (project / "shapes.toml").write_text("double = [{ size = 100 }, { size = 8 }]")
    report = archfit.tune(
        project, cases={"double": [{"size": 200}]}, tune_cases=project / "shapes.toml"
    )
    assert list(winners(report)) == [8, 64, 100, 200]
    assert [size for size, _, _ in logged(project)] == [100, 200]

    template = project / "double.cpp.j2"
    template.write_text(template.read_text().replace("usleep(200);", "usleep(60000);"))
    assert winners(archfit.tune(project)) == {8: "slow", 64: "slow"}


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_run_leaves_no_worker_and_resumes(tmp_path, stop):
    project = doubling_project(tmp_path)
    (project / "hold-64").touch()
    tuning = start(sys.executable, "-m", "archfit", "tune", cwd=project)
    wait_until(lambda: 64 in [size for size, _, _ in logged(project)])
    tuning.send_signal(stop)
    assert "Traceback" not in tuning.communicate()[0]
    wait_until(lambda: not is_alive(logged(project)[-1][1]), 10)
    (project / "hold-64").unlink()
    shell.archfit("tune", cwd=project)
    assert [size for size, _, _ in logged(project)] == [7, 8, 64, 64]
    choices = json.loads((project / "archfit.lock").read_text())["tuning"]["double"]["host"][
        "choices"
    ]
    assert [choice["params"]["kind"] for choice in choices] == ["fast", "fast"]
    assert "would lose" in shell.archfit("lock", cwd=project, status=2)


def test_cases_beyond_the_budget_keep_their_defaults_until_the_next_run(tmp_path):
    project = doubling_project(tmp_path)
    (project / "hold-8").touch()
    tuning = start(sys.executable, "-m", "archfit", "tune", "--tune-budget", 5, cwd=project)
    wait_until(lambda: 8 in [size for size, _, _ in logged(project)])
    time.sleep(5)
    (project / "hold-8").unlink()
    assert "1 of 2 cases of double keep their defaults" in tuning.communicate()[0]
    choices = read_lock(project / "archfit.lock").tuning["double"]["host"].choices
    assert [(c.params["kind"], c.timed) for c in choices] == [("fast", True), ("slow", False)]
    assert winners(archfit.tune(project, lock=project / "archfit.lock")) == {8: "fast", 64: "fast"}


def test_a_failure_goes_with_its_case_and_a_lock_takes_more_shapes(tmp_path):
    project = doubling_project(tmp_path, ("slow", "wrong when odd"))
    archfit.tune(project).write_lock(lock := project / "archfit.lock")
    edit_project(project, "checks = [{ size = 7 }]", "")
    report = archfit.tune(project, lock=lock, cases={"double": [{"size": 100}]})
    assert winners(report) == dict.fromkeys([8, 64, 100], "wrong when odd")


def test_retune_measures_what_the_cache_and_the_lock_hold(tmp_path):
    project = doubling_project(tmp_path)
    archfit.tune(project).write_lock(lock := project / "archfit.lock")
    archfit.tune(project, lock=lock, retune=True)
    assert [size for size, _, _ in logged(project)] == [7, 8, 64] * 2


def test_a_broken_reference_is_the_users_error_not_the_candidates(tmp_path):
    project = doubling_project(tmp_path)
    (project / "tuning.py").write_text("import absent_module")
    printed = shell.archfit("tune", cwd=project, status=2)
    assert "No module named 'absent_module'" in printed and "check tuning:inputs" in printed


def test_only_the_winners_reach_the_wheel_and_the_lock_replays_them(example):
    project = example("host_tuning")
    assert "candidates: 4 ok" in build(project, tune="quick")
    code = (
        "from matmul import *;"
        "print(chosen(30), chosen(5000), multiply([1, 2, 3, 4], [0, 1, 1, 0]), sep='|')"
    )
    tuned = evaluate(project, code).split("|")
    assert tuned[2] == "[2.0, 1.0, 4.0, 3.0]"
    assert shell.run("nm", "-D", binary_of(project)).count(" T product_host_") == len(
        set(tuned[:2])
    )

    shell.archfit("tune", cwd=project)
    choices = json.loads((project / "archfit.lock").read_text())["tuning"]["product"]["host"][
        "choices"
    ]
    assert [
        f"rows_first={c['params']['rows_first']} block={c['params']['block']}" for c in choices
    ] == tuned[:2]
    printed = build(project, lock="archfit.lock")
    assert "measured" not in printed and compiled(printed) == []
    assert evaluate(project, code).split("|") == tuned


def test_gpus_of_one_model_share_the_work_and_a_machine_without_one_uses_the_cache(
    tmp_path, fake_driver
):
    project = on_fake_gpus(doubling_project(tmp_path, sizes=(8, 16, 32, 64)))
    printed = shell.archfit(
        "tune", cwd=project, env={**fake_driver, "FAKE_GPUS": "H100:9.0,H100:9.0,H200:9.0"}
    )
    assert "H200 shares its choices" in printed
    assert len({worker for _, worker, _ in logged(project)}) == 2
    settings = ("--archs", "9.0", "--out", "cached.lock")
    assert "cached for H100" in shell.archfit(
        "tune", *settings, cwd=project, env={"CUDA_VISIBLE_DEVICES": ""}
    )
    assert (project / "cached.lock").read_text() == (project / "archfit.lock").read_text()
