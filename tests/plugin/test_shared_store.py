"""A store that several users share, that fills up, or that a node dies in."""

import errno
import os
import re
import shutil
import stat
import sys
import time
import zipfile

import pytest

from archfit.build import build as build_here
from archfit.planning.inputs import gather_inputs
from archfit.store.entries import PackageFolder
from support.builds import build, compiled, evaluate, script
from support.packages import BARE, Node
from support.projects import answer_project, write_files
from support.shell import PLUGIN, archfit, run

ANSWER = "import demo; print(demo.ANSWER)"


def test_what_is_added_follows_the_stores_permissions_and_holds_no_secret(tmp_path):
    (store := tmp_path / "store").mkdir()
    store.chmod(0o2777)
    usual = os.umask(0o077)
    try:
        flags = {"CXXFLAGS": '-DKEY=hunter-two -DOTHER="hunter-two"'}
        build(project := answer_project(tmp_path / "p"), flags, wheel_store=store)
    finally:
        os.umask(usual)
    assert [stat.S_IMODE(p.stat().st_mode) for p in sorted(store.rglob("*"))] == [
        0o2777,
        0o2777,
        0o666,
    ]
    (entry,) = PackageFolder(store, "demo").entries()
    assert b"hunter-two" not in entry.read("entry.json") + entry.read("inputs.json")
    assert "-DKEY=****" in next(project.glob("build/archfit/*/build.log")).read_text()


def test_a_full_store_costs_a_warning(tmp_path, monkeypatch, capsys):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr("zipfile.ZipFile.writestr", full)
    built = build_here(
        gather_inputs(answer_project(tmp_path / "p"), {"wheel-store": tmp_path / "store"})
    )
    assert f"cannot add demo to {tmp_path}/store/v2/demo: No space" in capsys.readouterr().err
    assert list(built.binaries) == ["demo._C"] and not list(tmp_path.glob("store/v2/demo/*"))


def test_an_unreachable_store_costs_a_warning(tmp_path):
    (tmp_path / "mount").write_text("")
    project = answer_project(tmp_path / "p")
    assert "warning: cannot add demo" in build(project, wheel_store=tmp_path / "mount/store")
    assert evaluate(project, ANSWER) == "42"


def test_a_dead_nodes_partial_file_goes_and_prune_takes_what_is_unused(tmp_path):
    project, store = answer_project(tmp_path / "p"), tmp_path / "store"
    build(project, wheel_store=store)
    (first,) = store.glob("v2/demo/*")
    first.rename(first.with_suffix(".partial"))
    assert "to the store" in build(project, wheel_store=store)
    assert list(store.glob("v2/demo/*")) == [first]
    build(project, wheel_store=store, ones=3)
    write_files(store, {f"v1/{'0' * 24}/a.json": "", "notes.txt": ""})
    for path in store.rglob("*"):
        os.utime(path, (long_ago := time.time() - 10 * 86_400, long_ago))
    assert not compiled(build(project, wheel_store=store))
    archfit("store", "prune", "--wheel-store", store, "--older-than", "9")
    assert {path for path in store.rglob("*") if path.is_file()} == {first, store / "notes.txt"}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [(("list",), "no store is named"), (("prune", "--wheel-store", "."), "--older-than DAYS")],
)
def test_mistakes(tmp_path, arguments, cause):
    assert cause in archfit("store", *arguments, cwd=tmp_path, status=2)


def refusal_of(node, project):
    """Returns the error of a node with no compiler. It waits only a second for another node."""
    code = "import archfit.install.from_store as f; f._START_SECONDS = 1; import archfit.__main__"
    command = (sys.executable, "-c", code, "install", "--python", node.python, project)
    return run(*command, env={"PYTHONPATH": PLUGIN, **node.variables}, status=2)


def test_a_node_with_a_compiler_asks_it_and_one_without_owns_up(tmp_path, wheelhouse):
    code = """
        #define NAME(stem) <stem.cfg>
        #define HAS(name) __has_include(name)
        #if HAS(NAME(site))
        #define TENS (100 + WRAPPED)
        #else
        #define TENS WRAPPED
        #endif
        """
    project = answer_project(tmp_path / "p", files={"include/tens.h": code, "../value": "10"})
    adding = f'case "$*" in *answer.cpp*) set -- -DWRAPPED=$(cat {tmp_path}/value) "$@" ;; esac'
    variables = {"CXX": script(tmp_path / "g++", f'{adding}; exec g++ "$@"')}
    variables["ARCHFIT_WHEEL_STORE"] = tmp_path / "store"
    for change, answer in (
        ({}, "12"),
        ({"../value": "20"}, "22"),
        ({"include/site.cfg": ""}, "122"),
    ):
        build(write_files(project, change), variables)
        assert evaluate(project, ANSWER) == answer
    node = Node(tmp_path / "node", wheelhouse, **BARE, ARCHFIT_WHEEL_STORE=tmp_path / "store")
    assert "gives __has_include a computed name" in refusal_of(node, project)


def asking_for(name, before=""):
    return f"{before}#if __has_include({name})\n#define TENS 70\n#else\n#define TENS 40\n#endif\n"


@pytest.mark.slow
def test_a_node_with_no_compiler_sees_each_header_that_would_be_found(tmp_path, wheelhouse):
    files = {
        "include/tens.h": '#include "bom.h"\n#include "space.h"\n#define IMPL "impl/a.cu"\n'
        '#include IMPL\n#define WORD "hunter-two.h"\n',
        "include/bom.h": asking_for("<after-bom>", "\ufeff"),
        "include/space.h": asking_for('"my site/b"', "/* a comment */ "),
        "include/forced.h": '#include "once.h"\n#include "twin.h"\n',
        "impl/a.cu": "",
        "include/once.h": "#pragma once\n",
        "include/twin.h": "#pragma once\n",
    }
    flags = 'cxx-flags = ["-I.", "-include", "forced.h", "-Ilinked"]'
    project = answer_project(tmp_path / "p", extra=flags, files=files)
    (project / "linked").symlink_to("include")
    for name in "once.h", "twin.h":
        os.utime(project / "include" / name, (0, 0))
    build(project, wheel_store=tmp_path / "store")
    (entry,) = tmp_path.glob("store/*/*/*.zip")
    with zipfile.ZipFile(entry) as archive:
        assert b"hunter" not in archive.read("inputs.json")
    (project / "linked").unlink()
    shutil.copytree(project / "include", project / "linked")
    node = Node(tmp_path / "node", wheelhouse, **BARE, ARCHFIT_WHEEL_STORE=tmp_path / "store")
    new = [
        "first/after-bom",
        "first/my site/b",
        "include/impl/a.cu",
        "forced.h",
        "linked/after-bom",
    ]
    for name in new:
        write_files(project, {name: ""})
        assert re.search(f"built without (./)?{name}", refusal_of(node, project))
        (project / name).unlink()
    write_files(project, {"include/twin.h": "#pragma once\nint more;\n"})
    assert "from another include/twin.h" in refusal_of(node, project)
    write_files(project, {"include/twin.h": "#pragma once\n"})
    assert "from the store" in node.archfit("install", project)
