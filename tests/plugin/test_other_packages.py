"""`archfit install` on packages that were written for torch's own builder."""

import importlib.util
import json
import os
import re
import shlex
import shutil
import sys
import zipfile
from pathlib import Path

import pytest

from archfit.check.binaries import device_targets
from archfit.config.flags import header_folders
from archfit.gpu.targets import Target
from support import fakes, machine_code
from support.builds import compiled
from support.packages import BARE, HABITS, Node, committed, pack, pure_wheel, torch_package
from support.projects import answer_project, write_files
from support.shell import PLUGIN, TORCH, archfit, run

ANSWER = "import habits._C as c; print(c.ANSWER)"
KERNEL = '__global__ void k() {}\nextern "C" void* PyInit_k() { return nullptr; }'


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packages") / "index"
    pack(HABITS, folder, "habits")
    pure_wheel(folder, "habits_tool", "3")
    return folder


@pytest.fixture
def node(tmp_path, index):
    return Node(tmp_path / "node", index)


@pytest.fixture(scope="module")
def first(tmp_path_factory, index):
    """The node that builds, with no GPU."""
    root = tmp_path_factory.mktemp("first")
    made = Node(root / "node", index, whole_torch=True)
    made.store, made.builds = root / "store", root / "builds"
    plugin = {
        "METADATA": "Name: meddler\nVersion: 1",
        "entry_points.txt": "[egg_info.writers]\nmeddled.txt = no_such_module:write",
    }
    write_files(made.site / "meddler-1.dist-info", plugin)
    archfit(
        "lock", "--no-project", "--archs", "9.0", cwd=root, env={"ARCHFIT_LOCK": "archfit.lock"}
    )
    made.lock = root / "archfit.lock"
    settings = ("--lock", made.lock, "--wheel-store", made.store, "--build-dir", made.builds)
    made.printed = made.archfit("install", "habits", *settings)
    return made


@pytest.fixture
def bare(tmp_path, first):
    """The variables of a node that has the store, and no compiler."""
    shutil.copytree(first.store, tmp_path / "store")
    return {**BARE, "ARCHFIT_WHEEL_STORE": tmp_path / "store", "ARCHFIT_ARCHS": "9.0"}


def test_the_script_sees_the_planned_machine_and_its_own_steps_run(first):
    assert first.evaluate(ANSWER) == "42"
    assert first.evaluate("from habits import seen, after; print(seen.SEEN)") == str(
        {"cuda": True, "capability": (9, 0), "nvcc on PATH": True, "release": True, "tool": "3"}
    )
    # Neither its build tool nor the torch that it asks for. The user's plugin never ran.
    assert first.installed() == ["habits", "meddler"]
    assert "asks to be built with torch<2.8,>=2.7; using the installed" in first.printed
    assert "raised to C++20" in first.printed and "skipping Download.run" in first.printed


def test_only_the_needed_gencode_stays_with_its_suffix(first):
    binary = first.site / "habits" / "_C.so"
    assert machine_code.embedded(binary) == {"sm_90a"}
    assert device_targets(binary) == {Target(9, 0, "a")}


def _comparable(words, root):
    """The flags in their order, less those that the manual lists as archfit's to decide."""
    for folder in header_folders(words):
        real = os.path.realpath(root / folder)
        name = re.sub(r".*/habits[^/]*/", "", real) if "/habits" in real else real
        words = [f"-I{name}" if word == f"-I{folder}" else word for word in words]
    text = " ".join(shlex.quote(word.strip("'")) for word in words[1:])
    decided = (
        r"-std=\S+|-g|-gencode[ =]\S+|--threads \d|-I\S*(environment|node)/include"
        rf"|-I{re.escape(os.path.realpath(sys.prefix))}/include"
        r"|-(o|MF|isystem|ccbin|Xcudafe|-dependency-output) \S+|-MM?D|--generate-dependencies\S+"
        r"|-c|\S+\.(cu|cpp|c)"
        r"|--keep\S*|--frandom-seed=\d+|\S*-fno-canonical-system-headers"
    )
    return list(dict.fromkeys(shlex.split(re.sub(rf"(?<!\S)({decided})(?!\S)", "", text))))


def test_the_command_lines_are_those_of_torchs_builder(first, tmp_path):
    (listing,) = first.builds.rglob("compile_commands.json")
    ours = {Path(entry["file"]).name: entry for entry in json.loads(listing.read_text())}
    source = Path(shutil.copytree(HABITS, tmp_path / "habits"))
    lister = f"{Path(sys.executable).with_name('ninja')} -t compdb > $LOG.$$"
    tools = {"habits_tool.py": "VERSION = 3", "ninja": f"#!/bin/sh\n{lister} || true"}
    (write_files(tmp_path / "tools", tools) / "ninja").chmod(0o755)
    without_gpu_or_linker = (
        "import runpy, setuptools, torch, distutils.ccompiler as c;"
        "torch.cuda.get_device_capability = c.CCompiler.link_shared_object = lambda *a, **k: 0;"
        "runpy.run_path('setup.py')"
    )
    run(
        *(sys.executable, "-c", without_gpu_or_linker, "build"),
        cwd=source,
        env={
            "CUDA_HOME": Path(ours["kernel.cu"]["arguments"][0]).parents[1],
            "TORCH_CUDA_ARCH_LIST": "9.0",
            "PATH": f"{tmp_path}/tools:{os.environ['PATH']}",
            "PYTHONPATH": tmp_path / "tools",
            "LOG": tmp_path / "commands",
        },
    )
    entries = (
        entry
        for log in tmp_path.glob("commands.*")
        for entry in json.loads(log.read_text() or "[]")
    )
    theirs = {Path(entry["file"]).name: shlex.split(entry["command"]) for entry in entries}
    assert len(ours) == 5
    for name, entry in ours.items():
        mine = _comparable(entry["arguments"], Path(entry["directory"]))
        assert (
            mine == _comparable(theirs[name], source) and "-DTORCH_API_INCLUDE_EXTENSION_H" in mine
        )


def test_a_second_node_needs_no_compiler_and_takes_its_gpu_from_the_driver(node, bare, fake_driver):
    gpu = {**fake_driver, "FAKE_GPUS": "H100:9.0", "ARCHFIT_ARCHS": "", "UNREAD": "1"}
    printed = node.archfit("install", "habits", env=bare | gpu)
    assert "from the store" in printed and "plan for" not in printed
    assert node.evaluate(ANSWER) == "42"


@pytest.mark.slow
def test_a_wheel_that_something_else_shaped_is_not_reused(node, bare):
    """Side by side, since each waits for a node with a compiler."""
    changes = {
        "was built with another set of sources or flags for habits._C": {"HABITS_VALUE": "8"},
        "is for targets 9.0, and this node has 8.0": {"ARCHFIT_ARCHS": "8.0"},
    }
    running = {why: node.start("habits", env=bare | change) for why, change in changes.items()}
    for reason, process in running.items():
        printed = process.communicate(timeout=300)[0]
        assert f"a stored build {reason}" in printed and "waiting for another node" in printed
        assert process.returncode == 2
    assert node.installed() == []


@pytest.mark.slow
def test_a_git_url_is_rebuilt_for_other_targets_with_the_options_of_its_line(node, index, tmp_path):
    before = """
import sys, torch
kernels = [CUDAExtension('k', ['k.cu'])] if '--kernels' in sys.argv else []
sys.argv = [word for word in sys.argv if word != '--kernels']
class BuildExtension(BuildExtension):
    def build_extensions(self):
        self.compiler.linker_so.append('-Wl,-rpath,/added')
        super().build_extensions()
"""
    source = torch_package(tmp_path / "cloned", "*kernels", before, files={"k.cu": KERNEL})
    line = f"git+file://{committed(source)} --config-settings=--build-option=--kernels"
    write_files(tmp_path, {"list.txt": line})
    printed = node.archfit("install", "-r", tmp_path / "list.txt", "--archs", "9.0")
    assert "compiles none" not in printed
    pure_wheel(index, "dependent", requires=["cloned"])
    printed = node.archfit("install", "dependent", "--archs", "8.0")
    assert "warning: cloned does not fit: built for 9.0, not for 8.0" in printed
    node.archfit("install", "-r", tmp_path / "list.txt", "--archs", "8.0")
    (binary,) = node.site.glob("k.*.so")
    assert machine_code.embedded(binary) == {"sm_80"} and b"/added" in binary.read_bytes()


def test_a_lock_holds_every_kind_of_package_to_its_torch(node, first, wheelhouse, tmp_path):
    (tmp_path / "old.lock").write_text(first.lock.read_text().replace(TORCH, "2.11.0"))
    for source in ("habits", answer_project(tmp_path / "demo")):
        arguments = (source, "-f", wheelhouse, "--lock", tmp_path / "old.lock")
        printed = node.archfit("install", *arguments, status=2)
        assert re.search(rf"torch: 2.11.0 .* in the lock, {TORCH} .* here", printed)
    archfit(*shlex.split(printed.rpartition(": archfit ")[2]), cwd=tmp_path)
    assert (tmp_path / "old.lock").read_text() == first.lock.read_text()


def test_only_a_wheel_that_is_kept_is_compressed(node, bare, tmp_path):
    node.archfit("wheel", "habits", "-w", tmp_path / "out", env=bare)
    with zipfile.ZipFile(*(tmp_path / "out").iterdir()) as wheel:
        members = wheel.infolist()
    assert {member.compress_type for member in members} == {zipfile.ZIP_DEFLATED}
    size = re.search(r"habits.* size=(\d+)", node.archfit("install", "habits", env=bare))
    assert int(size[1]) > sum(member.file_size for member in members)


@pytest.mark.slow
def test_a_damaged_wheel_is_built_again_to_the_same_bytes(node, bare, tmp_path):
    node.archfit("wheel", "habits", "-w", tmp_path / "first", env=bare)
    (stored,), (wheel,) = (tmp_path / "store").rglob("*.zip"), (tmp_path / "first").iterdir()
    damaged = bytearray(stored.read_bytes())
    damaged[len(damaged) // 2] ^= 1
    stored.write_bytes(damaged)
    source = Path(shutil.copytree(HABITS, tmp_path / "a checkout"))
    write_files(source, {"PKG-INFO": "Name: habits\nVersion: 1.0\n"})
    before = sorted(source.rglob("*"))
    variables = {k: bare[k] for k in bare.keys() - BARE} | {"ARCHFIT_CACHE_DIR": tmp_path / "empty"}
    printed = node.archfit("wheel", source, "-w", tmp_path / "out", env=variables)
    assert "a stored build is damaged" in printed and len(compiled(printed)) == 5
    assert damaged not in [path.read_bytes() for path in stored.parent.iterdir()]
    assert wheel.read_bytes() == (tmp_path / "out" / wheel.name).read_bytes()
    assert sorted(source.rglob("*")) == before and node.installed() == []


@pytest.mark.slow
def test_check_gives_the_command_that_rebuilds_for_a_new_gpu(node, bare, fake_driver):
    node.archfit("install", "habits", env=bare)
    assert "fits" in node.archfit("check", env={**fake_driver, "FAKE_GPUS": "H100:9.0"})
    assert "not for 8.0" in node.archfit("check", env={"ARCHFIT_ARCHS": "8.0"}, status=1)
    moved = {**fake_driver, "FAKE_GPUS": "RTX 5090:12.0"}
    printed = node.archfit("check", env=moved, status=1)
    assert re.search(r"habits +1.0 +built for 9.0a, not for 12.0", printed)
    command = shlex.split(printed.splitlines()[-1])
    assert command[-4:] == ["--archs", "9.0,12.0", "--rebuild", "habits"]
    assert "its flags name no code for 12.0" in run(
        *command, env={**node.variables, **moved, "PYTHONPATH": PLUGIN}
    )
    assert machine_code.embedded(node.site / "habits" / "_C.so") == {"sm_90a", "sm_120"}
    assert "fits" in node.archfit("check", env=moved)

    fakes.install_torch(node.site, "2.99.0+cu130")
    assert f"built for torch {TORCH}" in node.archfit("check", env=moved, status=1)


def test_check_reads_binaries_that_archfit_did_not_build(node, fake_driver, tmp_path):
    info = {"METADATA": "Name: other\nVersion: 2", "RECORD": "other.so,,"}
    write_files(node.site / "other-2.dist-info", info)
    files = {"k.cu": "__global__ void k() {}", "old.cpp": "namespace c10 { void gone(); }"}
    files["old.cpp"] += "void call() { c10::gone(); }"
    write_files(tmp_path, files)
    run(machine_code.TOOLS / "nvcc", "-arch=sm_86", "-Xcompiler=-fPIC", "-c", "k.cu", cwd=tmp_path)
    torch = Path(importlib.util.find_spec("torch").origin).parent
    link = ("g++", "-shared", "-fPIC", f"-L{torch}/lib", "-Wl,--no-as-needed", "-lc10")
    run(*link, "k.o", "-o", node.site / "other.so", cwd=tmp_path)
    assert "fits" in node.archfit("check", "--archs", "8.9,12.0")
    printed = node.archfit("check", env={**fake_driver, "FAKE_GPUS": "A100:8.0"}, status=1)
    assert (
        "built for 8.6+PTX, not for 8.0" in printed
        and "--archs 8.0 --reinstall other==2" in printed
    )
    run(*link, "old.cpp", "-o", node.site / "other.so", cwd=tmp_path)
    write_files(node.site / "other-2.dist-info", {"WHEEL": "Tag: cp311-abi3-manylinux1_x86_64"})
    printed = node.archfit("check", status=1)
    assert "needs _ZN3c104goneEv" in printed and printed.endswith(" other==2\n")
    printed = node.archfit("install", "other==2", status=2)
    assert "other is installed, but needs" in printed and "may be another package's" in printed


def test_a_failed_build_leaves_the_environment_as_it_was(node, index, tmp_path):
    """Its override of build_extension runs, and may change what is compiled."""
    before = """
class BuildExtension(BuildExtension):
    def build_extension(self, extension):
        extension.extra_compile_args.append("-DLATE")
        super().build_extension(extension)
"""
    files = {"a.cpp": '#ifdef LATE\n#include "../sibling.h"\n#endif'}
    source = torch_package(tmp_path / "broken", "CppExtension('a', ['a.cpp'])", before, files=files)
    write_files(tmp_path, {"sibling.h": "#error it is broken"})
    printed = node.archfit("install", "habits-tool", source, status=2)
    assert re.search(r"cannot build broken: a.cpp failed:\n.*it is broken", printed)
    log = Path(re.search(r"full log: (.+)", printed)[1])
    assert "-DLATE" in log.read_text() and node.installed() == []
    shutil.rmtree(log.parent)


def test_what_cannot_be_built_is_named_before_anything_is(node, tmp_path):
    modules, before = "CUDAExtension('k', ['k.cu'])", "os.environ['TORCH_CUDA_ARCH_LIST'] = '9.0a'"
    source = torch_package(tmp_path / "odd", modules, before, files={"k.cu": ""})
    printed = node.archfit("install", "habits-tool", source, "--archs", "8.0", status=2)
    assert "cannot build odd: its kernels are written for 9.0a, not for 8.0" in printed
    assert "Building wheel" not in printed and node.installed() == []


def test_a_binary_that_would_not_load_is_not_installed(node, tmp_path):
    """torch supplies OpenMP to everyone, but not this other symbol."""
    code = """extern "C" int omp_get_thread_num(), absent();
        int f() { return omp_get_thread_num() + absent(); }"""
    source = torch_package(tmp_path / "pkg", "CppExtension('m', ['m.cpp'])", files={"m.cpp": code})
    printed = node.archfit("install", source, status=2)
    assert "needs the symbol absent" in printed and node.installed() == []


def test_a_script_that_hangs_is_stopped(node, tmp_path):
    source = torch_package(tmp_path / "slow", "", "import time; time.sleep(600)")
    printed = node.archfit("install", source, "--script-timeout", "1", status=2)
    assert "did not finish within 1 s" in printed
    shutil.rmtree(Path(re.search(r"full log: (.+)", printed)[1]).parent)
