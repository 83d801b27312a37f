"""Tests how the user's environment is found from the installer's process."""

import importlib.util
import os
import sys
from dataclasses import replace

import pytest

from archfit.config.project import Project
from archfit.planning.requirements import build_requirements
from archfit.probes.environments import find_environment, would_install_another_torch
from archfit.probes.installer import Installer, _name_of
from archfit.support.errors import ArchfitError
from support import fakes
from support.builds import script
from support.projects import write_files
from support.shell import Environment


@pytest.fixture(autouse=True)
def _without_a_torch_of_its_own(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)


@pytest.fixture
def full(tmp_path):
    environment = Environment(tmp_path / ".venv", borrow=False)
    environment.torch = fakes.install_torch(environment.site).resolve()
    return environment


@pytest.fixture
def bare(tmp_path):
    return Environment(tmp_path / "bare", borrow=False)


@pytest.fixture
def find(tmp_path):
    def find(installer, python=None, requires=()):
        project = Project(tmp_path / "project", build_requires=requires)
        return find_environment(python, os.environ, project, installer)

    return find


def uv_installing_into(environment, **variables):
    words, lock = ("uv", "pip", "install"), environment.path / ".lock"
    return Installer("uv", words=words, variables=variables, open_files=(lock,))


@pytest.mark.parametrize("hint", ["VIRTUAL_ENV", "CONDA_PREFIX", "PATH", ".venv"])
def test_a_tool_that_installs_nothing_may_guess(find, full, bare, tmp_path, hint):
    variables = {hint: str(full.path / ("bin" * (hint == "PATH")))}
    directory = tmp_path if hint == ".venv" else bare.path
    tool = Installer("build", True, (str(bare.python), "-m", "build"), directory, variables)
    found = find(tool)
    assert (found.torch, found.guessed) == (full.torch, True) and found.origin.endswith(hint)
    assert find(replace(tool, variables={**variables, "VIRTUAL_ENV": str(bare.path)})).torch is None


def test_an_installer_never_gets_the_torch_of_another_environment(find, full, bare):
    found = find(uv_installing_into(bare, VIRTUAL_ENV=str(full.path)))
    assert found.torch is None and not found.is_unknown


def test_uv_without_a_venv_installs_into_the_base_interpreter(tmp_path):
    lock = tmp_path / "uv-9a776b3829d7d6f3.lock"
    installer = Installer("uv", words=("uv", "pip", "install", "--system"), open_files=(lock,))
    assert installer.python() == os.path.realpath(sys.executable)


def test_poetry_is_asked(find, full, tmp_path):
    poetry = script(
        tmp_path / "poetry", f'[ "$*" = "env info --executable" ] && echo {full.python}'
    )
    assert find(Installer("poetry", words=("/bin/sh", str(poetry), "add"))).torch == full.torch


@pytest.mark.parametrize("installer", [Installer(""), Installer("uv", words=("uv", "sync"))])
def test_an_unknown_environment_stops_with_the_settings_that_settle_it(
    find, full, project, installer
):
    installer = replace(installer, variables={"VIRTUAL_ENV": str(full.path)})
    probes = {"environment": find(installer), "torch": None}
    for step in (fakes.plan, lambda *a, **k: build_requirements(fakes.inputs(*a, **k))):
        with pytest.raises(ArchfitError, match=r"(?s)ARCHFIT_PYTHON.*ARCHFIT_TORCH_VERSION"):
            step(project, **probes)
    named = fakes.inputs(project, {"torch-version": "2.11.0"}, **probes)
    assert build_requirements(named)[0] == "torch==2.11.0"
    assert find(installer, python=str(full.path)).torch == full.torch


def test_a_torch_in_build_requires_does_not_replace_the_users(find, full, monkeypatch, tmp_path):
    fetched = tmp_path / "fetched"
    monkeypatch.setattr("archfit.probes.environments.package_directory", lambda name: fetched)
    assert find(uv_installing_into(full), requires=("Torch >=2",)).torch == full.torch
    assert find(uv_installing_into(full)).torch == fetched  # the user asked uv for it


def test_a_new_environment_gets_the_torch_of_the_users_lock(project, tmp_path):
    write_files(tmp_path, {"uv.lock": '[[package]]\nname = "torch"\nversion = "2.11.0"'})
    installer = Installer("uv", words=("uv", "sync"), directory=tmp_path / "member")
    inputs = fakes.inputs(project, installer=installer, torch=None)
    assert build_requirements(inputs)[0] == "torch==2.11.0"


def test_torch_is_required_only_of_an_installer_that_sees_it(find, full, bare):
    def doubles(installer):
        return would_install_another_torch(installer, find(installer, python=str(bare.python)))

    on_path = {"PYTHONPATH": str(full.site)}
    pip = Installer("pip", words=("pip", "install"), variables=on_path)
    assert doubles(uv_installing_into(bare, **on_path)) and not doubles(pip)
    assert doubles(replace(pip, words=("pip", "install", "--target=x")))
    next(full.site.glob("torch-*")).rename(full.site / "no-metadata")
    assert doubles(pip) and not doubles(replace(pip, words=("pip", "wheel")))


def test_another_python_abi_is_never_built_for(find, full, project):
    other = replace(find(None, python=str(full.python)), abi="cpython-39")
    with pytest.raises(ArchfitError, match="is cpython-39, but the build runs on"):
        fakes.plan(project, environment=other)


def test_uvs_extra_build_dependency_wins_over_build_requires(full, monkeypatch, tmp_path):
    fetched = tmp_path / "fetched"
    monkeypatch.setattr("archfit.probes.environments.package_directory", lambda name: fetched)
    table = '[tool.uv.extra-build-dependencies]\nMy_Demo = ["torch==2.15.0"]\nother = ["torchao"]'
    write_files(tmp_path, {"pyproject.toml": table})
    installer = replace(uv_installing_into(full), directory=tmp_path)
    for name, expected in (("my-demo", fetched), ("other", full.torch)):
        project = Project(tmp_path / "project", name=name, build_requires=("torch",))
        assert find_environment(None, os.environ, project, installer).torch == expected


def test_a_project_without_a_lock_gets_the_torch_that_it_pins(project, tmp_path):
    write_files(tmp_path / "app", {"pyproject.toml": '[project]\ndependencies = ["torch==2.11.0"]'})
    installer = Installer("uv", words=("uv", "sync"), directory=tmp_path / "app")
    inputs = fakes.inputs(project, installer=installer, torch=None)
    assert build_requirements(inputs)[0] == "torch==2.11.0"


@pytest.mark.parametrize("start", ["-m", "-X utf8 -m", "-W ignore -u -m"])
@pytest.mark.parametrize("space", [" ", ""])
def test_an_interpreters_options_do_not_hide_the_tool(start, space):
    assert _name_of(tuple(f"python {start}{space}poetry install".split()), {}) == "poetry"


def test_a_named_interpreter_is_not_swapped_for_an_activated_one(find, full, bare, tmp_path):
    words = str(script(tmp_path / "uv", f"echo {bare.python}")), "build", "-p", str(bare.path)
    assert (
        find(Installer("uv", words=words, variables={"VIRTUAL_ENV": str(full.path)})).torch is None
    )


def test_with_no_home_the_cache_stays_out_of_the_project(project, tmp_path, monkeypatch):
    def nameless(_):
        raise KeyError

    monkeypatch.delenv("HOME")
    monkeypatch.setattr("pwd.getpwuid", nameless)
    monkeypatch.setattr("tempfile.tempdir", str(temporary := tmp_path / "temporary"))
    temporary.mkdir()
    folder = fakes.inputs(project).machine.cache_dir
    assert folder.parent == temporary and folder.stat().st_mode & 0o777 == 0o700
