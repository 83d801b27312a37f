"""Nodes that build one project at the same time, each with its own checkout and cache."""

import os
import signal
import zipfile

import pytest

from archfit.build import build as build_here
from archfit.compiling.cache import cuda_compile, host_compile
from archfit.planning.inputs import gather
from archfit.store import sharing, team
from support.builds import build, build_command, compiled, evaluate, script, wheel_of
from support.projects import answer_project, write_files
from support.shell import start, wait_until

ANSWER = "import demo; print(demo.ANSWER)"
SOURCES = ["csrc/answer.cpp", "csrc/module.cpp", "ones.cpp"]
SOURCE = '#include "tens.h"\nint ones(); int answer() { return TENS + ones(); }'
# Redefining the macro makes the compiler quote this line.
WARNS = {"include/tens.h": '#define TENS 40\n#define WORD "hunter-two"\n#define WORD 0\n'}


def settings_of(project):
    return {"wheel_store": project.with_name("store"), "cache_dir": f"{project}-cache", "jobs": 1}


@pytest.fixture
def started():
    """Starts a build whose launcher runs some shell code before each compile."""
    processes = []

    def start_one(project, before, env=None):
        launcher = script(project.with_suffix(".sh"), f'{before}\nexec "$@"')
        command = build_command(launcher=launcher, **settings_of(project))
        processes.append(start(*command, cwd=project, env=env))
        return processes[-1]

    yield start_one
    for process in processes:
        process.kill()
        process.communicate()


def contents_of(zip_files):
    contents = b""
    for path in zip_files:
        with zipfile.ZipFile(path) as archive:
            contents += b"".join(map(archive.read, archive.namelist()))
    return contents


def build_in_this_process(project):
    given = {key.replace("_", "-"): str(value) for key, value in settings_of(project).items()}
    return build_here(gather(project, given))


@pytest.fixture
def stalled(tmp_path, started):
    return stall(tmp_path, started, WARNS)


def stall(tmp_path, started, files, env=None):
    """A node that has finished two sources, and will never finish the third."""
    hang = f'case "$*" in *ones.cpp*) touch {tmp_path}/hangs; sleep 600 ;; esac'
    process = started(answer_project(tmp_path / "stalled", files=files), hang, env)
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
    shared = contents_of(tmp_path.glob("store/v2/demo/*.objects"))
    assert "hunter-two" in next(tmp_path.glob("stalled/build/archfit/*/build.log")).read_text()
    assert b"ELF" in shared and b"hunter-two" not in shared

    project = answer_project(tmp_path / "other", files={"include/tens.h": "#define TENS 70\n"})
    node = started(project, f"touch {tmp_path}/compiles")
    wait_until((tmp_path / "compiles").exists)
    kill(stalled)
    printed = node.communicate(timeout=120)[0]
    assert compiled(printed) == ["csrc/answer.cpp", "ones.cpp"] and "(1 from other" in printed
    assert evaluate(project, ANSWER) == "72"
    assert [path.suffix for path in tmp_path.glob("store/v2/demo/*")] == [".zip"]


def kill(process):
    os.kill(process.pid, signal.SIGKILL)
    process.wait()


def test_a_node_with_the_same_files_preprocesses_only_its_share(
    tmp_path, stalled, monkeypatch, capsys
):
    kill(stalled)
    preprocessed, snapshot = [], host_compile.host_snapshot

    def recording(context, step):
        preprocessed.append(step.label)
        return snapshot(context, step)

    monkeypatch.setattr(host_compile, "host_snapshot", recording)
    build_in_this_process(answer_project(tmp_path / "late", files=WARNS))
    assert preprocessed == ["ones.cpp"] and "(2 from other" in capsys.readouterr().err
    assert b"hunter-two" not in contents_of(tmp_path.glob("store/v2/demo/*.zip"))

    # What it added to the store still names the headers of the sources that it took.
    project = answer_project(tmp_path / "same", files=WARNS)
    assert "from the store" in build(project, **settings_of(project))
    project = answer_project(tmp_path / "other", files={"include/tens.h": "#define TENS 70\n"})
    assert "was built from another include/tens.h" in build(project, **settings_of(project))


def asking_for(header):
    definitions = "#define NAME(stem) <stem.cfg>\n#define HAS(name) __has_include(name)\n"
    choice = f"#if HAS({header})\n#define TENS 70\n#else\n#define TENS 40\n#endif\n"
    return {"include/tens.h": definitions + choice}


@pytest.mark.parametrize(
    ("common", "own"),
    [
        ({}, {"first/tens.h": "#define TENS 70\n"}),
        ({}, {"csrc/tens.h": "#define TENS 70\n"}),
        (asking_for("<site/local>"), {"first/site/local": ""}),
        (asking_for("NAME(site)"), {"include/site.cfg": ""}),
        (asking_for('"my site/local.h"'), {"include/my site/local.h": ""}),
        (asking_for('"../local"'), {"local": ""}),
        (asking_for('"TMP/local.h"'), {"../local.h": ""}),
    ],
)
def test_a_header_that_only_one_node_has_counts(tmp_path, started, common, own):
    common = {name: text.replace("TMP", str(tmp_path)) for name, text in common.items()}
    kill(stall(tmp_path, started, common))
    project = answer_project(tmp_path / "other", files=common | own)
    assert "(1 from other" in build(project, **settings_of(project))
    assert evaluate(project, ANSWER) == "72"


def test_a_source_that_reads_the_clock_gets_each_nodes_own(tmp_path, started):
    files = {"include/tens.h": "#define TENS (__DATE__[9] - '0')\n"}  # the year's decade
    kill(stall(tmp_path, started, files, {"SOURCE_DATE_EPOCH": "1000000000"}))
    project = answer_project(tmp_path / "other", files=files)
    build(project, {"SOURCE_DATE_EPOCH": "1700000000"}, **settings_of(project))
    assert evaluate(project, ANSWER) == "4"


def leave_objects(project, monkeypatch):
    """As a node does that dies after its last compile."""
    with monkeypatch.context() as patch:
        patch.setattr(team.StoreTeam, "__exit__", lambda self, *_: self._member.release())
        patch.setattr(sharing.SharedBuild, "_publish", lambda *_: None)
        build_in_this_process(project)


def test_what_nvcc_adds_from_the_environment_counts(tmp_path, monkeypatch):
    tens = "#ifndef TENS\n#define TENS 40\n#endif\n"
    files = {"include/tens.h": tens, "csrc/answer.cpp": "", "csrc/k.cu": SOURCE}
    maker, same, other = (
        answer_project(tmp_path / name, sources='"csrc/k.cu"', files=files) for name in "abc"
    )
    monkeypatch.setenv("ARCHFIT_ARCHS", "9.0")
    leave_objects(maker, monkeypatch)
    with monkeypatch.context() as patch:
        patch.setattr(cuda_compile, "cuda_snapshot", None)  # it must not be preprocessed
        leave_objects(same, monkeypatch)
    build(other, {"INCLUDES": "-DTENS=70"}, **settings_of(other))
    assert evaluate(other, ANSWER) == "72"


def test_an_object_whose_header_changed_as_it_compiled_is_not_taken(tmp_path, monkeypatch):
    maker, other = (answer_project(tmp_path / name) for name in "ab")
    compile_lean = host_compile.compile_lean_host

    def edit_and_compile(context, step, headers):
        if step.label == "csrc/answer.cpp":
            write_files(maker, {"include/tens.h": "#define TENS 70\n"})
        outcome = compile_lean(context, step, headers)
        context.publish(outcome, "0" * 64, step.label[-9:-4])  # as under a pruned text's key
        return outcome

    with monkeypatch.context() as patch:
        patch.setattr(host_compile, "compile_lean_host", edit_and_compile)
        leave_objects(maker, monkeypatch)
    assert compiled(build(other, **settings_of(other))) == ["csrc/answer.cpp"]
    assert evaluate(other, ANSWER) == "42"


def test_a_wrapper_that_acts_otherwise_on_each_node_counts(tmp_path, started):
    adding = f'case "$*" in *answer.cpp*) set -- -DTENS=$(cat {tmp_path}/tens) "$@" ;; esac'
    wrapper = {"CXX": str(script(tmp_path / "g++", f'{adding}; exec g++ "$@"'))}
    write_files(tmp_path, {"tens": "40"})
    kill(stall(tmp_path, started, {"include/tens.h": ""}, wrapper))
    project = answer_project(tmp_path / "other", files={"include/tens.h": "", "../tens": "70"})
    assert "(1 from other" in build(project, wrapper, **settings_of(project))
    assert evaluate(project, ANSWER) == "72"


@pytest.mark.slow
def test_neither_a_silent_node_nor_damage_nor_another_compiler_holds_a_node_up(
    tmp_path, stalled, monkeypatch, capsys
):
    project = answer_project(tmp_path / "wrapped", files=WARNS)
    wrapper = {"CXX": script(tmp_path / "g++", 'exec g++ "$@"')}
    printed = build(project, wrapper, **settings_of(project))
    assert compiled(printed) == SOURCES and "other nodes" not in printed

    os.kill(stalled.pid, signal.SIGSTOP)  # its claim stands still, as a lost machine's does
    monkeypatch.setattr(team, "_ABANDONED_AFTER", 0.1)
    for path in tmp_path.glob("store/v2/demo/*.objects"):
        write_files(path.parent, {path.name: "damaged"})
    project = answer_project(tmp_path / "late", files=WARNS)
    assert list(build_in_this_process(project).binaries) == ["demo._C"]
    assert compiled(capsys.readouterr().err) == SOURCES
