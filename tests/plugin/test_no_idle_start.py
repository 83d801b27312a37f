"""A build does not wait for what it can start early or put off, and loses no check by that."""

import re
from pathlib import Path

import pytest

from support.builds import compiled, script
from support.packages import Node, valued_package

# Each run of the script notes when its process began, and the time now, in the kernel's ticks.
NOTES_ITS_START = """
import sysconfig
began = open("/proc/self/stat").read().rpartition(") ")[2].split()[19]
now = float(open("/proc/uptime").read().split()[0]) * os.sysconf("SC_CLK_TCK")
print(began, int(now), file=open(os.environ["NOTES"], "a"), flush=True)
"""
# A .pth file counts only in a process that starts after it is there.
CHANGES_ITS_ENVIRONMENT = """
path = os.path.join(sysconfig.get_path("purelib"), "late.pth")
open(path, "w").write("import os; os.environ['VALUE'] = '7'")
"""
VALUE = "define_macros=[('VALUE', os.environ.get('VALUE', '1'))]"


@pytest.fixture
def node(tmp_path):
    return Node(tmp_path / "node", tmp_path, ARCHFIT_ARCHS="9.0", TMPDIR=str(tmp_path))


@pytest.mark.parametrize(
    ("jobs", "more", "is_early", "answer"),
    [(2, "", True, 1), (1, "", False, 1), (2, CHANGES_ITS_ENVIRONMENT, False, 7)],
    ids=["idle cores", "one job", "a changed environment"],
)
def test_the_scripts_second_run_may_start_early(node, tmp_path, jobs, more, is_early, answer):
    source, notes = valued_package(tmp_path / "demo", NOTES_ITS_START + more, VALUE), tmp_path / "n"
    node.archfit("install", source, "--jobs", str(jobs), env={"NOTES": str(notes)})
    _, first_ran, second_began, _ = map(int, notes.read_text().split())
    assert (second_began < first_ran) == is_early
    assert node.answer("demo") == answer


def at_start_of(node, program, code):
    """Has each of the node's Python processes run this code, if its command names the program."""
    line = f"import os, sys, time; {program!r} in ' '.join(sys.orig_argv) and exec({code!r})\n"
    (node.site / f"zz_{program}.pth").write_text(line)


def test_a_load_check_that_is_killed_as_it_waits_starts_again(node, tmp_path):
    starts = tmp_path / "starts"
    dies_once = f"n = open({str(starts)!r}, 'ab', 0); n.write(b'x'); n.tell() > 1 or os._exit(9)"
    at_start_of(node, "load_child", dies_once)
    source = valued_package(tmp_path / "demo", keys=VALUE)
    printed = node.archfit("install", source, "--jobs", "2")
    assert starts.read_text().startswith("xx") and "cannot import torch" not in printed


def test_a_torch_that_cannot_be_imported_is_reported_once(node, tmp_path):
    breaks_torch = "sys.modules['torch'] = None; 'early_hooks' in sys.orig_argv or time.sleep(1)"
    at_start_of(node, "child", breaks_torch)
    source = valued_package(tmp_path / "demo", keys=VALUE)
    printed = node.archfit("install", source, "--jobs", "2", status=2)
    log = Path(re.search(r"full log: (\S+)", printed)[1])
    assert log.read_text().count("Traceback") == 1


def with_kernel(tmp_path):
    return valued_package(tmp_path / "demo", keys=VALUE, kernel=True)


def test_an_nvcc_without_the_internal_option_builds_without_it(node, tmp_path):
    refusal = 'case "$*" in *orig_src_path_name*) echo "invalid option" >&2; exit 1 ;; esac'
    launcher = script(tmp_path / "older", f'{refusal}\nexec "$@"')
    printed = node.archfit("install", with_kernel(tmp_path), env={"ARCHFIT_LAUNCHER": launcher})
    assert "wheels from two checkouts will differ" in printed and node.answer("demo") == 1


@pytest.mark.parametrize("flags", ["--no-such-flag", "-x c++"])
def test_a_broken_nvcc_flag_is_blamed_on_its_variable(node, tmp_path, flags):
    env = {"NVCC_APPEND_FLAGS": flags}
    printed = node.archfit("install", with_kernel(tmp_path), env=env, status=2)
    assert f"check NVCC_APPEND_FLAGS='{flags}'" in printed


def test_a_broken_linker_stops_the_build_before_any_compile(node, tmp_path):
    env = {"LDFLAGS": "-Wl,--no-such-flag"}
    printed = node.archfit("install", with_kernel(tmp_path), env=env, status=2)
    assert "check LDFLAGS='-Wl,--no-such-flag'" in printed and not compiled(printed)
