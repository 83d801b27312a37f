"""Every way of installing. The project builds against a stand-in torch, which takes no time."""

import sys
import tarfile
import zipfile

import pytest
import uv

from support import fakes
from support.builds import build, build_in_place, evaluate, wheel_of
from support.projects import stand_in_project, write_files, write_project
from support.shell import PLUGIN, REPOSITORY, Environment, archfit, run

CHECK = "import demo; print(demo.ANSWER, demo.BUILD['torch']['version'])"
UV = (uv.find_uv_bin(), "--no-cache")


@pytest.fixture
def project(tmp_path):
    return stand_in_project(tmp_path / "the project")


@pytest.fixture
def target(tmp_path):
    """An environment with torch 2.10.0 and nothing else."""
    environment = Environment(tmp_path / "the env", borrow=False)
    fakes.install_torch(environment.site, "2.10.0+cu130")
    return environment


@pytest.fixture
def index_with_torch(tmp_path, offline):
    """Variables under which torch 2.9.0 can be fetched."""
    fakes.publish_torch(tmp_path, "2.9.0")
    return {**offline, "PIP_FIND_LINKS": f"{offline['PIP_FIND_LINKS']} {tmp_path}"}


def test_the_plugins_wheel_holds_every_file_of_the_checkout(wheelhouse):
    """Otherwise the two would count as different releases, and share no stored build."""
    with zipfile.ZipFile(next(wheelhouse.glob("archfit-*.whl"))) as wheel:
        packed = {name for name in wheel.namelist() if name.startswith("archfit/")}
    files = (file for file in (PLUGIN / "archfit").rglob("*") if file.is_file())
    assert packed == {str(file.relative_to(PLUGIN)) for file in files if file.suffix != ".pyc"}


def test_the_plugin_alone_needs_no_torch_and_no_compiler(tmp_path, offline):
    environment = Environment(tmp_path / "env", borrow=False)
    environment.pip("install", "archfit", env=offline)
    command = environment.path / "bin" / "archfit"
    version = environment.evaluate("import importlib.metadata as m; print(m.version('archfit'))")
    assert run(command, "--version") == f"archfit {version}\n"
    printed = run(command, "doctor", cwd=tmp_path, env={"PATH": ""})
    assert "no C++ compiler" in printed and ["archfit", version] in map(
        str.split, printed.split("\n")
    )
    settings = ("--project", REPOSITORY, "--torch-version", "2.4.1", "--archs", "9.0")
    run(command, "render", "--out", tmp_path / "out", *settings, env={"PATH": ""})
    assert "sm90" in (tmp_path / "out" / "device_config.h").read_text()


def test_without_its_extra_each_command_names_what_it_lacks(tmp_path, offline):
    environment = Environment(tmp_path / "env", borrow=False)
    environment.pip("install", "archfit", env=offline)
    installed = {path.name.partition("-")[0] for path in environment.site.glob("*.dist-info")}
    needed = {"archfit", "setuptools", "jinja2", "markupsafe", "packaging", "pybind11"}
    assert set(map(str.lower, installed)) - {"tomli"} == needed

    def refusal(*arguments):
        return run(environment.path / "bin/archfit", *arguments, cwd=tmp_path, status=2)

    assert "pip install tomlkit" in refusal("init")
    assert "pip install ray" in refusal("tune", "--project", REPOSITORY, "--ray", "127.0.0.1:1")
    plot = "from archfit.bench import main; main([], ['--plot', 'a.png'])"
    assert "pip install matplotlib" in run(environment.python, "-c", plot, cwd=tmp_path, status=2)
    assert "pip install 'pip>=23'" in refusal("install", "--archs", "9.0", "demo")
    environment.pip("install", "pip==22.0.2")
    assert "pip install 'pip>=23'" in refusal("install", "--archs", "9.0", "demo")
    environment.pip("install", "pip==23.2.1")
    write_files(tmp_path, {"environment.yml": "dependencies: []"})
    assert "pip install pyyaml" in refusal("install", "--archs", "9.0", "-r", "environment.yml")


def test_old_pip_builds_against_the_installed_torch(project, tmp_path, offline):
    environment = Environment(tmp_path / "env", borrow=False)
    fakes.install_torch(environment.site, "2.10.0+cu130")
    environment.pip("install", "pip==23.2.1")
    run(environment.python, "-m", "pip", "install", project, "-C", "ones=7", env=offline)
    assert environment.evaluate(CHECK) == "47 2.10.0"

    fakes.install_torch(environment.site, "2.11.0+cu130")
    printed = environment.evaluate(CHECK, status=1)
    assert "built for torch 2.10.0" in printed and "this is torch 2.11.0" in printed
    assert f"--no-cache-dir '{project}'" in printed


def test_without_isolation_or_activation(project, target, offline):
    target.pip("install", "archfit", env=offline)
    system = "/usr/bin:/bin"
    printed = target.pip(
        "install", "-v", "--no-build-isolation", project, env={**offline, "PATH": system}
    )
    assert "the build environment" in printed and target.evaluate(CHECK) == "42 2.10.0"


def test_pips_venv_isolation(project, target, offline):
    printed = target.pip("install", "-v", "--use-feature=venv-isolation", project, env=offline)
    assert "being installed into" in printed and target.evaluate(CHECK) == "42 2.10.0"


def test_uvs_match_runtime(project, tmp_path, wheelhouse, index_with_torch):
    path = project / "pyproject.toml"
    recipe = f"""
        [tool.uv]
        extra-build-dependencies.demo = [{{ requirement = "torch", match-runtime = true }}]
        index = [{{ url = "{tmp_path.as_uri()}", default = true }}]
        """
    link = '<a href="../torch-2.9.0-py3-none-any.whl">torch-2.9.0-py3-none-any.whl</a>'
    write_files(tmp_path, {"torch/index.html": link})
    text = path.read_text().replace('dynamic = ["dependencies"]', 'dependencies = ["torch>=2.4"]')
    path.write_text(text.replace('["2.9.0"]', '["2.14.1"]') + recipe)
    run(*UV, "sync", "--offline", "-f", wheelhouse, "--python", sys.executable, cwd=project)
    assert run(project / ".venv/bin/python", "-c", CHECK).strip() == "42 2.9.0"
    (metadata,) = project.glob(".venv/lib/*/site-packages/demo-*/METADATA")
    assert "Requires-Dist: torch>=2.4" in metadata.read_text()


def test_uv_sync_follows_a_torch_upgrade_and_an_edit(project, tmp_path, wheelhouse):
    """With dynamic dependencies, and with uv's cache, which is where stale builds come from."""
    path, app = project / "pyproject.toml", tmp_path / "app"
    path.write_text(path.read_text() + '[tool.uv]\ncache-keys = [{ file = "include/**" }]')
    manifest = """
        project = { name = "app", version = "1", dependencies = ["demo", "torch==VERSION"] }
        [tool.uv]
        sources.demo = { path = "../the project" }
        extra-build-dependencies.demo = ["torch==VERSION"]
        """
    for version, tens in (("2.10.0", 40), ("2.11.0", 40), ("2.11.0", 50)):
        fakes.publish_torch(tmp_path, version)
        write_files(app, {"pyproject.toml": manifest.replace("VERSION", version)})
        if tens != 40:
            write_files(project, {"include/tens.h": f"#define TENS {tens}\n"})
        sources = ("--no-index", "-f", wheelhouse, "-f", tmp_path, "--cache-dir", tmp_path / "uv")
        run(UV[0], "sync", *sources, "--python", sys.executable, cwd=app)
        assert run(app / ".venv/bin/python", "-c", CHECK).strip() == f"{tens + 2} {version}"


def test_editable(project, target, offline):
    target.pip("install", "-e", project, env=offline)
    (project / "demo" / "later.py").write_text("")
    assert target.evaluate(f"import demo.later; {CHECK}") == "42 2.10.0"
    assert (project / "demo" / "_archfit.py").is_file()


def test_with_no_torch_one_is_fetched_and_required(project, tmp_path, index_with_torch):
    environment = Environment(tmp_path / "env", borrow=False)
    environment.pip("install", project, env=index_with_torch)
    assert environment.evaluate(CHECK) == "42 2.9.0"


def test_python_m_build_and_then_its_sdist(project, target, offline):
    settings = (f"-Cpython={target.python}", "-Clocal-version=auto")
    run(sys.executable, "-m", "build", *settings, cwd=project, env=offline)
    assert wheel_of(project).name.startswith("demo-1.0+cu130.torch2.10.0-")
    with zipfile.ZipFile(wheel_of(project)) as wheel:
        assert b"Requires-Dist: torch==2.10.0" in wheel.read(
            "demo-1.0+cu130.torch2.10.0.dist-info/METADATA"
        )
    with tarfile.open(sdist := project / "dist" / "demo-1.0.tar.gz") as archive:
        assert b"Requires-Dist: torch>=2.4" in archive.extractfile("demo-1.0/PKG-INFO").read()
    target.pip("install", "--no-cache-dir", sdist, env=offline)
    assert target.evaluate(CHECK) == "42 2.10.0"


def test_a_git_url(project, target, offline):
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for command in (("init",), ("add", "."), (*identity, "commit", "-m", "all")):
        run("git", *command, cwd=project)
    target.pip("install", "--no-cache-dir", f"git+{project.as_uri()}", env=offline)
    assert target.evaluate(CHECK) == "42 2.10.0"


def test_offline_from_what_requirements_lists(project, target, tmp_path, index_with_torch):
    listed = archfit("requirements", "--all", "--python", target.python, cwd=project)
    assert listed.split() == ["archfit", "torch==2.10.0"]
    (tmp_path / "list").write_text(listed.replace("2.10.0", "2.9.0"))
    target.pip("download", "-r", tmp_path / "list", "-d", tmp_path / "house", env=index_with_torch)
    environment = Environment(tmp_path / "env", borrow=False)
    environment.pip(
        "install", project, env={"PIP_NO_INDEX": 1, "PIP_FIND_LINKS": tmp_path / "house"}
    )
    assert environment.evaluate(CHECK) == "42 2.9.0"


def test_the_requirement_metadata_and_sdist_hooks_need_no_nvcc_or_gpu(example, fake_driver):
    code = (
        "import archfit.backend as b; print(b.get_requires_for_build_wheel());"
        "b.prepare_metadata_for_build_wheel('.'); b.build_sdist('.')"
    )
    env = {
        **fake_driver,
        "FAKE_INIT": "crash",
        "PYTHONPATH": PLUGIN,
        "PATH": "",
        "CUDA_HOME": "/none",
    }
    project = example("conventional")
    assert run(sys.executable, "-c", code, cwd=project, env=env).count("[]\n") == 1
    with tarfile.open(next(project.glob("*.tar.gz"))) as archive:
        assert any(name.endswith("csrc/kernel.cu") for name in archive.getnames())


def test_a_top_level_module_from_setup_py_beside_another_builder(tmp_path):
    module = (REPOSITORY / "tests/fixtures/answer.cpp").read_text()
    files = {
        "top.cpp": module + "int answer() { return N; }",
        "other/__init__.py": "",
        "setup.py": """
            import archfit, setuptools
            ours = archfit.Extension("_C", ["top.cpp"], define_macros=[("N", 1)])
            theirs = setuptools.Extension("other._C", ["top.cpp"], define_macros=[("N", "2")])
            archfit.setup(ext_modules=[ours, theirs], packages=["other"])
            """,
    }
    project, code = (
        write_project(tmp_path, "", files),
        "import _C, other._C as o; print(_C.ANSWER, o.ANSWER)",
    )
    build(project)
    assert evaluate(project, code) == "1 2"
    build_in_place(project)
    assert run(sys.executable, "-c", code, cwd=project).strip() == "1 2"


@pytest.mark.slow
def test_the_conventional_example_with_the_real_torch(example, tmp_path, offline):
    environment = Environment(tmp_path / "env")
    (tmp_path / "build_hooks").symlink_to(PLUGIN)
    project = example("conventional", "examples/conventional")
    printed = environment.pip("install", "-v", project, "-C", "archs=9.0", env=offline)
    assert "archfit-0." not in printed  # no index is asked for that name
    assert "the environment being installed into" in printed
    code = "import axpy, torch; print(axpy.axpy(2, torch.ones(2), torch.ones(2)).tolist())"
    assert environment.evaluate(code) == "[3.0, 3.0]"
