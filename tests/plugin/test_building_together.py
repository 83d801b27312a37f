"""Tests nodes that build one project at the same time, each with its own checkout and cache."""

import os
import signal
import zipfile

import pytest

from archfit.build import build as build_here
from archfit.planning.inputs import gather_inputs
from archfit.store import team
from support.builds import build, build_command, compiled, evaluate, script, wheel_of
from support.projects import answer_project, write_files
from support.shell import start, wait_until

ANSWER = "import demo; print(demo.ANSWER)"
SOURCES = ["csrc/answer.cpp", "csrc/module.cpp", "ones.cpp"]
# Redefining the macro makes the compiler quote this line.
WARNS = {"include/tens.h": '#define TENS 40\n#define WORD "hunter-two"\n#define WORD 0\n'}


def settings_of(project):
    return {"wheel_store": project.with_name("store"), "cache_dir": f"{project}-cache", "jobs": 1}


@pytest.fixture
def started():
    """Yields a function that starts a build whose launcher runs shell code before each compile."""
    processes = []

    def start_one(project, before):
        launcher = script(project.with_suffix(".sh"), f'{before}\nexec "$@"')
        command = build_command(launcher=launcher, **settings_of(project))
        processes.append(start(*command, cwd=project))
        return processes[-1]

    yield start_one
    for process in processes:
        process.kill()
        process.communicate()


@pytest.fixture
def stalled(tmp_path, started):
    """Returns a node that has compiled two sources, and hangs on the third."""
    hang = f'case "$*" in *ones.cpp*) touch {tmp_path}/hangs; sleep 600 ;; esac'
    process = started(answer_project(tmp_path / "stalled", files=WARNS), hang)
    wait_until((tmp_path / "hangs").exists)
    assert len(list(tmp_path.glob("store/v2/demo/*.objects"))) == 2
    return process


def test_each_source_is_compiled_once_and_the_wheels_are_those_of_one_node(tmp_path, started):
    meet = f"until [ -e {tmp_path}/a.here -a -e {tmp_path}/b.here ]; do sleep 0.05; done"
    projects = [answer_project(tmp_path / name) for name in "ab"]
    nodes = [started(project, f"touch {project}.here; {meet}") for project in projects]
    first, second = (compiled(node.communicate(timeout=120)[0]) for node in nodes)
    assert first and second and sorted(first + second) == SOURCES
    build(alone := answer_project(tmp_path / "alone"), cache_dir=tmp_path / "empty")
    assert {wheel_of(project).read_bytes() for project in projects} == {
        wheel_of(alone).read_bytes()
    }
    assert [path.suffix for path in tmp_path.glob("store/v2/demo/*")] == [".zip"]


def test_a_dead_nodes_objects_are_used_only_where_they_fit(tmp_path, started, stalled):
    shared = b""
    for path in tmp_path.glob("store/v2/demo/*.objects"):
        with zipfile.ZipFile(path) as archive:
            shared += b"".join(map(archive.read, archive.namelist()))
    assert "hunter-two" in next(tmp_path.glob("stalled/build/archfit/*/build.log")).read_text()
    assert b"ELF" in shared and b"hunter-two" not in shared

    project = answer_project(tmp_path / "other", files={"include/tens.h": "#define TENS 70\n"})
    node = started(project, f"touch {tmp_path}/compiles")
    wait_until((tmp_path / "compiles").exists)
    os.kill(stalled.pid, signal.SIGKILL)
    stalled.wait()
    printed = node.communicate(timeout=120)[0]
    assert compiled(printed) == ["csrc/answer.cpp", "ones.cpp"] and "(1 from other" in printed
    assert evaluate(project, ANSWER) == "72"
    assert [path.suffix for path in tmp_path.glob("store/v2/demo/*")] == [".zip"]


@pytest.mark.slow
def test_neither_a_silent_node_nor_damage_nor_another_compiler_holds_a_node_up(
    tmp_path, stalled, monkeypatch, capsys
):
    project = answer_project(tmp_path / "wrapped", files=WARNS)
    wrapper = {"CXX": script(tmp_path / "g++", 'exec g++ "$@"')}
    printed = build(project, wrapper, **settings_of(project))
    assert compiled(printed) == SOURCES and "other nodes" not in printed

    os.kill(stalled.pid, signal.SIGSTOP)  # its heartbeat stops, as a lost machine's would
    monkeypatch.setattr(team, "_ABANDONED_AFTER", 0.1)
    for path in tmp_path.glob("store/v2/demo/*.objects"):
        write_files(path.parent, {path.name: "damaged"})
    project = answer_project(tmp_path / "late", files=WARNS)
    given = {key.replace("_", "-"): str(value) for key, value in settings_of(project).items()}
    assert list(build_here(gather_inputs(project, given)).binaries) == ["demo._C"]
    assert compiled(capsys.readouterr().err) == SOURCES
