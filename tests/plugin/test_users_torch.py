"""Real installers leave the user's torch alone, and the printed rebuild command works."""

import os
import shlex
import sys
from pathlib import Path

import pytest
import uv

from support import fakes
from support.builds import build, wheel_of
from support.projects import stand_in_project, write_files
from support.shell import Environment, run

CHECK = "import demo, torch; print(demo.ANSWER, torch.__version__)"
UV = (uv.find_uv_bin(), "--no-cache")
OURS = "2.10.0+cu130"


@pytest.fixture
def project(tmp_path):
    return stand_in_project(tmp_path / "the project")


@pytest.fixture
def bare(tmp_path):
    return Environment(tmp_path / "the env", borrow=False)


@pytest.fixture
def env(tmp_path, wheelhouse):
    """An index from which a wrong guess could fetch either torch."""
    for version in ("2.9.0", "2.10.0"):
        fakes.publish_torch(tmp_path, version)
    return {
        "PIP_NO_INDEX": 1,
        "PIP_FIND_LINKS": f"{wheelhouse} {tmp_path}",
        "UV_OFFLINE": 1,
        "UV_FIND_LINKS": f"{wheelhouse},{tmp_path}",
        "PATH": f"{Path(UV[0]).parent}:{os.defpath}",
    }


def rebuild_as_told(environment, env):
    printed = environment.evaluate(CHECK, env=env, status=1)
    run(*shlex.split(printed.partition("Build it again:")[2]), env=env)
    return printed


def test_uv_with_python_and_then_another_build_of_that_torch(project, bare, env):
    first, second = "2.9.0a0+50eac811a6.nv25.09", "2.9.0a0+145a3a7bda.nv25.10"
    fakes.install_torch(bare.site, first)
    run(*UV, "pip", "install", "--python", bare.python, project, "-C", "ones=1", env=env)
    assert bare.evaluate(CHECK) == f"41 {first}"

    fakes.install_torch(bare.site, second)
    printed = rebuild_as_told(bare, env)
    assert first in printed and second in printed
    assert bare.evaluate(CHECK) == f"41 {second}"


def test_uv_with_a_virtual_env_that_is_not_on_path(project, bare, env):
    fakes.install_torch(bare.site, OURS)
    run(*UV, "pip", "install", project, env={**env, "VIRTUAL_ENV": bare.path})
    assert bare.evaluate(CHECK) == f"42 {OURS}"


@pytest.mark.parametrize("as_target", [False, True])
def test_pip_with_torch_on_pythonpath(project, bare, env, tmp_path, as_target):
    module = fakes.install_torch(tmp_path / "module", OURS).parent
    env = {**env, "PYTHONPATH": module}
    bare.pip("install", project, *(("--target", module) if as_target else ()), env=env)
    assert bare.evaluate(CHECK, env=env) == f"42 {OURS}"

    fakes.install_torch(module, "2.11.0+cu130")
    rebuild_as_told(bare, env)
    assert bare.evaluate(CHECK, env=env) == "42 2.11.0+cu130"
    assert [name for name in ("demo", "torch") if (bare.site / name).exists()] == (
        [] if as_target else ["demo"]
    )


@pytest.mark.parametrize("as_target", [False, True])
def test_uv_with_torch_in_a_folder_of_its_own(project, bare, env, tmp_path, as_target):
    on_path = {"PYTHONPATH": fakes.install_torch(tmp_path / "module", OURS).parent}
    command = (*UV, "pip", "install", "--python", bare.python, project)
    if as_target:
        run(*command, "--target", tmp_path / "module", env=env)
    else:
        run(*command, env={**env, **on_path})
    assert bare.evaluate(CHECK, env=on_path) == f"42 {OURS}" and not list(bare.site.glob("torch*"))


def test_an_installer_that_archfit_does_not_know(project, bare, wheelhouse):
    run(*UV, "pip", "install", "--no-index", "-f", wheelhouse, "-p", bare.python, "archfit")
    code = (
        "import pyproject_hooks, sys; pyproject_hooks.BuildBackendHookCaller("
        "'.', 'archfit.backend', python_executable=sys.argv[1]).get_requires_for_build_wheel()"
    )
    printed = run(sys.executable, "-c", code, bare.python, cwd=project, status=1)
    assert "cannot tell which environment" in printed and "ARCHFIT_PYTHON" in printed


def test_uv_build_with_a_label(project, bare, env):
    fakes.install_torch(bare.site, OURS)
    command = (*UV, "build", "--python", bare.python, "-C", "local-version=auto")
    assert "uv build --wheel" in run(*command, cwd=project, env=env, status=None)
    run(*command, "--wheel", cwd=project, env=env)
    assert wheel_of(project).name.startswith("demo-1.0+cu130.torch2.10.0-")


def test_a_page_of_wheels_for_each_torch_keeps_the_users(project, bare, env, tmp_path):
    """The recipe in docs/extensions/wheels.md."""
    for version in ("2.11.0+cu130", OURS):
        fakes.install_torch(bare.site, version)
        build(project, python=bare.python, local_version="auto")
        (project / "dist").rename(tmp_path / version)
    page = tmp_path / bare.evaluate("import torch; print(torch.__version__)")
    arguments = ("install", "--no-index", "--no-deps", "--find-links", page, "demo")
    bare.pip(*arguments, env=env)
    assert bare.evaluate(CHECK) == f"42 {OURS}"
    run(*UV, "pip", *arguments, "--reinstall", "--python", bare.python, env=env)
    assert bare.evaluate(CHECK) == f"42 {OURS}"


def test_with_a_build_dir_nothing_is_written_among_the_sources(project, bare, env, tmp_path):
    def state():
        return {path: path.stat().st_mtime_ns for path in (project, *project.rglob("*"))}

    fakes.install_torch(bare.site, OURS)
    before, setting = state(), f"build-dir={tmp_path / 'build'}"
    run(*UV, "pip", "install", "--python", bare.python, project, "-C", setting, env=env)
    assert state() == before and bare.evaluate(CHECK) == f"42 {OURS}"


def test_a_scripts_facts_are_about_the_users_torch(project, bare, env):
    script = """
        import archfit
        assert archfit.facts().torch.version == "2.10.0", archfit.facts().torch.version
        archfit.setup(ext_modules=[])
    """
    write_files(project, {"setup.py": script})
    fakes.install_torch(bare.site, OURS)
    bare.pip("install", project, env=env)
    assert bare.evaluate(CHECK) == f"42 {OURS}"
