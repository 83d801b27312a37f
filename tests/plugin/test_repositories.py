"""Installing a repository as it is: patches, variables, conda's and uv's files, and the order."""

import hashlib
import json
import sys

import pytest

from support.packages import Node, committed, pack, pure_wheel, quick_package
from support.projects import write_files
from support.shell import PLUGIN, run

SEES = "import os; globals()['SEEN'] = open('note').read(), os.environ.get('MODE')"
PATCH = "--- a/note\n+++ b/note\n@@ -1 +1 @@\n-old\n+new\n"
TOKEN = "t0k3n-of-a-build"


@pytest.fixture
def index(tmp_path):
    return tmp_path / "index"


@pytest.fixture
def node(tmp_path, index):
    return Node(tmp_path / "node", index, borrow=False)


@pytest.fixture(scope="session")
def old_pip(tmp_path_factory):
    root = tmp_path_factory.mktemp("old-pip")
    run(sys.executable, "-m", "pip", "install", "--no-compile", "-t", root, "pip==23.0")
    return root


@pytest.fixture(params=["23", "newest"])
def each_pip(request, node):
    if request.param == "23":
        node.variables["PYTHONPATH"] = f"{request.getfixturevalue('old_pip')}:{PLUGIN}"


def seen(node, name):
    return node.evaluate(f"import {name}; print({name}.SEEN)")


def with_table(root, text):
    with (root / "pyproject.toml").open("a") as file:
        file.write(f"\n[project]\nname = '{root.name}'\n{text}")
    return root


def test_a_patch_and_a_variable_are_never_dropped(tmp_path, index, node):
    pack(write_files(quick_package(tmp_path / "lib", code=SEES), {"note": "old\n"}), index, "lib")
    pure_wheel(index, "lib")
    pure_wheel(index, "app", requires=["lib"])
    patch = write_files(tmp_path, {"fix.patch": PATCH}) / "fix.patch"
    changes = ("--patch", f"Lib={patch}", "--env", "lib:MODE=1")
    printed = node.archfit("install", "app", *changes, "--env", "lip:A=1", status=2)
    assert "no package of this command is named lip" in printed and node.installed() == []
    node.archfit("install", "app", *changes)
    assert seen(node, "lib") == r"('new\n', '1')"
    assert "building with" not in node.archfit("install", "app", *changes)
    node.archfit("install", "app", *changes, "--env", "lib:MODE=2", "--env", f"lib:TOKEN={TOKEN}")
    assert TOKEN not in next(node.site.glob("lib-*/archfit-install.json")).read_text()
    patch.unlink()
    assert "the variable TOKEN" in node.archfit("install", "--rebuild", "lib", status=2)
    (node.site / "lib.py").unlink()
    node.archfit("install", "--rebuild", "lib", env={"TOKEN": TOKEN, "MODE": "3"})
    assert seen(node, "lib") == r"('new\n', '2')"
    printed = node.archfit("install", "--reinstall", "lib")
    assert "was built with --patch fix.patch, --env MODE, --env TOKEN, and this one" in printed


def test_a_patch_finds_a_package_whose_name_only_the_metadata_shows(tmp_path, node):
    source = quick_package(tmp_path / "real", code=SEES).rename(tmp_path / "ops")
    write_files(tmp_path, {"ops/note": "old\n", "fix.patch": PATCH})
    patch = f"real={tmp_path}/fix.patch"
    node.archfit("install", source, "--patch", patch)
    assert seen(node, "real") == r"('new\n', None)" and (source / "note").read_text() == "old\n"
    printed = node.archfit(
        "install", "-e", source, "--patch", f"ops={tmp_path}/fix.patch", status=2
    )
    assert "install it without -e" in printed
    needy = quick_package(tmp_path / "needy", code="import os; os.environ['MODE']  # needy")
    write_files(needy, {"setup.cfg": "[metadata]\nname = needy"}).rename(tmp_path / "other")
    node.archfit("wheel", tmp_path / "other", "--env", "needy:MODE=1", "-w", tmp_path)


def test_an_environment_file_with_uvs_sources_and_a_submodule(tmp_path, index, node, each_pip):
    own, repository = tmp_path / "own/pinned", tmp_path / "repository"
    own.parent.mkdir()
    pure_wheel(own, "pinned", "1")
    for name in ("pinned", "near", "inner"):  # strangers of the same names
        pure_wheel(index, name, "9")
    pure_wheel(tmp_path / "work", "unused")
    pure_wheel(tmp_path / "work/wheels", "ready")
    allowed = {"GIT_CONFIG_COUNT": 1, "GIT_CONFIG_KEY_0": "protocol.file.allow"}
    node.variables |= {**allowed, "GIT_CONFIG_VALUE_0": "always"}
    code = "globals()['SEEN'] = open('../third/note').read()"
    cloned = quick_package(repository / "cloned", requires=["inner"], code=code)
    with_table(cloned, "[tool.uv.sources]\ninner = {path = '../inner'}")
    quick_package(repository / "inner")
    third = committed(write_files(tmp_path / "third", {"note": "fetched"}))
    run("git", "-C", committed(repository), "submodule", "add", third, env=node.variables)
    run("git", "-C", committed(repository), "tag", "v1")
    near = quick_package(tmp_path / "near")
    with (near / "own.py").open("a") as file:
        file.write("build_editable = build_wheel")
    table = f"""
[tool.uv.sources]
near = {{path = "../../near", editable = true}}
cloned = {{git = "file://{repository}", tag = "v1", subdirectory = "cloned"}}
pinned = {{index = "own"}}
tool = {{path = "../../tool"}}
[[tool.uv.index]]
name = "own"
url = "{own.parent.as_uri()}"
"""
    (own / "index.html").write_text('<a href="pinned-1-py3-none-any.whl">it</a>')
    quick_package(tmp_path / "tool")
    needs = {"requires": ["near>=2", "cloned", "pinned"], "build_requires": ["tool"]}
    with_table(quick_package(tmp_path / "work/app", code="import tool", **needs), table)
    listing = "dependencies:\n- cudatoolkit=11.3\n- pip:\n  - -f wheels\n  - -r more.txt\n  - ./app"
    write_files(tmp_path / "work", {"environment.yml": listing, "more.txt": "ready\npinned\nnear"})
    printed = node.archfit("install", "-r", "work/environment.yml", cwd=tmp_path)
    assert "left to conda: cudatoolkit=11.3" in printed and seen(node, "cloned") == "fetched"
    assert node.installed() == ["app", "cloned", "inner", "near", "pinned", "ready"]
    assert not list(node.site.glob("*-9.dist-info"))
    origins = {
        p.parent.name: json.loads(p.read_text()) for p in node.site.glob("*/direct_url.json")
    }
    assert origins["near-1.0.dist-info"]["dir_info"]["editable"]
    assert origins["inner-1.0.dist-info"]["subdirectory"] == "inner"


def test_a_rebuild_keeps_to_the_index_of_a_uv_source(tmp_path, index, node):
    pack(quick_package(tmp_path / "lib", code="globals()['SEEN'] = 1"), tmp_path / "own", "lib")
    pack(quick_package(tmp_path / "lib", code="globals()['SEEN'] = 2"), index, "lib")
    table = "[tool.uv.sources]\nlib.index = 'own'\n"
    table += "[[tool.uv.index]]\nname = 'own'\nurl = '../own'\nformat = 'flat'"
    app = with_table(quick_package(tmp_path / "app", requires=["lib"]), table)
    node.archfit("install", app, "--env", "lib:A=1")
    node.archfit("install", "--rebuild", "lib")
    assert seen(node, "lib") == "1"


def test_scripts_import_the_other_packages_of_the_command(tmp_path, index, node, each_pip):
    pure_wheel(index, "base")
    pure_wheel(index, "tool_dist", requires=["base"], files={"tool/__init__.py": "import base"})
    pack(quick_package(tmp_path / "first", code="import tool"), index, "first")
    pack(quick_package(tmp_path / "second", code="import first"), index, "second")
    hashes = {p.name.split("-")[0]: hashlib.sha256(p.read_bytes()) for p in index.iterdir()}
    lines = [f"{name}==1.0 --hash=sha256:{hashes[name].hexdigest()}" for name in sorted(hashes)]
    write_files(tmp_path, {"r.txt": "\n".join(lines)})
    command = f"{sys.executable} -m archfit install --python {node.python} -r <(cat r.txt)"
    run("bash", "-c", command, cwd=tmp_path, env={"PYTHONPATH": PLUGIN, **node.variables})
    assert node.installed() == ["base", "first", "second", "tool_dist"]


def test_the_order_holds_where_nothing_may_be_installed(tmp_path, index, node):
    pure_wheel(index, "tool")
    first = quick_package(tmp_path / "first", code="import tool")
    second = quick_package(tmp_path / "second", code="import first")
    printed = node.archfit("install", second, first, status=2)
    assert "cannot build first" in printed and "it needs tool without saying so" in printed
    printed = node.archfit("install", second, first, "tool", "--dry-run")
    assert "would also build second" in printed and "Would install first-1.0 tool-1.0" in printed
    node.archfit("wheel", first, "tool", "-w", tmp_path / "wheels")
    assert len(list((tmp_path / "wheels").iterdir())) == 2 and node.installed() == []
