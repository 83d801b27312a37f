"""Tests the handling of patches, conda's environment files and uv's sources."""

import os
import shutil

import pytest

from archfit.install.changes import parse_changes
from archfit.install.conda_file import pip_lines_of
from archfit.install.patching import apply_patch, read_patch
from archfit.install.uv_sources import Checkout, Origin, UvProject
from archfit.support.errors import ArchfitError
from archfit.support.files import read_toml
from support.projects import write_files

PATCH = "--- a/{0}\n+++ b/{0}\n@@ -1,2 +1,2 @@\n one\n-two\n+three\n"


@pytest.fixture(params=["git", "patch"])
def patching(request, tmp_path):
    """Returns a function that applies a patch to the folder models/ops, with each tool in turn."""
    if not (tool := shutil.which(request.param)):
        pytest.skip(f"no {request.param}")
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / request.param).symlink_to(tool)
    (root := tmp_path / "models/ops").mkdir(parents=True)

    def apply(data):
        (tmp_path / "fix.patch").write_bytes(data)
        apply_patch(read_patch(tmp_path / "fix.patch"), root, tmp_path, {"PATH": f"{tmp_path}/bin"})

    return root, apply


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(("in_patch", "in_source"), [("\r\n", "\n"), ("\n", "\r\n")])
def test_a_patch_applies_however_it_was_saved(patching, encoding, in_patch, in_source):
    root, apply = patching
    (root / "k.cu").write_bytes(f"one{in_source}two{in_source}".encode())
    apply(PATCH.format("k.cu").replace("\n", in_patch).encode(encoding))
    assert (root / "k.cu").read_text() == "one\nthree\n"


def test_a_patch_may_start_at_the_top_of_the_repository_or_have_no_prefix(patching):
    root, apply = patching
    write_files(root, {"k.cu": "one\ntwo\n", "src/k.cu": "one\ntwo\n"})
    apply(PATCH.format("models/ops/k.cu").encode())
    apply(b"--- /dev/null\n+++ b/models/ops/new.h\n@@ -0,0 +1 @@\n+new\n")
    (root / "k.cu").rename(root / "done.cu")
    apply(PATCH.format("src/k.cu").replace(" a/", " ").replace(" b/", " ").encode())
    assert {(root / name).read_text() for name in ("done.cu", "src/k.cu")} == {"one\nthree\n"}
    assert (root / "new.h").is_file()


@pytest.mark.parametrize("path", ["link.cu", "linked/mine.cu", "../mine.cu", "absent.cu"])
def test_a_patch_reaches_nothing_outside_the_copy(patching, path):
    root, apply = patching
    (mine := root.parent / "mine.cu").write_text("one\ntwo\n")
    (root / "link.cu").symlink_to(mine)
    (root / "linked").symlink_to(root.parent)
    with pytest.raises(ArchfitError, match=r"the patch fix\.patch does not apply"):
        apply(PATCH.format(path).encode())
    assert mine.read_text() == "one\ntwo\n"


@pytest.mark.parametrize(
    ("patches", "variables", "message"),
    [
        (["fix.patch"], [], "write it as --patch NAME=FILE"),
        (["x=/nowhere"], [], "cannot read /nowhere"),
        ([f"x={os.devnull}"], [], "holds no patch"),
        ([], ["TOKEN=hidden"], "cannot use --env TOKEN\n"),
    ],
)
def test_mistakes_in_changes(patches, variables, message):
    with pytest.raises(ArchfitError, match=message):
        parse_changes(patches, variables)


def test_a_pip_list_keeps_its_lines_and_the_rest_is_named(capsys):
    text = "dependencies:\n- python=3.10\n- pip:\n  - -e .\n  # no\n  - 1.10\nvariables: {A: 1}"
    assert pip_lines_of("e.yml", text) == "\n\n\n-e .\n\n1.10"
    assert "left to conda: python=3.10, the variable A" in capsys.readouterr().err
    assert pip_lines_of("e.yml", "dependencies:\n- pip:\n") == ""
    assert "has no pip: list" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no conda environment file"),
        ("a: [", "not valid YAML"),
        ("dependencies:\n- pip: einops", "line 2 of e.yml should begin a list"),
        ("dependencies:\n- pip:\n  - a: b", "line 3 of e.yml is no requirement"),
    ],
)
def test_mistakes_in_an_environment_file(text, message):
    with pytest.raises(ArchfitError, match=message):
        pip_lines_of("e.yml", text)


def origin(root, source, extras=(), more="", checkout=None):
    text = f"[project]\nname = 'app'\n[tool.uv.sources]\nMy_Lib = {source}\n{more}"
    table = read_toml(write_files(root, {"pyproject.toml": text}) / "pyproject.toml")
    return UvProject(root, table, checkout).origin_of("my-lib", extras, {"sys_platform": "linux"})


def test_each_kind_of_uv_source(tmp_path, monkeypatch):
    assert origin(tmp_path, "{path = '.', editable = true}") == Origin(tmp_path.as_uri(), True)
    git = origin(tmp_path, "{git = 'ssh://git@h/r', tag = 'v1', subdirectory = 'ops'}")
    assert git.url == "git+ssh://git@h/r@v1#subdirectory=ops"
    several = """[
        {url = 'https://h/mac.zip', marker = "sys_platform == 'darwin'"},
        {url = 'https://h/dev.zip', group = 'dev'},
        {index = 'my-gpu', extra = 'on_gpu'},
    ]"""
    index = "[[tool.uv.index]]\nname = 'my-gpu'\nurl = 'https://h/simple'"
    assert origin(tmp_path, several, more=index) is None
    monkeypatch.setenv("UV_INDEX_MY_GPU_USERNAME", "me")
    places = origin(tmp_path, several, ["on-gpu"], index).places
    assert places == {"indexes": ["https://me:@h/simple"], "links": []}


def test_a_member_inherits_from_its_workspace_unless_it_is_excluded(tmp_path):
    top = "[tool.uv.workspace]\nmembers = ['p/*']\nexclude = ['p/out']\n[tool.uv.sources]\n"
    files = {f"p/{n}/pyproject.toml": f"[project]\nname = '{n}'" for n in ("app", "lib", "out")}
    write_files(tmp_path, {"pyproject.toml": top + "lib = {workspace = true}", **files})
    projects = (UvProject(tmp_path / "p" / name, {"project": {}}) for name in ("app", "out"))
    found = [project.origin_of("lib", (), {}) for project in projects]
    assert found == [Origin((tmp_path / "p/lib").as_uri(), True), None]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("'../lib'", "exactly one of"),
        ("{path = 'a', git = 'b'}", "exactly one of"),
        ("{git = 'a', commit = 'b'}", "commit is an unknown key"),
        ("{path = 1}", "path must be text"),
        ("{path = 'absent'}", "absent does not exist"),
        ("{path = '..'}", "leads out of the repository"),
        ("{index = 'absent'}", "is named absent"),
        ("{workspace = true}", "no member of the workspace"),
        ("{url = 'a', marker = 'linux'}", "marker"),
    ],
)
def test_mistakes_in_uv_sources(tmp_path, source, message):
    with pytest.raises(ArchfitError, match=rf"tool\.uv\.sources\.My_Lib .*{message}"):
        origin(tmp_path, source, checkout=Checkout(tmp_path, "git+https://h/r"))
