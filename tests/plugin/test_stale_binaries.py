"""Changes at awkward moments, inputs that no header list shows, and builds that overlap."""

import os
import signal
import sys
import zipfile

import pytest

from support.builds import binary_of, build, build_command, compiled, evaluate, script, wheel_of
from support.projects import answer_project, write_files
from support.shell import is_alive, run, start, wait_until

ANSWER = "import demo; print(demo.ANSWER)"
TENS = """
    #include "tens.h"
    #if __has_include("bonus.h")
    int tens() { return TENS + 100; }
    #else
    int tens() { return TENS; }
    #endif
    """


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ARCHFIT_CACHE_DIR", str(tmp_path / "cache"))


def tens_project(root, name="tens.cpp", extra=""):
    files = {
        name: TENS,
        "csrc/answer.cpp": "int ones(), tens(); int answer() { return tens() + ones(); }",
    }
    return answer_project(root, 'archs = "8.0"', extra, f'"{name}"', files)


def around(tmp_path, name, before, after=":"):
    """A launcher that does something just before and after one source is compiled."""
    body = f'case "$*" in *{name}*) {before}; "$@"; {after} ;; *) "$@" ;; esac'
    return script(tmp_path / "launcher", body)


EDIT = 'cp -p include/tens.h $T/kept; echo "#define TENS 90" > include/tens.h'


@pytest.mark.parametrize("name", ["tens.cpp", "tens.cu"])
@pytest.mark.parametrize(
    ("change", "undo"),
    [
        (EDIT, "cp -p $T/kept include/tens.h"),
        ("touch include/bonus.h", "rm include/bonus.h"),
        ("touch $T/cpath/bonus.h", "rm $T/cpath/bonus.h"),
    ],
    ids=["edit", "new header", "new on CPATH"],
)
def test_a_change_that_is_undone_mid_compile_leaves_no_trace(tmp_path, name, change, undo):
    project = tens_project(tmp_path / "p", name)
    (tmp_path / "cpath").mkdir()
    env = {"T": tmp_path, "CPATH": tmp_path / "cpath"}
    build(project, env, launcher=around(tmp_path, name, change, undo))
    build(project, env)
    assert evaluate(project, ANSWER) == "42"


def test_an_edit_before_a_retry_is_stored_as_what_it_is(tmp_path):
    project = tens_project(tmp_path / "p")
    die_once = f"if mkdir {tmp_path}/hit; then {EDIT}; kill -9 $$; fi"
    build(project, {"T": tmp_path}, jobs=2, launcher=around(tmp_path, "tens.cpp", die_once))
    assert evaluate(project, ANSWER) == "92"
    write_files(project, {"include/tens.h": "#define TENS 40\n"})
    build(project)
    assert evaluate(project, ANSWER) == "42"


@pytest.mark.parametrize("name", ["tens.cpp", "tens.cu"])
def test_a_hard_link_made_during_the_build_costs_nothing(tmp_path, name):
    project = tens_project(tmp_path / "p", name)
    build(project, launcher=around(tmp_path, name, f"ln include/tens.h {name} {tmp_path}"))
    assert ": 0 steps ran" in build(project)


def test_a_header_that_only_one_target_reads(tmp_path):
    project = tens_project(tmp_path, "tens.cu", 'nvcc-flags = ["--threads", "2"]')
    code = """
        __global__ void kernel(int* out) {
        #if __CUDA_ARCH__ == 900
        #include "hopper.h"
        #endif
        }
        int tens() { return 40; }
        """
    write_files(project, {"tens.cu": code, "include/hopper.h": "*out = 1;"})
    assert "not cached" not in build(project, archs="8.0;9.0")
    write_files(project, {"include/hopper.h": "*out = 2;"})
    assert compiled(build(project, archs="8.0;9.0")) == ["tens.cu"]


def test_a_folder_named_in_cxx_counts(tmp_path):
    project = tens_project(tmp_path / "p")
    (project / "include/tens.h").unlink()
    for folder, tens in (("A", 10), ("B", 20)):
        write_files(tmp_path, {f"{folder}/tens.h": f"#define TENS {tens}"})
        build(project, {"CXX": f"g++ -isystem {tmp_path / folder}"})
        assert evaluate(project, ANSWER) == str(tens + 2)


def test_another_assembler_behind_the_same_compiler_counts(tmp_path):
    project = tens_project(tmp_path / "p")
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    for version in (1, 2):
        script(tmp_path / "as", f'exec /usr/bin/as "$@" # {version}')
        assert len(compiled(build(project, env))) == 4


def test_what_cannot_be_keyed_is_not_cached_and_the_log_says_so(tmp_path):
    code = """
        asm(".section .rodata; .local blob; blob: .incbin \\"data/blob\\"; .text");
        extern "C" __attribute__((visibility("hidden"))) const char blob[];
        int tens() { return blob[0]; }
        """
    project = write_files(tens_project(tmp_path), {"tens.cpp": code})
    for letter in "AB":
        write_files(project, {"data/blob": letter})
        assert "tens.cpp is not cached: its assembly reads a file" in build(project)
        assert evaluate(project, ANSWER) == str(ord(letter) + 2)
    assert "tens.cpp is not cached" in next(project.glob("build/archfit/*/build.log")).read_text()
    assert "demo._C is not cached: only GNU ld" in build(project, {"LDFLAGS": "-fuse-ld=gold"})


def test_a_warning_that_only_a_comment_silences_still_builds(tmp_path):
    code = """
        int tens(int n, int sum) {
          switch (n) {
            case 0: sum += 20;  // fall through
            case 1: sum += 20;
          }
          return sum;
        }
        int tens() { return tens(0, 0); }
        """
    project = tens_project(tmp_path, extra='cxx-flags = ["-Werror=implicit-fallthrough"]')
    build(write_files(project, {"tens.cpp": code}))
    assert evaluate(project, ANSWER) == "42"


def test_the_compiler_is_given_the_source_itself(tmp_path):
    """Preprocessed text would be converted from its character set a second time."""
    project = tens_project(tmp_path, extra='cxx-flags = ["-finput-charset=latin1"]')
    (project / "tens.cpp").write_bytes(b'int tens() { return sizeof("\xe9"); }')
    build(project)
    assert evaluate(project, ANSWER) == "5"


def test_files_that_flags_ask_for_are_kept(tmp_path):
    extra = 'cxx-flags = ["--coverage"]\nlink-flags = ["--coverage", "-Wl,-Map=out.map"]'
    build(project := tens_project(tmp_path, extra=extra))
    evaluate(project, ANSWER)
    (folder,) = project.glob("build/archfit/*")
    assert (folder / "out.map").is_file() and len(list(folder.rglob("tens.*.gc??"))) == 2


def test_a_version_script_counts(tmp_path):
    project = tens_project(tmp_path, extra='link-flags = ["-Xlinker", "--version-script=v.map"]')
    for hidden in ("none", "*answer*"):
        build(write_files(project, {"v.map": f"{{ local: {hidden}; }};"}))
        assert ("answer" in run("nm", "-Dj", binary_of(project))) == (hidden == "none")


def test_a_thin_archives_member_counts(tmp_path):
    project = tens_project(tmp_path, extra='link-flags = ["libtens.a"]')
    for tens in (40, 50):
        write_files(project, {"tens.cpp": "", "t.cpp": f"int tens() {{ return {tens}; }}"})
        run("sh", "-c", "g++ -fPIC -c t.cpp && ar rcsDT libtens.a t.o", cwd=project)
        build(project)
        assert evaluate(project, ANSWER) == str(tens + 2)


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
def test_no_compiler_outlives_its_build(tmp_path, stop):
    project, noted = tens_project(tmp_path / "p"), tmp_path / "noted"
    stall = f"sleep 600 & echo $$ $! $(pwd -P) > {noted}.new; mv {noted}.new {noted}; wait"
    building = start(*build_command(launcher=around(tmp_path, "tens.cpp", stall)), cwd=project)
    wait_until(noted.exists)
    *processes, view = noted.read_text().split()
    building.send_signal(stop)
    building.wait(20)
    wait_until(lambda: not any(map(is_alive, processes)) and not os.path.exists(view), 10)
    write_files(project, {"include/tens.h": "#define TENS 70\n"})
    build(project)
    assert evaluate(project, ANSWER) == "72"
    assert len(list(project.glob("build/archfit/*"))) == 1


def test_two_builds_in_one_checkout_share_nothing(tmp_path):
    project = tens_project(tmp_path / "p")
    both_started = "touch $T/$N; until [ -e $T/1 ] && [ -e $T/2 ]; do sleep 0.1; done"
    launcher = around(tmp_path, "ones.cpp", both_started)
    builds = [
        start(
            *build_command(launcher=launcher, ones=n, local_version=f"v{n}"),
            cwd=project,
            env={"N": str(n), "T": str(tmp_path)},
        )
        for n in (1, 2)
    ]
    assert [building.wait(90) for building in builds] == [0, 0]
    for n in (1, 2):
        with zipfile.ZipFile(next(project.glob(f"dist/*+v{n}-*.whl"))) as wheel:
            assert f"Version: 1.0+v{n}" in wheel.read(f"demo-1.0+v{n}.dist-info/METADATA").decode()
            wheel.extractall(tmp_path / f"site{n}")
        assert run(sys.executable, "-c", ANSWER, cwd=tmp_path / f"site{n}").strip() == f"4{n}"
    assert not list(project.glob("*.egg-info"))


def test_an_sdists_own_list_of_data_files_still_counts(tmp_path):
    listed = {"PKG-INFO": "", "demo/table.dat": "", "demo.egg-info/SOURCES.txt": "demo/table.dat"}
    build(project := answer_project(tmp_path, files=listed))
    with zipfile.ZipFile(wheel_of(project)) as wheel:
        assert "demo/table.dat" in wheel.namelist()
