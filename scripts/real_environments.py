"""The tests that scripts/real-environments runs. Each creates its environments in WORK."""

import json
import os
import re
import shlex
import sys
from pathlib import Path

import pytest
import uv

from support import fakes
from support.builds import build, problems_of, said_by_both, wheel_of
from support.projects import answer_project, edit_project, stand_in_project, write_files
from support.shell import PLUGIN, REPOSITORY, STEERING_VARIABLES, Environment, copy_sources, run

WORK = Path(os.environ["WORK"])
AXPY = "import axpy, torch; print(axpy.axpy(2, torch.ones(2), torch.ones(2)).tolist())"
ANSWER = "import demo; print(demo.ANSWER)"
CONDA_GXX = "bin/x86_64-conda-linux-gnu-g++"


@pytest.fixture(autouse=True)
def _isolated_settings(monkeypatch, tmp_path):
    for name in STEERING_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("ARCHFIT_CACHE_DIR", str(tmp_path / "cache"))


def conda(name, *packages):
    prefix = WORK / name
    if not (prefix / "conda-meta").is_dir():
        env = {"MAMBA_ROOT_PREFIX": WORK / "mamba", "CONDA_OVERRIDE_CUDA": "12.9"}
        run("micromamba", "create", "-qy", "-p", prefix, "-c", "conda-forge", *packages, env=env)
    return prefix


def venv(name, *requirements):
    python = WORK / name / "bin" / "python"
    if not python.exists():
        run(sys.executable, "-m", "venv", WORK / name)
    run(python, "-m", "pip", "install", "--quiet", *requirements)
    return python


def install(python, project, *settings, **options):
    command = (python, "-m", "pip", "install", "-v", "--force-reinstall", "--no-deps", project)
    return run(*command, *(f"--config-settings={setting}" for setting in settings), **options)


def evaluate(python, code, **options):
    return run(python, "-W", "ignore", "-c", code, cwd="/", **options).strip()


@pytest.fixture
def plugin(tmp_path):
    return copy_sources(PLUGIN, tmp_path / "build_hooks")


@pytest.fixture
def axpy(tmp_path, plugin):
    return copy_sources(REPOSITORY / "examples/conventional", tmp_path / "examples/axpy")


@pytest.fixture
def by_path(plugin):
    """Returns a function that makes a project require archfit by path, not from the index."""

    def rewrite(project):
        edit_project(project, '["archfit"]', f'["archfit @ {plugin.as_uri()}"]')
        return project

    return rewrite


def doctor(python, project, env=None):
    """Runs `archfit doctor` in `python`, with this environment's packages after its own."""
    code = f"import sys; sys.path += {[str(PLUGIN), *sys.path[1:]]}; import archfit.__main__"
    printed = run(python, "-W", "ignore", "-c", code, "doctor", "--json", cwd=project, env=env)
    return json.loads(printed)


def test_conda_forges_pytorch(axpy):
    python = conda("conda-cpu", "python=3.12", "pip", "pytorch=*=cpu_generic*") / "bin/python"
    assert "cannot prove" not in install(python, axpy)
    assert evaluate(python, AXPY) == "[3.0, 3.0]"
    report = doctor(python, axpy)
    assert report["problems"] == report["untried"] == []


@pytest.mark.parametrize("activated", [True, False])
def test_conda_forges_pytorch_with_its_nvcc_and_gcc(axpy, activated):
    headers = ("libcublas-dev", "libcusparse-dev", "libcusolver-dev")
    prefix = conda("conda-cuda", "pip", "pytorch=*=cuda*", "cuda-nvcc", *headers)
    before = ("micromamba", "run", "-p", prefix) if activated else ()
    pip = (*before, prefix / "bin/python", "-m", "pip", "install", "-v", "--force-reinstall")
    printed = run(*pip, "--no-deps", axpy, "-C", "archs=9.0")
    assert "kernel.cu for 9.0" in printed and "cannot prove" not in printed
    assert ("conda-linux-gnu-c++" in printed) == activated
    assert evaluate(prefix / "bin/python", AXPY) == "[3.0, 3.0]"


def test_uv_into_a_conda_environment(axpy):
    python = conda("conda-cpu", "python=3.12", "pip", "pytorch=*=cpu_generic*") / "bin/python"
    printed = run(uv.find_uv_bin(), "pip", "install", "--python", python, axpy)
    assert not re.search(r"^ [-+~] torch", printed, re.M)
    assert evaluate(python, AXPY) == "[3.0, 3.0]"


def test_the_real_torch_on_pythonpath(axpy, tmp_path):
    import torch

    bare = Environment(tmp_path / "env", borrow=False)
    env = {"PYTHONPATH": Path(torch.__file__).parents[1]}
    bare.pip("install", axpy, "-C", "archs=9.0", env=env)
    assert bare.evaluate(AXPY, env=env) == "[3.0, 3.0]" and not list(bare.site.glob("torch*"))


def test_poetry(tmp_path, by_path):
    """Uses a fake torch, of a different release from the one that the project would fetch."""
    poetry = venv("poetry", "poetry").with_name("poetry")
    project = by_path(stand_in_project(tmp_path / "ext"))
    target, app = Environment(tmp_path / "env", borrow=False), tmp_path / "app"
    fakes.publish_torch(tmp_path, "2.10.0")
    manifest = f"""
        [project]
        name = "app"
        version = "1"
        requires-python = ">=3.10"
        dependencies = ["torch @ {next(tmp_path.glob("torch-*.whl")).as_uri()}"]
        [tool.poetry]
        package-mode = false
        """
    write_files(app, {"pyproject.toml": manifest})
    env = {"VIRTUAL_ENV": target.path, "POETRY_CACHE_DIR": tmp_path / "poetry"}
    run(poetry, "install", cwd=app, env=env)
    (app / "poetry.lock").unlink()  # so that only the environment shows which torch is used
    run(poetry, "add", project, cwd=app, env=env)
    check = "import demo, torch; print(demo.ANSWER, torch.__version__)"
    assert target.evaluate(check) == "42 2.10.0"

    fakes.install_torch(target.site, "2.11.0")
    run(*shlex.split(target.evaluate(check, status=1).partition("Build it again:")[2]))
    assert target.evaluate(check) == "42 2.11.0"

    # Here Poetry creates a new environment, and fills it from its lock file.
    env["POETRY_VIRTUALENVS_IN_PROJECT"] = "true"
    del env["VIRTUAL_ENV"]
    run(poetry, "-C", app, "install", env=env)
    assert evaluate(app / ".venv/bin/python", check) == "42 2.10.0"


def test_an_old_libstdcxx(tmp_path, by_path):
    prefix = conda("old-libstdcxx", "python=3.10", "pip", "libstdcxx-ng=11")
    python, project = prefix / "bin/python", by_path(answer_project(tmp_path / "p"))
    code = """#include <condition_variable>
        void wait(std::condition_variable& c, std::unique_lock<std::mutex>& l) { c.wait(l); }"""
    printed = install(python, write_files(project, {"csrc/wait.cpp": code}), status=1)
    assert re.search(r"GLIBCXX_3\.4\.3\d of libstdc\+\+.* up to 3\.4\.29", printed)
    assert f"conda install -p {prefix}" in printed

    install(python, project, env={"CXX": conda("gcc10", "gxx_linux-64=10") / CONDA_GXX})
    assert evaluate(python, ANSWER) == "42"


def test_the_oldest_gcc_that_is_asked_for_works(axpy):
    def with_gcc(release):
        compiler = conda(f"gcc{release}", f"gxx_linux-64={release}") / CONDA_GXX
        return {"CXX": compiler, "ARCHFIT_ARCHS": "9.0"}

    for release in (9, 10):
        (problem,) = problems_of(axpy, with_gcc(release))
        assert "gcc 11 or later" in problem["problem"]
        assert said_by_both(problem, build(axpy, with_gcc(release), status=2))
    assert "cannot prove" not in build(axpy, with_gcc(11))


def test_a_gcc_too_new_for_nvcc(axpy):
    env = {"NVCC_CCBIN": conda("gcc16", "gxx_linux-64=16") / CONDA_GXX, "CUDA_HOME": "pip"}
    (problem,) = problems_of(axpy, env)
    assert "accepts gcc up to 15" in problem["problem"] and "NVCC_CCBIN" in problem["problem"]
    assert said_by_both(problem, build(axpy, env, status=2))


def test_a_toolkit_newer_than_torchs_runtime(axpy):
    python = venv("t24", "torch==2.4.1", "numpy")
    toolkit = conda("cuda-12.8", "cuda-nvcc=12.8", "cuda-version=12.8")
    code = 'int as_cutlass_does() { return cudaGetDriverEntryPointByVersion("", 0, 0, 0); }'
    write_files(axpy, {"csrc/hopper.cu": code})
    assert "its own copy" in install(python, axpy, "archs=9.0", f"cuda-home={toolkit}")
    assert evaluate(python, AXPY) == "[3.0, 3.0]"


def test_torch_2_11_with_no_toolkit(axpy):
    python = venv("t211", "torch==2.11.0", "numpy")
    assert re.search(r"toolkit +13\.0\.88", install(python, axpy, "archs=9.0", "cuda-home=pip"))
    assert evaluate(python, AXPY) == "[3.0, 3.0]"


def test_sccache(tmp_path):
    sccache = conda("sccache", "sccache") / "bin/sccache"
    env = {"SCCACHE_DIR": tmp_path / "sccache", "SCCACHE_SERVER_UDS": tmp_path / "socket"}
    project = copy_sources(REPOSITORY / "examples/templated", tmp_path / "p")

    def cuda_hits(cache):
        build(project, env, archs="9.0", launcher=sccache, cache_dir=tmp_path / cache)
        stats = json.loads(run(sccache, "--show-stats", "--stats-format=json", env=env))["stats"]
        return stats["cache_hits"]["counts"].get("CUDA", 0), wheel_of(project).read_bytes()

    run(sccache, "--start-server", env=env)
    try:
        (cold, first), (warm, second) = cuda_hits("first"), cuda_hits("second")
    finally:
        run(sccache, "--stop-server", env=env)
    assert cold == 0 and warm >= 3 and first == second


def test_a_read_only_tree(tmp_path, by_path):
    project, target = by_path(answer_project(tmp_path / "p")), Environment(tmp_path / "env")
    mounting = 'mount --bind -o ro "$1" "$1" && shift && exec "$@"'
    pip = (sys.executable, "-m", "pip", "--python", target.python, "install", project)
    command = ("unshare", "--map-root-user", "--mount", "sh", "-c", mounting, "sh", project, *pip)
    assert "-C build-dir=DIR" in run(*command, status=1)
    run(*command, "-C", f"build-dir={tmp_path / 'build'}")
    assert target.evaluate(ANSWER) == "42"


def newest_glibc_headers():
    """Returns a sysroot with Debian unstable's glibc headers, fetched with a private apt state."""
    folder = WORK / "glibc"
    if not (folder / "usr/include").is_dir():
        source = "deb [trusted=yes] http://deb.debian.org/debian unstable main"
        write_files(folder, {"sources.list": source, "lists/partial/.keep": ""})
        places = {"Etc::SourceList": "sources.list", "Etc::SourceParts": "none"}
        places |= {"State::Lists": "lists", "Cache": "."}
        apt = ("apt-get", *(f"-oDir::{key}={folder / name}" for key, name in places.items()))
        run(*apt, "update")
        run(*apt, "download", "libc6-dev/unstable", "linux-libc-dev/unstable", cwd=folder)
        for package in folder.glob("*.deb"):
            run("dpkg", "-x", package, folder)
    return folder


def test_a_new_glibc(axpy, tmp_path):
    env = {"CUDAHOSTCXX": f"g++ --sysroot={newest_glibc_headers()}", "ARCHFIT_ARCHS": "9.0"}
    (problem,) = problems_of(axpy, {**env, "CUDA_HOME": "pip"})  # 13.0, beside this torch
    assert re.search(r"glibc 2\.\d+, is too new for CUDA 13\.0", problem["problem"])
    target = Environment(tmp_path / "env")
    assert re.search(r"toolkit +13\.2", target.pip("install", "-v", axpy, env=env))
    assert target.evaluate(AXPY) == "[3.0, 3.0]"
