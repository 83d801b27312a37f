"""Whatever a user gets wrong ends with status 2 and the cause, and harms no file."""

import contextlib
import copy
import datetime
import functools
import json
import math
import operator
import os
import sys

import pytest

import archfit
from archfit.cli import main
from archfit.compiling.commands import compile_step
from archfit.planning.candidates import on_each_target
from archfit.planning.summary import as_json
from archfit.planning.units import units_of
from archfit.rendering.record import record_text
from archfit.rendering.renderer import Renderer
from archfit.support.errors import ArchfitError
from archfit.support.files import read_toml
from archfit.tuner.strategy import search_set
from support import fakes
from support.projects import edit_project, extension, write_files, write_project

TABLE = """
package = "demo"
torch = ">=2.4"
archs = "8.0;9.0"
jobs = 2
families.old = ["8.0"]
options = { sizes = [1], scale = 1.5, kind = { default = "a", choices = ["a"] } }
record.x = "archs"

[tool.archfit.tunables.t]
template = "t.cu.j2"
inputs = "m:i"
reference = "m:r"
timeout = 5
cases = [{ n = 8 }]
checks = [{ n = 7 }]
vote = { baseline = { tile = 1 }, share = 0.5 }
spaces = [{ parameters = { tile = [1, 2] }, constraints = ["tile"], shared-memory = "tile" }]
defaults = [{ params = { tile = 1 }, archs = ["old"], cases = [{ n = 4 }] }]
""" + extension(
    '{ path = "t.cu.j2", for-each = "t", memory = 1 }, '
    '{ path = "a.cpp.j2", for-each = "sizes", group = 1, when = { kind = "a" } }',
    'define-macros = { A = 1 }\ninclude-dirs = ["inc"]\ncxx-flags = ["-O1"]',
)
FILES = {"t.cu.j2": "", "a.cpp.j2": "{{ items | cpp }}"}
ODD_VALUES = [
    *("", "\0", "x" * 5000, "/", "**", "{{", "1 +", "range", "[1]", 0, -1, 10**400, True),
    *(math.inf, math.nan, 1e300, datetime.date(2026, 1, 2), [], [[]], [{}], {}, {"x": {}}),
]


@pytest.fixture
def refused(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(write_project(tmp_path, TABLE, FILES))
    monkeypatch.setattr("signal.signal", lambda *_: None)

    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            main(arguments)
        assert stop.value.code == 2
        return capsys.readouterr().err

    return run


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("lock", "--out", "."), ". is a directory"),
        (("tune", "--out", "pyproject.toml", "--force"), "is not an archfit lock"),
        (("lock", "--out", os.devnull), "a pipe or a device"),
        (("plan", "--lock", "pipe"), "a pipe or a device"),
        (("plan", "--lock", "loop"), "cannot read"),
        (("plan", "--driver-timeout", "1e12"), "up to 86400"),
        (("plan", "--scale", "inf"), "a finite number"),
        (("render", "--torch-version", "2.9", "--out", "mine"), "will not overwrite"),
    ],
)
def test_on_the_command_line(refused, tmp_path, arguments, cause):
    os.mkfifo("pipe")
    os.symlink("loop", "loop")
    write_files(tmp_path, {"mine/device_config.h": "my own"})
    assert cause in refused(*arguments)
    assert (tmp_path / "mine/device_config.h").read_text() == "my own"
    assert "archfit" in read_toml(tmp_path / "pyproject.toml")["tool"]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("scale = 1.5", "scale = 2026-01-02", "the option scale is datetime.date"),
        ('"m:i"', '"./m.py:i"', "is not an import path"),
        ("timeout = 5", "timeout = inf", "timeout is inf"),
        ("timeout = 5", "timeout = 1e12", "up to 86400"),
    ],
)
def test_in_the_table(refused, tmp_path, old, new, cause):
    edit_project(tmp_path, old, new)
    assert cause in refused("plan")


@pytest.mark.parametrize("address", ["local", "auto"])
def test_tune_starts_no_ray_cluster(refused, monkeypatch, address):
    monkeypatch.setenv("RAY_ADDRESS", "local")
    monkeypatch.setitem(sys.modules, "archfit.tuner.ray_slots", None)  # Ray must not be reached
    assert "only joins one" in refused("tune", "--ray", address)


@pytest.mark.parametrize("name", ["commands", "torch", "toolkit", "cuda"])
def test_an_option_cannot_hide_a_flag_or_a_condition(refused, tmp_path, name):
    edit_project(tmp_path, "kind = { default", f"{name} = 1, kind = {{ default")
    printed = refused("plan")
    assert f"the option '{name}' has the name of" in printed and "rename the option" in printed


def test_render_keeps_a_header_that_only_looks_like_its_own(refused, tmp_path):
    write_files(tmp_path, {"out/device_config.h": "// Written by archfit, and edited since."})
    printed = refused("render", "--torch-version", "2.9", "--out", "out")
    assert "device_config.h was not rendered by archfit" in printed


def test_render_replaces_only_what_it_wrote(refused, tmp_path):
    render = ["render", "--torch-version", "2.9", "--out", "out"]
    assert main(render) == main([*render, "--archs", "8.0"]) == 0
    write_files(tmp_path, {"out/new.h": "my own", "new.h.j2": ""})
    edit_project(tmp_path, "sources = [", 'sources = ["new.h.j2", ')
    assert "new.h was not rendered by archfit" in refused(*render)


def test_in_setup_py_with_the_switch_for_the_traceback(refused, tmp_path, monkeypatch):
    write_files(tmp_path, {"setup.py": "import archfit\nopen('VERSION')"})
    assert "setup.py:2: FileNotFoundError" in (printed := refused("plan"))
    assert "Traceback" not in printed and "ARCHFIT_TRACEBACK=1" in printed
    monkeypatch.setenv("ARCHFIT_TRACEBACK", "1")
    assert "Traceback" in refused("plan")


@pytest.mark.parametrize("key", ["targets", "repairs"])
def test_a_project_cannot_hide_a_key_of_the_record(tmp_path, key):
    edit_project(write_project(tmp_path, TABLE, FILES), "record.x", f"record.{key}")
    with pytest.raises(ArchfitError, match="archfit's own key"):
        record_text(fakes.plan(tmp_path))


def test_the_record_names_the_release_that_wrote_it(tmp_path):
    exec(record_text(fakes.plan(write_project(tmp_path, TABLE, FILES))), names := {})
    assert names["ARCHFIT_VERSION"] == archfit.__version__


@pytest.mark.parametrize("expression", ["targets", "archs | map('upper')", "[absent]", "1e999"])
def test_a_record_that_could_not_be_imported(tmp_path, expression):
    edit_project(write_project(tmp_path, TABLE, FILES), 'x = "archs"', f'x = "{expression}"')
    with pytest.raises(ArchfitError, match=r"record\.x gives|cannot evaluate"):
        record_text(fakes.plan(tmp_path))


def places(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from places(value[key], (*path, key))


def use(root):
    """Everything short of compiling. Returns the record."""
    plan = fakes.plan(root)
    json.dumps(as_json(plan), allow_nan=False)
    Renderer(plan).texts(units_of(plan))
    for unit in units_of(plan):
        compile_step(plan, unit)
    for name in plan.active_tunables():
        for on_target in on_each_target(plan.project.config, name, plan.targets):
            search_set(on_target, None, 0)
    return record_text(plan)


@pytest.mark.parametrize("odd", ODD_VALUES, ids=lambda value: repr(value)[:12])
def test_any_value_anywhere_in_pyproject_works_or_is_refused(tmp_path, monkeypatch, odd):
    clean = read_toml(write_project(tmp_path, TABLE, FILES) / "pyproject.toml")
    assert "BUILD" in use(tmp_path)
    for *path, key in list(places(clean))[1:]:
        document = copy.deepcopy(clean)
        functools.reduce(operator.getitem, path, document)[key] = odd
        monkeypatch.setattr("archfit.config.loading.read_toml", lambda _, d=document: d)
        with contextlib.suppress(
            ArchfitError, OSError
        ):  # what `reporting_errors` turns into status 2
            exec(use(tmp_path), {})
