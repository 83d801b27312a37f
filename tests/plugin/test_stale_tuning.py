"""Tests that a cached or locked tuning result is used only for the code that was measured."""

import json
import shutil

import pytest

import archfit
from archfit.config.lock import read_lock
from support import shell
from support.builds import build, evaluate
from support.projects import edit_project, extension, write_files, write_project
from support.tunables import on_fake_gpus

TABLE = """
[tool.archfit.tunables.double]
template = "double.cpp.j2"
inputs = "tuning:inputs"
reference = "tuning:reference"
cases = [{ size = 8 }]
checks = [{ size = 6 }]
spaces = [{ parameters = { kind = ["slow", "fast"] } }]
defaults = [{ params = { kind = "slow" } }]
"""
SOURCES = '{ path = "double.cpp.j2", for-each = "double" }'
# The fast candidate gets odd sizes wrong, and takes its factor from a header.
FILES = {
    "double.cpp.j2": """
        #include <cstdint>
        #include <unistd.h>
        {% set kind = candidates[0].params.kind %}
        {% if kind == "fast" %}
        #include <factor.h>
        {% endif %}
        extern "C" int {{ candidates[0].symbol }}(const int* in, int* out, int64_t size) {
        {% if kind == "fast" %}
          for (int i = 0; i < size / 2 * 2; ++i) out[i] = FACTOR * in[i];
        {% else %}
          usleep(5000);
          for (int i = 0; i < size; ++i) out[i] = 2 * in[i];
        {% endif %}
          return 0;
        }
        """,
    "tuning.py": """
        from array import array
        from runpy import run_path

        double = run_path("expected.py")["double"]

        def inputs(size):
            return {"x": array("i", range(1, size + 1)), "out": array("i", [0] * size), "n": size}

        def reference(x, out, n):
            return {"out": array("i", map(double, x))}
        """,
    "expected.py": "def double(value): return 2 * value",
    "demo/__init__.py": "from ._archfit import BUILD",
    "include/factor.h": "#define FACTOR 2",
}
RIGHT, WRONG = "#define FACTOR 2", "#define FACTOR 3"
LOCK = ("--lock", "archfit.lock")


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ARCHFIT_CACHE_DIR", str(tmp_path / "cache"))


@pytest.fixture
def project(tmp_path):
    table = 'package = "demo"' + TABLE + extension(SOURCES, 'include-dirs = ["first", "include"]')
    return write_project(tmp_path / "p", table, FILES)


@pytest.fixture
def locked(project):
    archfit.tune(project).write_lock(project / "archfit.lock")
    assert in_lock(project) == {"host": "fast"}
    return project


def shipped(project, env=None, **settings):
    build(project, env, **settings)
    code = "import demo; print(demo.BUILD['tuning']['double']['host']['choices'][0]['params'])"
    return evaluate(project, code).split("'")[3]


def in_lock(project, name="archfit.lock"):
    tables = read_lock(project / name).tuning["double"]
    return {key: table.choices[0].params["kind"] for key, table in tables.items()}


def test_a_header_outside_the_project_is_part_of_the_verdict(project, tmp_path):
    (project / "include/factor.h").unlink()
    env = {"CPATH": tmp_path / "outside"}
    assert shipped(project, env, tune="full") == "slow"  # the fast one does not compile
    for header, winner in ((RIGHT, "fast"), (WRONG, "slow")):
        write_files(tmp_path, {"outside/factor.h": header})
        assert shipped(project, env, tune="full") == winner


def test_an_earlier_rendering_hides_no_header(project):
    edit_project(project, SOURCES, f'{SOURCES}, "factor.h.j2"')
    write_files(project, {"factor.h.j2": RIGHT, "include/factor.h": WRONG})
    assert shipped(project, tune="full") == "fast"
    edit_project(project, ', "factor.h.j2"', "")
    assert shipped(project, tune="full") == "slow"


def test_a_winner_is_verified_with_the_flags_that_it_ships_with(project):
    other = extension(SOURCES, 'include-dirs = ["other"]').replace("demo._C", "demo._D")
    write_files(project, {"other/factor.h": WRONG})
    (project / "pyproject.toml").write_text((project / "pyproject.toml").read_text() + other)
    assert "fails as part of demo._D: kind=fast" in build(project, tune="full", status=2)


def test_candidates_share_no_static_variable(project):
    once = """
        inline int& calls() { static int count; return count; }
        extern "C" int {{ candidates[0].symbol }}(const int* in, int* out, long size) {
          static int own;
          for (int i = 0; i < size; ++i) out[i] = 2 * in[i];
          return ++own != ++calls();
        }
        """
    report = archfit.tune(write_files(project, {"double.cpp.j2": once}))
    assert {record["outcome"] for record in report.records()} == {"ok"}


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"include/factor.h": WRONG}, "include/factor.h changed"),
        ({"first/factor.h": WRONG}, "first/factor.h"),
        (("size = 6", "size = 7"), "kind=fast: wrong result"),
        (('"fast"] }', """'fast'] }, constraints = ["kind != 'fast'"]"""), "constraint"),
        ({"expected.py": "def double(value): return 2 * value + 0"}, None),
        (("size = 6", "size = 4"), None),
    ],
    ids=["edit", "shadow", "failed check", "constraint", "same reference", "passed check"],
)
def test_a_lock_is_held_to_today_and_tune_gets_out_of_a_stale_one(locked, change, reason):
    write_files(locked, change) if isinstance(change, dict) else edit_project(locked, *change)
    if reason:
        printed = build(locked, lock="archfit.lock", status=2)
        assert reason in printed.partition("double on host:")[2] and "archfit tune" in printed
        shell.archfit("lock", "--update", cwd=locked)
        assert in_lock(locked) == {"host": "fast"}  # nothing is lost
        shell.archfit("tune", *LOCK, cwd=locked)
    assert shipped(locked, lock="archfit.lock") == ("slow" if reason else "fast")


def test_a_file_that_the_reference_reads_is_part_of_the_verdict(locked):
    write_files(locked, {"expected.py": "def double(value): return 3 * value"})
    assert "wrong result" in build(locked, lock="archfit.lock", status=2)
    assert "every candidate of double failed" in shell.archfit("tune", cwd=locked, status=2)


def test_a_locked_winner_that_a_library_makes_wrong_never_ships(project):
    write_files(project, {"include/factor.h": "int factor();\n#define FACTOR factor()"})
    edit_project(project, "include-dirs", 'link-flags = ["libf.a"]\ninclude-dirs')
    for factor in (2, 3):
        write_files(project, {"f.cpp": f"int factor() {{ return {factor}; }}"})
        shell.run("sh", "-c", "g++ -fPIC -c f.cpp && ar rcsD libf.a f.o", cwd=project)
        if factor == 2:
            archfit.tune(project).write_lock(project / "archfit.lock")
    assert "kind=fast: wrong result" in build(project, lock="archfit.lock", status=2)
    assert shipped(project, lock="archfit.lock", tune="full") == "slow"


def test_a_failed_check_is_run_again(project):
    header = '#include <cstdlib>\n#define FACTOR (getenv("BROKEN") ? 0 : 2)'
    archfit.tune(write_files(project, {"include/factor.h": header})).write_lock(project / "l")
    assert "wrong result" in build(project, {"BROKEN": 1}, lock="l", status=2)
    assert shipped(project, lock="l") == "fast"


def test_a_format_1_lock_replays_and_is_checked(project):
    shutil.copy(shell.REPOSITORY / "tests/fixtures/format-1-host.lock", project / "archfit.lock")
    assert shipped(project, lock="archfit.lock") == "fast"
    assert "measured" not in shell.archfit("tune", *LOCK, "--out", "new", cwd=project).replace(
        "nothing was measured", ""
    )
    assert json.loads((project / "new").read_text())["format"] == 2
    edit_project(project, "size = 6", "size = 7")
    assert "wrong result" in build(project, lock="archfit.lock", status=2)


def test_a_format_2_lock_replays_in_another_checkout_with_other_line_ends(project):
    shutil.copy(shell.REPOSITORY / "tests/fixtures/format-2.lock", project / "archfit.lock")
    (project / "include/factor.h").write_bytes(b"\xef\xbb\xbf" + RIGHT.encode())
    (project / "tuning.py").write_bytes(
        (project / "tuning.py").read_bytes().replace(b"\n", b"\r\n")
    )
    assert "will check" not in shell.archfit("plan", *LOCK, cwd=project)
    assert shipped(project, lock="archfit.lock") == "fast"


@pytest.mark.parametrize("command", ["lock", "tune"])
def test_a_lock_that_the_project_names_can_be_made_and_remade(project, command):
    edit_project(project, 'package = "demo"', 'package = "demo"\nlock = "locks/ours.lock"')
    shell.archfit(command, cwd=project)
    (project / "locks/ours.lock").write_text((project / "locks/ours.lock").read_text()[:120])
    assert "is damaged" in shell.archfit(command, cwd=project, status=2)
    shell.archfit(command, "--force", cwd=project)
    assert shipped(project) == {"lock": "slow", "tune": "fast"}[command]


def test_tune_drops_a_tunable_that_is_gone(locked):
    edit_project(locked, "tunables.double", "tunables.twice")
    edit_project(locked, 'for-each = "double"', 'for-each = "twice"')
    assert "no longer tunes it" in shell.archfit("plan", *LOCK, cwd=locked, status=2)
    shell.archfit("tune", *LOCK, cwd=locked)
    assert list(read_lock(locked / "archfit.lock").tuning) == ["twice"]
    shell.archfit("tune", *LOCK, cwd=write_project(locked, ""))
    assert read_lock(locked / "archfit.lock").tuning == {}


@pytest.mark.slow
def test_an_edit_makes_only_the_targets_that_use_it_stale(project, fake_driver):
    def on(gpus, *arguments, **options):
        env = {**fake_driver, "FAKE_GPUS": gpus}
        return shell.archfit(*arguments, cwd=project, env=env, **options)

    edit_project(on_fake_gpus(project), '["slow", "fast"]', '["slow"]')
    template = project / "double.cu.j2"
    hopper_only = '#include "device_config.h"\n#if __CUDA_ARCH__ >= 900\n#include "tma.h"\n#endif'
    write_files(project, {template.name: hopper_only + template.read_text(), "include/tma.h": ""})
    on("A100:8.0", "tune", "--out", "a100")
    on("H100:9.0", "tune", "--out", "h100")
    on("", "lock", "--merge", "a100", "h100")
    write_files(project, {"include/tma.h": "// a comment"})
    on("", "plan", *LOCK, "--archs", "8.0")
    printed = on("", "plan", *LOCK, status=2)
    assert "double on 9.0: include/tma.h changed" in printed and "on 8.0" not in printed
    on("H100:9.0", "tune", *LOCK)
    on("", "plan", *LOCK)

    write_files(project, {"tuning.py": (project / "tuning.py").read_text() + "VERSION = 2"})
    on("", "plan", *LOCK)
    edit_project(project, "size = 6", "size = 4")
    assert "the check size=4 is new" in on("", "plan", *LOCK, status=2)
    assert "double on 9.0" in on("A100:8.0", "tune", *LOCK)
    assert "on 8.0" not in on("", "plan", *LOCK, status=2)
    on("H100:9.0", "tune", *LOCK)
    on("", "plan", *LOCK)
