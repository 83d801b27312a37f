"""What `archfit install` leaves to pip, and archfit's own projects on many nodes."""

import json
import shutil

import pytest

from support import fakes
from support.builds import compiled
from support.packages import Node, committed, pack, pure_wheel
from support.projects import answer_project, edit_project, write_files

ANSWER = "import demo; print(demo.ANSWER)"


@pytest.fixture
def index(tmp_path, wheelhouse):
    return shutil.copytree(wheelhouse, tmp_path / "index", ignore=shutil.ignore_patterns("plugin"))


@pytest.fixture
def node(tmp_path, index):
    return Node(tmp_path / "node", index)


def ordinary(root, requires=()):
    script = f"__import__('setuptools').setup(name={root.name!r}, install_requires={requires})"
    return write_files(root, {"setup.py": script, f"{root.name}.py": ""})


def test_a_requirements_file_with_every_kind_of_requirement(tmp_path, index):
    node = Node(tmp_path / "node", tmp_path / "nothing")
    pure_wheel(index, "ready", requires=["demo"])
    pack(answer_project(tmp_path / "demo"), index, "demo")
    repository = committed(ordinary(tmp_path / "cloned"))
    lines = (
        f"-f index  # relative\nready\ngit+file://{repository}\n-e {ordinary(tmp_path / 'mine')}"
    )
    write_files(tmp_path, {"all.txt": "-r some.txt\ntorch", "some.txt": lines})
    node.archfit("install", "-r", tmp_path / "all.txt", "-C", "ones=3")
    assert node.installed() == ["cloned", "demo", "mine", "ready"]
    assert node.evaluate(ANSWER) == "43"
    assert node.evaluate("import mine; print(mine.__file__)") == str(tmp_path / "mine" / "mine.py")


@pytest.mark.parametrize("name", ["torch", "triton", "nvidia_cublas"])
def test_the_installed_torch_stays_with_its_libraries(node, index, name):
    pure_wheel(index, name, "1.0")
    pure_wheel(index, "picky", requires=[f"{name}<2"])
    assert "which always stay" in node.archfit("install", "picky", status=2)
    assert node.installed() == []


def test_another_backend_sees_the_users_torch(node, tmp_path):
    table = '[build-system]\nrequires = ["torch"]\nbuild-backend = "own"\nbackend-path = ["."]'
    backend = """
        import importlib.util
        from setuptools.build_meta import *
        assert importlib.util.find_spec("torch")
        """
    files = {"pyproject.toml": f'{table}\n[project]\nname = "other"\nversion = "1"', "k.cu": ""}
    source = write_files(tmp_path / "other", {**files, "own.py": backend})
    printed = node.archfit("install", source, "--archs", "9.0")
    assert "compiles none of them" in printed
    assert node.installed() == ["other"]


def test_a_build_without_cuda_gives_way_to_named_targets(node, index, tmp_path):
    pack(answer_project(tmp_path / "demo"), index, "demo")
    node.archfit("install", "demo", "--cuda", "off")
    assert "but built" not in node.archfit("install", "demo", "--dry-run")
    printed = node.archfit("install", "demo", "--dry-run", "--archs", "9.0")
    assert "demo is installed, but built with cuda=off" in printed


@pytest.mark.slow
def test_a_wheel_file_is_a_named_package_whose_source_is_unknown(node, index, tmp_path):
    source = answer_project(tmp_path / "demo")
    for folder, options in (("old", ("--cuda", "off")), ("new one", ("-C", "ones=3"))):
        node.archfit("wheel", source, "-w", tmp_path / folder, *options)
    (old,), (new,) = ((tmp_path / folder).iterdir() for folder in ("old", "new one"))
    node.archfit("install", old)
    assert "demo is installed, but" in node.archfit("install", new, "--archs", "9.0")
    assert node.evaluate(ANSWER) == "43"
    node.archfit("install", old, "--reinstall")
    assert node.evaluate(ANSWER) != "43"


def test_check_says_that_an_origin_is_unknown_and_gives_each_its_own_command(node):
    record = {"targets": ["8.0"], "compiled_for": ["8.0"], "torch": None, "settings": {}}
    for name in ("filed", "indexed"):
        files = {"METADATA": f"Name: {name}\nVersion: 1", "archfit.json": json.dumps(record)}
        write_files(node.site / f"{name}-1.dist-info", files)
    origin = {"url": "file:///wheels/filed-1-py3-none-any.whl", "archive_info": {}}
    write_files(node.site / "filed-1.dist-info", {"direct_url.json": json.dumps(origin)})
    *_, why, own, _, others = node.archfit("check", "--archs", "9.0", status=1).splitlines()
    assert why.startswith("Where the source of filed came from is unknown")
    assert own.endswith("9.0 --reinstall filed==1") and others.endswith(
        "9.0 --reinstall indexed==1"
    )


def test_check_tells_two_builds_of_one_torch_apart(tmp_path):
    node = Node(tmp_path / "node", tmp_path, borrow=False)
    torch = {"version": "2.9.0a0", "cuda": "13.0", "cxx11_abi": True, "build": "nv25.09"}
    record = {"targets": [], "compiled_for": [], "torch": torch, "settings": {}}
    files = {"METADATA": "Name: demo\nVersion: 1", "archfit.json": json.dumps(record)}
    write_files(node.site / "demo-1.dist-info", files)
    fakes.install_torch(node.site, "2.9.0a0+nv25.09")
    node.archfit("check")
    fakes.install_torch(node.site, "2.9.0a0+nv25.10")
    assert "this is 2.9.0a0+nv25.10" in node.archfit("check", status=1)


def test_nodes_that_start_together_build_each_package_once(tmp_path, index):
    one, two = answer_project(tmp_path / "one"), answer_project(tmp_path / "two")
    edit_project(two, 'name = "demo"', 'name = "second"')
    nodes = [Node(tmp_path / f"node{i}", index) for i in range(3)]
    nodes[0].variables["CXX"] = "none"  # it starts first, and must wait
    orders = [(one, two), (two, one), (one, two)]
    store = ("--wheel-store", tmp_path / "store")
    running = [node.start(*order, *store) for node, order in zip(nodes, orders, strict=True)]
    printed = "".join(process.communicate(timeout=300)[0] for process in running)
    assert [process.returncode for process in running] == [0, 0, 0], printed
    assert printed.count("to the store") == 2 and printed.count("from the store") >= 2
    assert len(compiled(printed)) <= 6  # three sources in each package
    assert all(node.installed() == ["demo", "second"] for node in nodes)
    assert [path.suffix for path in tmp_path.glob("store/v2/*/*")] == [".zip", ".zip"]


@pytest.mark.slow
def test_the_store_sees_options_and_headers_outside_the_project(node, tmp_path):
    project = answer_project(tmp_path / "p", files={"first/tens.h": '#include "../../tens.h"'})
    write_files(tmp_path, {"tens.h": "#define TENS 40"})
    node.variables["ARCHFIT_WHEEL_STORE"] = str(tmp_path / "store")
    assert compiled(node.archfit("install", project))
    write_files(tmp_path, {"tens.h": "#define TENS 50"})
    assert "built from another first/../../tens.h" in node.archfit("install", project)
    assert node.evaluate(ANSWER) == "52"
    printed = node.archfit("install", project, env={"ARCHFIT_ONES": 1})
    assert "was built with another value of the option ones" in printed


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((), "no requirement is named"),
        (("x", "--arch", "9.0"), "did you mean '--archs'"),
        (("x", "--dryrun"), "did you mean '--dry-run'"),
        (("x", "--platform", "win32"), "cannot use --platform"),
        (("x", "--global-option=--cpp_ext"), "--config-settings=--build-option="),
        (("x", "--use-deprecated=legacy-resolver"), "cannot use --use-deprecated"),
        (("x", "-C", "archs"), "write it as -C KEY=VALUE"),
    ],
)
def test_mistakes(node, arguments, message):
    assert message in node.archfit("install", *arguments, status=2)
