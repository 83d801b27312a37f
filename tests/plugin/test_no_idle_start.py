"""A build does not wait for what it can start early or put off, and loses no check by that."""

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


def with_kernel(tmp_path):
    return valued_package(tmp_path / "demo", keys=VALUE, kernel=True)


def test_an_nvcc_without_the_internal_option_builds_without_it(node, tmp_path):
    refusal = 'case "$*" in *orig_src_path_name*) echo "invalid option" >&2; exit 1 ;; esac'
    launcher = script(tmp_path / "older", f'{refusal}\nexec "$@"')
    printed = node.archfit("install", with_kernel(tmp_path), env={"ARCHFIT_LAUNCHER": launcher})
    assert "wheels from two checkouts will differ" in printed and node.answer("demo") == 1


def test_a_broken_nvcc_flag_is_blamed_on_its_variable(node, tmp_path):
    env = {"NVCC_APPEND_FLAGS": "--no-such-flag"}
    printed = node.archfit("install", with_kernel(tmp_path), env=env, status=2)
    assert "check NVCC_APPEND_FLAGS='--no-such-flag'" in printed


def test_a_broken_linker_stops_the_build_before_any_compile(node, tmp_path):
    env = {"LDFLAGS": "-Wl,--no-such-flag"}
    printed = node.archfit("install", with_kernel(tmp_path), env=env, status=2)
    assert "check LDFLAGS='-Wl,--no-such-flag'" in printed and not compiled(printed)
