"""When a stored wheel is reused, and who builds one that is missing."""

import json
import os
import sys
import zipfile
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from archfit.adopting import claim
from archfit.adopting.builder import Reads
from archfit.adopting.fitting_builder import Made
from archfit.adopting.node import Node
from archfit.adopting.recipe import differences, recipe_of
from archfit.adopting.source_tree import SourceTree
from archfit.adopting.wheel_store import Shelf
from archfit.config.lock import Lock
from archfit.config.settings import Settings
from archfit.gpu.targets import parse_targets
from support import fakes
from support.projects import write_files
from support.shell import PLUGIN, run


@pytest.fixture
def builder_on(tmp_path):
    def make(environ=None, archs="8.0 9.0", lock=None, reads=None, flags=(), **probes):
        node = Node(Settings(archs=archs), environ or {}, tmp_path / "scratch")
        usual = {"driver": fakes.driver(), "torch": fakes.torch(), "toolkits": ()}
        vars(node.machine).update(usual | probes)
        node.lock, targets = lock, parse_targets("8.0 9.0", "")
        return SimpleNamespace(
            node=node,
            original=SourceTree(tmp_path / "source", ()),
            made=Made(targets, targets, {"toolkit": "13.0.88"}, flags=list(flags)),
            reads=reads or Reads(variables={"SWITCH", "MAX_JOBS"}),
            environment=SimpleNamespace(installed=node.interpreter.installed, required=set()),
            shaping_settings=dict,
            config={},
            original_of=Path,
        )

    return make


@pytest.fixture
def wheel(tmp_path):
    with zipfile.ZipFile(tmp_path / "demo-1.whl", "w") as archive:
        archive.writestr("demo.so", b"\0GLIBC_2.2.5\0GLIBC_2.17\0")
    return tmp_path / "demo-1.whl"


@pytest.mark.parametrize(
    ("node", "reason"),
    [
        ({"environ": {"UNREAD": "1", "MAX_JOBS": "3", "CXX": "/absent", "CUDA_HOME": "/no"}}, None),
        ({"archs": None, "driver": fakes.driver("9.0")}, None),
        ({"archs": None, "driver": fakes.driver("9.0", "12.0")}, "asks for 9.0, 12.0"),
        ({"archs": "9.0"}, "asks for 9.0"),
        ({"environ": {"SWITCH": ""}}, "another value of SWITCH"),
        ({"environ": {"NVCC_APPEND_FLAGS": "-G"}}, "NVCC_APPEND_FLAGS unset, and this node -G"),
        ({"environ": {"CPATH": "/headers"}}, "names /headers"),
        ({"torch": fakes.torch("2.14.1+cu128")}, "this node 2.14.1+cu128"),
        ({"lock": Lock(("8.0", "9.0"), None, "13.0.88", None, "")}, None),
        ({"lock": Lock(("8.0", "9.0"), None, "13.2.51", None, "")}, "names 13.2.51"),
        ({"lock": Lock(("8.0", "9.0"), fakes.torch("2.11.0").identity, None, None, "")}, "2.11.0"),
    ],
)
def test_what_another_node_may_differ_in(builder_on, wheel, node, reason):
    found = list(differences(recipe_of(builder_on(), wheel), builder_on(**node)))
    assert len(found) == 1 and reason in found[0] if reason else found == []


def test_without_a_torch_the_one_to_fetch_counts(builder_on, wheel):
    first, second = builder_on(torch=None), builder_on(torch=None)
    second.node.settings = replace(second.node.settings, torch_version="2.10.0")
    (found,) = differences(recipe_of(first, wheel), second)
    assert "this node 2.10.0" in found


@pytest.mark.parametrize("reads", [Reads(lists_variables=True), Reads(programs={"/bin/sh"})])
def test_a_script_that_may_read_any_variable(builder_on, wheel, reads):
    recipe = recipe_of(builder_on({"SLURM_PROCID": "0", "TOKEN": "secret"}, reads=reads), wheel)
    assert not list(differences(recipe, builder_on({"SLURM_PROCID": "1", "TOKEN": "secret"})))
    assert list(differences(recipe, builder_on({"NEW": "1", "TOKEN": "secret"})))
    assert "secret" not in str(recipe)


def test_a_wheel_must_run_on_this_c_library_and_processor(builder_on, wheel):
    builder = builder_on(flags=["-march=native"])
    recipe = recipe_of(builder, wheel)
    assert recipe.c_library == {"GLIBC": "2.17"} and recipe.cpu
    newer = replace(recipe, c_library={"GLIBC": "2.999", "GLIBCXX": "3.4.21"}, cpu="Z80")
    assert [reason.partition(",")[0] for reason in differences(newer, builder)] == [
        "is for the processor Z80",
        "needs GLIBC 2.999",
    ]


def test_a_package_that_the_script_imported_counts(builder_on, wheel, tmp_path):
    recipe = recipe_of(builder_on(reads=Reads(modules={"optional"})), wheel)
    info = {
        "a-2.dist-info/METADATA": "Name: a\nVersion: 2",
        "a-2.dist-info/RECORD": "optional.py,,",
    }
    site = write_files(tmp_path / "site", info)
    (reason,) = differences(recipe, builder_on({"PYTHONPATH": str(site)}))
    assert reason == "was built with optional absent, and here it is 2"


def test_only_the_packages_own_reads_are_noted(tmp_path):
    script = f"""
        import importlib.util, json, os, pathlib, subprocess, tempfile
        from archfit.adopting.child.watching import Watcher
        watcher = Watcher()
        os.getenv("A"), "B" in os.environ, os.path.expandvars("$C"), tempfile.gettempdir()
        subprocess.run(["true"]), open({__file__!r})
        os.path.isfile("/a.h"), pathlib.Path("/b").exists(), importlib.util.find_spec("absent")
        import pluggy
        print(json.dumps(watcher.reads()))
        """
    write_files(tmp_path, {"setup.py": script})
    printed = run(sys.executable, tmp_path / "setup.py", cwd=tmp_path, env={"PYTHONPATH": PLUGIN})
    assert json.loads(printed) == {
        "variables": ["A", "B", "C"],
        "lists_variables": False,
        "modules": ["absent", "pluggy"],
        "files": [__file__],
        "looked_for": ["/a.h", "/b"],
        "programs": ["true"],
    }


def test_a_damaged_entry_is_passed_over(builder_on, wheel, tmp_path):
    shelf, recipe = Shelf(tmp_path / "store", "abc"), recipe_of(builder_on(), wheel)
    shelf.publish(wheel, recipe)
    assert [entry.recipe for entry in shelf.entries()] == [recipe]
    (entry,) = shelf.folder.glob("*.json")
    entry.write_text(entry.read_text().replace("8.0", "8.6"))
    assert list(shelf.entries()) == []


def test_leftovers_of_a_build_are_no_part_of_the_source(tmp_path):
    def digest():
        return SourceTree(tmp_path, [tmp_path / "store"]).digest(os.environ)

    write_files(tmp_path, {"setup.py": ""})
    before = digest()
    leftovers = ("build/lib.linux/a.py", "a.egg-info/x", "env/pyvenv.cfg", "store/a", "dist/a.whl")
    write_files(tmp_path, dict.fromkeys(leftovers, ""))
    assert digest() == before
    write_files(tmp_path, {"build/helper.py": ""})
    assert digest() != before


def test_a_claim_holds_until_its_owner_dies_or_falls_silent(tmp_path, monkeypatch):
    path = tmp_path / "claim"
    owner, waiter = claim.Claim(path), claim.Claim(path)
    assert owner.try_to_take() and not waiter.try_to_take()
    owner.release()
    take = f"from archfit.adopting.claim import *; Claim(Path({str(path)!r})).try_to_take()"
    run(sys.executable, "-c", take, env={"PYTHONPATH": PLUGIN})
    assert path.exists() and waiter.try_to_take()
    waiter.release()

    Path(path).write_text("elsewhere another-machine 1 token")
    assert not waiter.try_to_take() and waiter.holder == "elsewhere"
    monkeypatch.setattr(claim, "_ABANDONED_AFTER", 0)
    assert waiter.try_to_take()
    waiter.release()
