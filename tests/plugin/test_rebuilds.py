"""The cache, and builds that go wrong."""

import contextlib
import json
import os
import shutil
import signal

import pytest

from support.builds import build, build_command, compiled, evaluate, script, wheel_of
from support.projects import answer_project, write_files
from support.shell import start, wait_until

EVERYTHING = ["csrc/answer.cpp", "csrc/module.cpp", "ones.cpp"]
ANSWER = "import demo; print(demo.ANSWER)"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ARCHFIT_CACHE_DIR", str(tmp_path / "the cache"))
    return tmp_path / "the cache"


@pytest.fixture
def project(tmp_path):
    return answer_project(tmp_path / "a project")


def test_exactly_what_changed_is_rebuilt(project, tmp_path):
    assert compiled(build(project)) == EVERYTHING
    header, status = project / "include/tens.h", (project / "include/tens.h").stat()
    header.touch()
    assert compiled(build(project)) == []

    header.write_text("#define TENS 50\n")
    os.utime(header, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert compiled(build(project)) == ["csrc/answer.cpp"]
    assert compiled(build(project, ones=3)) == ["ones.cpp"]
    assert evaluate(project, ANSWER) == "53"

    write_files(project, {"first/tens.h": "#define TENS 70\n"})  # hides the other
    assert compiled(build(project)) == ["csrc/answer.cpp"]
    assert evaluate(project, ANSWER) == "72"

    assert compiled(build(project, {"CXXFLAGS": "-O1"})) == EVERYTHING
    newer = script(
        tmp_path / "g++", 'case "$1" in --version) echo "g++ 99" ;; *) exec g++ "$@" ;; esac'
    )
    assert compiled(build(project, {"CXX": newer})) == EVERYTHING


def test_a_new_header_is_seen_in_a_directory_that_a_flag_names(tmp_path):
    project = answer_project(tmp_path / "p", extra='cxx-flags = ["-Iflag"]', files={"flag/a.h": ""})
    build(project)
    write_files(project, {"flag/tens.h": "#define TENS 70\n"})
    build(project)
    assert evaluate(project, ANSWER) == "72"


def test_another_checkout_runs_no_compiler_and_gives_the_same_wheel(project, tmp_path):
    build(project)
    other = answer_project(tmp_path / "elsewhere")
    (other / "demo" / "__init__.py").chmod(0o600)
    assert "0 steps ran" in build(other, launcher="false")
    assert wheel_of(other).read_bytes() == wheel_of(project).read_bytes()


def test_a_compile_error_ends_the_output_with_the_logs_path(project):
    (project / "include/tens.h").write_text("#define TENS forty\n")
    ending = "\n".join(build(project, status=2).splitlines()[-6:])
    assert "csrc/answer.cpp failed" in ending and "error: 'forty' was not declared" in ending
    (log,) = project.glob("build/archfit/*/build.log")
    assert str(log) in ending and "forty" in log.read_text()
    entries = json.loads(log.with_name("compile_commands.json").read_text())
    assert all(os.path.isfile(entry["file"]) for entry in entries) and len(entries) == 3


def test_a_missing_definition_stops_the_build_not_the_import(project):
    (project / "templates/ones.cpp.j2").write_text("")
    assert "C++ symbols that nothing defines:\n  ones()" in build(project, status=2)


@pytest.mark.parametrize(
    ("extra", "files", "cause"),
    [
        ("", {"csrc/twice.cpp": "int ones() { return 1; }"}, "multiple definition of `ones()'"),
        ('link-flags = ["-Wl,--bogus"]', {}, "'--bogus'"),
        ('link-flags = ["-Wl,--version-script=absent.map"]', {}, "absent.map"),
    ],
)
def test_a_link_error_names_its_cause(tmp_path, extra, files, cause):
    printed = build(answer_project(tmp_path / "p", extra=extra, files=files), status=2)
    assert cause in printed.partition("demo._C failed:")[2]


def test_a_compiler_killed_for_memory_is_retried_with_fewer_jobs(project, tmp_path):
    once = f'case "$*" in *answer.cpp*) mkdir {tmp_path}/hit && kill -9 $$ ;; esac; exec "$@"'
    printed = build(project, jobs=3, launcher=script(tmp_path / "once", once))
    assert "answer.cpp was killed for memory; trying again with 1 at once" in printed
    assert evaluate(project, ANSWER) == "42"
    always = script(tmp_path / "always", "kill -9 $$")
    assert "out of memory even alone" in build(project, ones=5, launcher=always, status=2)


def test_a_killed_build_keeps_its_finished_objects_and_no_others(project, tmp_path):
    stall = f"""for last; do :; done
        case "$*" in
          *ones.cpp*) echo half > "$last"; echo $$ > {tmp_path}/stalled; exec sleep 60 ;;
        esac
        exec "$@" """
    building = start(
        *build_command(jobs=3, launcher=script(tmp_path / "stall", stall)), cwd=project
    )
    wait_until(lambda: len(list(tmp_path.glob("the cache/objects-*/*/*/[!.]*"))) == 2)
    wait_until((tmp_path / "stalled").exists)
    os.killpg(building.pid, signal.SIGKILL)
    with contextlib.suppress(ProcessLookupError):
        os.kill(int((tmp_path / "stalled").read_text()), signal.SIGKILL)
    building.wait()
    assert compiled(build(project)) == ["ones.cpp"]
    assert evaluate(project, ANSWER) == "42"


def test_a_full_disk_leaves_nothing_that_the_next_build_uses(project, tmp_path):
    full = """for last; do :; done; "$@"; truncate -s 100 "$last"
        echo "fatal error: No space left on device"; exit 1"""
    printed = build(project, launcher=script(tmp_path / "full", full), status=2)
    assert "No space left" in printed and "trial" not in printed
    assert compiled(build(project)) == EVERYTHING
    assert evaluate(project, ANSWER) == "42"


def test_a_file_edited_while_it_compiles_is_not_cached(project, tmp_path):
    header = project / "include/tens.h"
    edit = f'"$@"; case "$*" in *answer.cpp*) echo "#define TENS 90" > "{header}" ;; esac'
    build(project, launcher=script(tmp_path / "edit", edit))
    build(project)
    assert evaluate(project, ANSWER) == "92"


def test_builds_share_a_cache_at_once(tmp_path):
    projects = [answer_project(tmp_path / str(ones)) for ones in range(3)]
    builds = [
        start(*build_command(ones=ones), cwd=project) for ones, project in enumerate(projects)
    ]
    assert [building.wait() for building in builds] == [0, 0, 0]
    assert [evaluate(project, ANSWER) for project in projects] == ["40", "41", "42"]


def test_a_damaged_or_unwritable_cache_is_done_without(project, cache):
    build(project)
    for entry in cache.glob("*/*/*/*"):
        entry.write_bytes(entry.read_bytes()[:-9] + b"corrupted")
    printed = build(project)
    assert "has damaged entries" in printed and compiled(printed) == EVERYTHING
    shutil.rmtree(cache)
    cache.write_text("a file, which even root cannot write into")
    assert build(project).count("cannot be written") == 1
    assert evaluate(project, ANSWER) == "42"


def test_the_cache_keeps_to_its_bound(project, cache):
    build(project, cache_size=3e-5)
    assert 0 < sum(entry.stat().st_size for entry in cache.glob("*/*/*/*")) <= 30_000
