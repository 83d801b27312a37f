"""What a setup.py may depend on without the store giving its old binary, and what a copy holds."""

import os
import sys
import zipfile

import pytest

from support.builds import compiled, script
from support.packages import BARE, Node, torch_package, valued_package
from support.projects import write_files
from support.shell import PLUGIN, archfit, run

SCRIPT = """
import pathlib, shutil, subprocess, sys
around = pathlib.Path(__file__).resolve().parent.parent
sys.path.append(str(around))
import helper
value = helper.VALUE + int(subprocess.check_output(["/bin/cat", around / "number"]))
value += 100 * bool(shutil.which("tool"))
"""


@pytest.fixture
def node(tmp_path):
    return Node(tmp_path / "node", tmp_path, ARCHFIT_WHEEL_STORE=str(tmp_path / "store"))


def test_the_script_runs_on_every_node_so_all_that_it_reads_counts(node, tmp_path):
    source = valued_package(tmp_path / "pkg", SCRIPT, "define_macros=[('VALUE', value)]")
    write_files(tmp_path, {"helper.py": "VALUE = 1", "number": "10"})
    node.variables["PATH"] = f"{tmp_path}:{os.environ['PATH']}"
    node.archfit("install", source)
    for answer, change in (
        (12, lambda: write_files(tmp_path, {"helper.py": "VALUE = 1 + 1"})),
        (22, lambda: write_files(tmp_path, {"number": "20"})),
        (122, lambda: script(tmp_path / "tool", "")),
    ):
        change()
        assert "another set of sources or flags" in node.archfit("install", source)
        assert node.answer("pkg") == answer
    write_files(source, {"pkg/__init__.py": "NEW = 1"})
    assert "from the store" in node.archfit("install", source, env=BARE | {"PATH": tmp_path})
    assert node.evaluate("import pkg; print(pkg.NEW)") == "1" and node.answer("pkg") == 122


@pytest.mark.slow
def test_a_library_that_is_replaced_or_absent(node, tmp_path):
    def release(number):
        folder = write_files(tmp_path / "fast", {"x.c": f"int x() {{ return {number}; }}"})
        name = f"libx.so.{number}"
        run(
            "sh",
            "-c",
            f"rm -f lib*; gcc -shared -Wl,-soname,{name} x.c -o {name}; ln -s {name} libx.so",
            cwd=folder,
        )

    before = f"found = ['x'] if os.path.exists('{tmp_path}/fast/libx.so') else []"
    keys = f"libraries=found, library_dirs=['{tmp_path}/fast'], "
    keys += "define_macros=[('VALUE', 'x()' if found else 0)]"
    source = valued_package(tmp_path / "pkg", before, keys, 'extern "C" int x();')
    node.variables["LD_LIBRARY_PATH"] = tmp_path / "fast"
    release(1)
    node.archfit("install", source)
    printed = node.archfit("install", source, env={"LD_LIBRARY_PATH": ""}, status=2)
    assert "a stored build does not load here" in printed and "needs libx.so.1" in printed
    release(2)
    printed = node.archfit("check", status=1)
    assert "needs libx.so.1, which cannot be found" in printed
    assert "built from another" in node.cure(printed)
    assert node.answer("pkg", env=node.variables) == 2
    (tmp_path / "fast/libx.so").unlink()
    assert compiled(node.archfit("install", source)) and node.answer("pkg") == 0


def test_without_a_compiler_only_what_the_store_can_vouch_for(node, tmp_path):
    """Neither package has an extension, but one runs the compiler and hides its failure."""
    compiling = "import subprocess; subprocess.run(['g++', '-xc', '-c', os.devnull])"
    plain, own = (
        torch_package(tmp_path / n, "", b) for n, b in (("plain", ""), ("own", compiling))
    )
    node.archfit("wheel", plain, own, "-w", tmp_path / "out")
    printed = node.archfit("install", "--dry-run", own, env=BARE, status=2)
    assert "its build runs g++ itself" in printed and "no C++ compiler" in printed
    node.archfit("install", plain, env=BARE)
    assert node.installed() == ["plain"]
    listed = archfit("store", "list", env=node.variables).splitlines()
    assert [line.split()[0] for line in listed[2:]] == ["own", "plain"]


def test_extensions_that_are_built_one_by_one_are_not_taken_for_each_other(node, tmp_path):
    before = """
class BuildExtension(BuildExtension):
    def build_extension(self, extension):
        super().build_extension(extension)
"""
    modules = ", ".join(f"CppExtension('{name}', ['m.cpp'])" for name in "ab")
    source = torch_package(tmp_path / "two", modules, before, files={"m.cpp": "int m;"})
    printed = node.archfit("install", source)
    assert "added b to the store" in printed and "a stored build" not in printed


def test_a_large_file_is_neither_copied_nor_read_and_all_data_is_installed(node, tmp_path):
    data = {"pkg/x.whl": "", "pkg/.tune_cache/h100.json": "", "pkg/__init__.py": ""}
    listing = "package_data={'pkg': ['x.whl', '.tune_cache/*.json']}"
    before = "assert os.path.islink('checkpoint')"
    source = torch_package(tmp_path / "pkg", "", before, listing, data, ["pkg"])
    with (source / "checkpoint").open("wb") as file:
        file.truncate(2 << 30)
    code = (  # `getrusage` would count the memory of the process that started it
        "import sys, archfit.cli as c; assert c.main(sys.argv[1:]) == 0;"
        "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    )
    arguments = ("wheel", source, "-w", tmp_path / "out", "--python", node.python)
    printed = run(
        sys.executable, "-c", code, *arguments, env={**node.variables, "PYTHONPATH": PLUGIN}
    )
    assert int(printed.splitlines()[-1]) < 1 << 20  # kilobytes
    with zipfile.ZipFile(next((tmp_path / "out").iterdir())) as wheel:
        assert set(data) <= set(wheel.namelist())
