"""`archfit check` judges the binaries that are there, and its command cures what it finds."""

import functools
import hashlib
import http.server
import shutil
import threading

import pytest

from support import fakes, machine_code
from support.packages import Node, committed, pack, pure_wheel, valued_package
from support.projects import stand_in_project, write_files
from support.shell import PLUGIN, REPOSITORY, TORCH, run

TOKEN = "t0ps3cr3t"
SWITCHED = "value = 1 + 10 * int(os.getenv('FP8', 0)) + 100 * ('--more' in sys.argv)"
BEFORE = f"""
import sys
os.environ.get("MY_TOKEN")
{SWITCHED}
sys.argv = [word for word in sys.argv if word != "--more"]
"""


def speedy(root, **more):
    return valued_package(root, BEFORE, "define_macros=[('VALUE', value)]", kernel=True, **more)


def targets_in(folder):
    (binary,) = folder.rglob("_C*.so")
    return machine_code.embedded(binary)


@pytest.fixture
def node(tmp_path):
    """Its usual index has a stranger's package of the same name and version."""
    pure_wheel(tmp_path / "public", "speedy")
    return Node(tmp_path / "node", tmp_path / "public")


def test_the_command_repeats_the_origin_the_variables_and_the_settings(node, tmp_path):
    pack(speedy(tmp_path / "speedy"), private := tmp_path / "private", "speedy")
    first = {"PIP_FIND_LINKS": private, "FP8": "1", "MY_TOKEN": TOKEN}
    node.archfit("install", "speedy", "-C", "--build-option=--more", "--archs", "8.0", env=first)
    assert not any(TOKEN in path.read_text() for path in node.site.glob("*.dist-info/*.json"))
    assert "may be another package's" in node.archfit(
        "install", "speedy", "-f", tmp_path, "--archs", "9.0", status=2
    )

    printed = node.archfit("check", "--archs", "9.0", status=1)
    assert "needs the variable MY_TOKEN" in printed
    assert "the variable MY_TOKEN" in node.cure(printed, status=2)
    sdist = private / "speedy-1.0.tar.gz"
    whole = sdist.read_bytes()
    sdist.write_bytes(whole + b"\0" * 512)
    assert "DO NOT MATCH THE HASHES" in node.cure(printed, {"MY_TOKEN": TOKEN}, status=2)
    sdist.write_bytes(whole)
    node.cure(printed, {"MY_TOKEN": TOKEN, "CXXFLAGS": "--no-such-flag"})
    assert node.answer("speedy") == 111 and targets_in(node.site) == {"sm_80", "sm_90"}
    assert "fits" in node.archfit("check", "--archs", "9.0")
    node.pip("uninstall", "-y", "speedy")
    assert node.installed() == []


@pytest.mark.slow
def test_a_rebuild_for_other_targets_reads_the_users_files_as_pip_does(node, tmp_path):
    pack(speedy(tmp_path / "speedy"), private := tmp_path / "private", "speedy")
    sdist = private / "speedy-1.0.tar.gz"
    checksum = hashlib.sha256(whole := sdist.read_bytes()).hexdigest()
    lock = f"""
        lock-version = "1.0"
        created-by = "test"
        [[packages]]
        name = "speedy"
        version = "1.0"
        sdist = {{ path = "{sdist}", hashes = {{ sha256 = "{checksum}" }} }}
        """
    pinned = f"-f private\nspeedy==1.0 --hash=sha256:{checksum}"
    write_files(tmp_path, {"r.txt": pinned, "pylock.toml": lock})
    node.variables["PIP_FIND_LINKS"] = private
    node.archfit("install", "-r", tmp_path / "r.txt", "--archs", "8.0")
    sdist.write_bytes(whole + b"\0" * 512)
    printed = node.archfit("install", "-r", tmp_path / "r.txt", "--archs", "9.0", status=2)
    assert "DO NOT MATCH THE HASHES" in printed and targets_in(node.site) == {"sm_80"}
    sdist.write_bytes(whole)
    node.archfit("install", "-r", tmp_path / "pylock.toml", "--archs", "9.0")
    assert targets_in(node.site) == {"sm_90"} and node.installed() == ["speedy"]


def test_a_ready_wheel_is_judged_before_it_is_installed(tmp_path):
    node, source = Node(tmp_path / "node", tmp_path / "index"), speedy(tmp_path / "speedy")
    node.archfit("wheel", source, "-w", tmp_path / "index", "--archs", "8.0")
    printed = node.archfit("install", "speedy", "--archs", "9.0", status=2)
    assert "does not fit: built for 8.0, not for 9.0" in printed and node.installed() == []
    assert "does not fit" in node.archfit(
        "install", "speedy", "--archs", "9.0", "--as-is", "speedy"
    )
    pack(source, tmp_path / "index", "speedy")
    node.cure(node.archfit("check", "--archs", "9.0", status=1))
    assert "sm_90" in targets_in(node.site) and "fits" in node.archfit("check", "--archs", "9.0")


def binary_wheel(index, name, version, library, requires=()):
    """Its module links to a library of that name, and to libc10."""
    folder = write_files(index.parent / f"{name}-{version}", {"empty.c": ""})
    for needed in (library, "libc10.so"):
        run("gcc", "-shared", "empty.c", f"-Wl,-soname,{needed}", "-o", needed, cwd=folder)
    run("gcc", "-shared", "-Wl,--no-as-needed", library, "libc10.so", "-o", "m.so", cwd=folder)
    pure_wheel(index, name, version, requires, {f"{name}_c.so": (folder / "m.so").read_bytes()})


def test_a_wheel_for_another_cuda_is_refused(tmp_path):
    binary_wheel(tmp_path / "index", "gptq", "1", "libcudart.so.11.0")
    node = Node(tmp_path / "node", tmp_path / "index")
    assert "needs libcudart.so.11.0" in node.archfit("install", "gptq", status=2)
    assert node.installed() == []


def test_a_wheel_for_an_old_torch_gives_way_to_the_release_for_this_one(tmp_path):
    for version, torch in (("1", "2.4.1"), ("2", TORCH), ("3", "2.99.0")):
        binary_wheel(tmp_path / "index", "vision", version, "libtorch.so", [f"torch=={torch}"])
    node = Node(tmp_path / "node", tmp_path / "index")
    node.pip("install", "--no-deps", "vision==1", env=node.variables)
    printed = node.archfit("check", status=1)
    assert "needs torch==2.4.1" in printed and "came from is unknown" in printed
    node.cure(printed)
    assert node.evaluate("import vision; print(vision.VERSION)") == "2"
    assert "fits" in node.archfit("check")


def test_indexes_that_differ_only_in_a_secret_part_are_two(node, tmp_path):
    feeds = ["3f2b8c1e77aa41d0", "9a8b7c6d11bb42e0"]
    source = speedy(tmp_path / "speedy")
    for feed in feeds:
        pack(source, tmp_path / feed, "speedy")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        first, second = (f"http://127.0.0.1:{server.server_port}/{feed}/" for feed in feeds)
        node.variables |= {"PIP_FIND_LINKS": first, "no_proxy": "127.0.0.1"}
        node.archfit("install", "speedy", "-C", "--build-option=--more", "--archs", "8.0")
        again = ("install", "speedy", "--archs", "9.0", "--dry-run")
        refused = node.archfit(*again, env={"PIP_FIND_LINKS": second}, status=2)
        allowed = node.archfit(*again)
        server.shutdown()
    assert "may be another package's" in refused and "built with -C --build-option" in allowed
    assert "/${TOKEN_127_0_0_1}/" in node.archfit("check", "--archs", "9.0", status=1)


@pytest.mark.slow
def test_a_rebuild_keeps_to_its_place_its_package_and_its_unset_variables(node, tmp_path):
    before = "value = 1 + int(os.getenv('with_fp8'.upper(), 0))"
    keys = "define_macros=[('VALUE', value)]"
    source = valued_package(tmp_path / "speedy", before, keys)
    node.archfit("install", source)
    printed = node.archfit("install", "--rebuild", "speedy", env={"WITH_FP8": "1"})
    assert node.answer("speedy") == 1 and "ignoring today's WITH_FP8" in printed

    other = Node(tmp_path / "other", tmp_path / "public", PYTHONPATH=f"{PLUGIN}:{node.site}")
    refused = other.archfit("install", "--rebuild", "speedy", status=2)
    assert "cannot replace it alone" in refused and other.installed() == []

    script = source / "setup.py"
    script.write_text(script.read_text().replace("name='speedy'", "name='other'"))
    assert "holds another package" in node.archfit("install", "--rebuild", "speedy", status=2)
    shutil.rmtree(source)
    assert "it is gone" in node.archfit("install", "--rebuild", "speedy", status=2)


def test_damaged_files_are_not_taken_to_fit(node, tmp_path):
    pure_wheel(tmp_path / "public", "broken", files={"broken_c.abi3.so": ""})
    node.pip("install", "broken", env=node.variables)
    write_files(node.site, {"broken-1.0.dist-info/direct_url.json": '{"url": "fi'})
    printed = node.archfit("check")
    assert "Not known" in printed and "broken_c.abi3.so is missing or damaged" in printed


@pytest.mark.slow
def test_a_git_origin_with_a_space_is_rebuilt(node, tmp_path):
    source = committed(speedy(tmp_path / "my repositories" / "speedy"))
    node.archfit("install", f"git+{source.as_uri()}", "--archs", "8.0")
    node.cure(node.archfit("check", "--archs", "9.0", status=1))
    assert "sm_90" in targets_in(node.site)


def test_a_checkouts_binary_is_what_counts(node, tmp_path):
    """The package has no __init__.py, and lists no packages."""
    source = speedy(tmp_path / "speedy", files={"speedy/__init__.py": None}, packages=[])
    node.archfit("install", "-e", source, "--archs", "8.0")
    assert node.answer("speedy") == 1 and "fits" in node.archfit("check", "--archs", "8.0")
    Node(tmp_path / "other", tmp_path).archfit("install", "-e", source, "--archs", "9.0")
    assert "built for 9.0, not for 8.0" in node.archfit("check", "--archs", "8.0", status=1)
    for path in node.site.glob("*.dist-info/archfit*.json"):  # as after a plain pip install -e
        path.unlink()
    printed = node.archfit("check", "--archs", "8.0", status=1)
    assert "variables that speedy was built with are unknown" in printed
    node.cure(printed)
    assert "fits" in node.archfit("check", "--archs", "8.0")


def test_what_cannot_be_judged_is_not_said_to_fit(node, tmp_path):
    info = {"METADATA": "Name: other\nVersion: 2", "RECORD": "other.so,,"}
    write_files(node.site / "other-2.dist-info", info)
    code = "namespace c10 { void UpdateLoggingLevelsFromFlags(); }"
    write_files(tmp_path, {"a.cpp": code + "void f() { c10::UpdateLoggingLevelsFromFlags(); }"})
    torch = node.evaluate("import importlib.util as u; print(u.find_spec('torch').origin[:-11])")
    run(
        "g++",
        "-shared",
        "-fPIC",
        "a.cpp",
        f"-L{torch}lib",
        "-lc10",
        "-o",
        node.site / "other.so",
        cwd=tmp_path,
    )
    printed = node.archfit("check")
    assert "Not known:" in printed and "which torch" in printed and "fits" not in printed


def test_a_record_of_the_first_release_is_read(tmp_path):
    node = Node(tmp_path / "node", tmp_path, borrow=False)
    fakes.install_torch(node.site, "2.14.1+cu130")  # the torch that the record names
    info = write_files(
        node.site / "old-1.dist-info", {"METADATA": "Name: old\nVersion: 1", "RECORD": ""}
    )
    shutil.copy(REPOSITORY / "tests/fixtures/archfit-record-1.json", info / "archfit.json")
    assert "fits" in node.archfit("check", "--archs", "8.6")
    printed = node.archfit("check", "--archs", "9.0", status=1)
    assert (
        "built for 8.0, not for 9.0" in printed and "--archs 8.0,9.0 --reinstall old==1" in printed
    )


def test_a_project_that_pins_its_torch_is_built_again_for_the_next(tmp_path, wheelhouse):
    node = Node(tmp_path / "node", f"{wheelhouse} {tmp_path}/index", borrow=False)
    pack(stand_in_project(tmp_path / "demo"), tmp_path / "index", "demo")
    for version in ("2.9.0", "2.10.0"):
        fakes.install_torch(node.site, f"{version}+cpu", None)
        node.archfit("install", "demo")
        assert node.evaluate("import demo; print(demo.BUILD['torch']['version'])") == version


def test_a_wheel_may_bring_its_torch_along(tmp_path):
    fakes.publish_torch(index := tmp_path / "index", "2.14.1")
    record = (REPOSITORY / "tests/fixtures/archfit-record-1.json").read_text()
    pure_wheel(index, "ready", "1", ["torch"], {"ready-1.dist-info/archfit.json": record})
    node = Node(tmp_path / "node", index, borrow=False)
    node.archfit("install", "ready")
    assert node.installed() == ["ready", "torch"]


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    """A library for each of two GPUs."""
    root = write_files(tmp_path_factory.mktemp("libraries"), {"k.cu": "__global__ void k() {}"})
    for gpu in ("80", "90"):
        code = f"-gencode=arch=compute_{gpu},code=sm_{gpu}"
        run(machine_code.TOOLS / "nvcc", code, "-Xcompiler=-fPIC", "-c", "k.cu", cwd=root)
        run("g++", "-shared", "k.o", "-o", f"{gpu}.so", cwd=root)
    return {path.name: path.read_bytes() for path in root.glob("*.so")}


def test_no_name_is_exempt_and_one_fitting_binary_does_not_speak_for_all(node, tmp_path, libraries):
    pure_wheel(tmp_path / "public", "triton_ops", files={"80.so": libraries["80.so"]})
    assert "not for 9.0" in node.archfit("install", "triton_ops", "--archs", "9.0", status=2)
    pure_wheel(tmp_path / "public", "mixed", files=libraries)
    node.archfit("install", "mixed", "--archs", "9.0")
    printed = node.archfit("check", "--archs", "9.0")
    assert "Not known:" in printed and "80.so is built for 8.0, not for 9.0" in printed


def test_a_source_that_ships_an_unfit_binary_is_not_installed(node, tmp_path, libraries):
    script = (
        "__import__('setuptools').setup(name='ships', packages=['p'], package_data={'': ['*.so']})"
    )
    source = write_files(tmp_path / "ships", {"setup.py": script, "p/__init__.py": ""})
    (source / "p/80.so").write_bytes(libraries["80.so"])
    printed = node.archfit("install", source, "--no-build-isolation", "--archs", "9.0", status=2)
    assert "not for 9.0, although it was just built" in printed and node.installed() == []


def test_damage_is_reported(node, libraries):
    files = {"METADATA": "Name: old\nVersion: 1", "RECORD": "old.so,,", "archfit-install.json": "{"}
    info = write_files(node.site / "old-1.dist-info", files)
    shutil.copy(REPOSITORY / "tests/fixtures/archfit-record-1.json", info / "archfit.json")
    assert "old.so is missing or damaged" in node.archfit("check", status=1)
    (node.site / "old.so").write_bytes(libraries["80.so"][:3000])
    assert "old.so is missing or damaged" in node.archfit("check", status=1)
    (node.site / "old.so").write_bytes(libraries["80.so"])
    (info / "archfit.json").write_text("{")
    assert "not for 9.0" in node.archfit("check", "--archs", "9.0", status=1)
