"""ROCm, Windows and macOS take the project's own builder. They are simulated: no compiler runs."""

import email
import json
import sys
import tarfile
import zipfile

import pytest

from support import fakes
from support.builds import wheel_of
from support.projects import extension, write_project
from support.shell import PLUGIN, Environment, archfit, run

# setuptools is loaded, and later run, on the real system. archfit sees one without Linux's parts.
ON_ANOTHER_SYSTEM = """
import os, signal, sys, sysconfig, setuptools.build_meta, jinja2, uuid
sysconfig.get_config_vars()
for name in ("fcntl", "resource", "pwd", "grp", "termios"):
    sys.modules[name] = None
for name in ("sched_getaffinity", "killpg", "fork", "mkfifo", "getppid"):
    delattr(os, name)
del signal.SIGKILL
sys.platform = {system!r}
"""
OWN_SCRIPT = """
    import sys
    sys.platform = "linux"
    import setuptools, torch
    open("demo.py", "w").write(f"BUILT_WITH = {torch.__version__!r}")
    setuptools.setup(py_modules=["demo"], install_requires=["own"])
    assert not [name for name in sys.modules if name.startswith("archfit.compiling")]
"""
TABLE = 'torch = ">=2.4"\ndependencies = ["numpy"]\n'
HAND_OVER = 'hand-over = { script = "own.py", requires = ["torch", "wheel"] }\n'


@pytest.fixture(scope="module")
def users(tmp_path_factory):
    """Interpreters with one torch each."""
    made = {}
    for name, build in {"rocm": ("2.9.1+rocm6.4", None, "6.4"), "cuda": ("2.9.1+cu130",)}.items():
        made[name] = Environment(tmp_path_factory.mktemp(name), borrow=False)
        fakes.install_torch(made[name].site, *build)
    return made


def call(project, hook, platform, users, status=0):
    system = {"windows": "win32", "macos": "darwin"}.get(platform)
    user = users["rocm" if platform == "rocm" else "cuda"]
    given = {} if system else {"python": str(user.python)}
    arguments = f"{given!r}" if hook.startswith("get_") else f"'dist', {given!r}"
    code = ON_ANOTHER_SYSTEM.format(system=system) if system else ""
    code += f"import archfit.backend as b; print(b.{hook}({arguments}))"
    env = {"PYTHONPATH": f"{PLUGIN}:{user.site}"}
    return run(sys.executable, "-c", code, cwd=project, env=env, status=status)


def contents(project):
    with zipfile.ZipFile(wheel_of(project)) as wheel:
        return wheel.read("demo.py").decode(), wheel.read("demo-1.0.dist-info/METADATA").decode()


def requirements(metadata):
    return email.message_from_string(metadata).get_all("Requires-Dist")


def with_kernel(root, table, files):
    return write_project(root, TABLE + table + extension('"k.cu"'), {"k.cu": "", **files})


@pytest.mark.parametrize("platform", ["rocm", "windows", "macos"])
def test_the_named_script_builds_with_the_users_torch(tmp_path, users, platform):
    project = with_kernel(tmp_path, HAND_OVER, {"own.py": OWN_SCRIPT})
    assert call(project, "get_requires_for_build_wheel", platform, users).strip() == "['wheel']"
    printed = call(project, "build_wheel", platform, users)
    assert f"this is {platform}, so own.py builds demo" in printed and "plan for" not in printed
    module, metadata = contents(project)
    assert ("rocm" in module) == (platform == "rocm")
    assert requirements(metadata) == ["own", "torch>=2.4"]


def test_the_table_gives_the_dependencies_to_a_script_that_has_none(tmp_path, users):
    script = OWN_SCRIPT.replace(', install_requires=["own"]', "")
    project = with_kernel(tmp_path, HAND_OVER, {"own.py": script})
    call(project, "build_wheel", "rocm", users)
    assert requirements(contents(project)[1]) == ["numpy", "torch>=2.4"]


def test_the_plan_names_the_script_that_builds_for_rocm(tmp_path, users):
    project = with_kernel(tmp_path, HAND_OVER, {"own.py": OWN_SCRIPT})
    printed = archfit("plan", "--python", users["rocm"].python, cwd=project, status=2)
    assert "own.py builds demo by itself" in printed


@pytest.mark.parametrize("platform", ["rocm", "macos"])
def test_a_script_that_gives_archfit_nothing_is_left_alone(tmp_path, users, platform):
    script = (
        f"""
    import archfit
    assert archfit.facts().platform == {platform!r}"""
        + OWN_SCRIPT
    )
    project = write_project(tmp_path, TABLE, {"setup.py": script})
    call(project, "build_wheel", platform, users)
    assert "BUILT_WITH" in contents(project)[0]


@pytest.mark.parametrize(
    ("platform", "table"),
    [("windows", ""), ("rocm", ""), ("macos", HAND_OVER.replace("{", '{ platforms = ["rocm"],'))],
)
def test_a_platform_that_nothing_serves_is_refused(tmp_path, users, platform, table):
    project = with_kernel(tmp_path, table, {"own.py": OWN_SCRIPT})
    assert "[tool.archfit.hand-over]" in call(project, "build_wheel", platform, users, status=2)


def test_archfits_extension_is_refused_on_rocm(tmp_path, users):
    script = "import archfit; archfit.setup(ext_modules=[archfit.Extension('_C', ['k.cu'])])"
    project = write_project(tmp_path, TABLE, {"setup.py": script, "k.cu": ""})
    assert "facts().platform" in call(project, "build_wheel", "rocm", users, status=2)


@pytest.mark.parametrize("script", ["own.py", "setup.py"])
def test_on_linux_that_script_is_packed_and_never_run(tmp_path, users, script):
    files = {script: "raise SystemExit('CUDAExtension')"}
    project = with_kernel(tmp_path, HAND_OVER.replace("own.py", script), files)
    (project / "dist").mkdir()
    call(project, "prepare_metadata_for_build_wheel", "linux", users)
    call(project, "build_sdist", "linux", users)
    with tarfile.open(project / "dist" / "demo-1.0.tar.gz") as sdist:
        assert f"demo-1.0/{script}" in sdist.getnames()


LEFTOVER = """
    from setuptools import Extension as CUDAExtension, setup
    setup(ext_modules=[CUDAExtension("demo._C", ["k.cu"])])
"""


def test_a_leftover_script_points_to_init(tmp_path, users):
    bare = write_project(tmp_path / "bare", TABLE, {"setup.py": LEFTOVER})
    assert "archfit init --write" in call(bare, "build_wheel", "linux", users, status=2)
    (bare / "pyproject.toml").unlink()
    assert "archfit init --write" in archfit("plan", cwd=bare, status=2)

    both = with_kernel(tmp_path / "both", "", {"setup.py": LEFTOVER})
    assert "setup.py still uses torch's" in "".join(fakes.plan(both, {"archs": "9.0"}).notices)
    printed = call(both, "build_wheel", "linux", users, status=2)
    assert (
        "both setup.py and pyproject.toml declare demo._C" in printed and "archfit init" in printed
    )

    (both / "setup.py").write_text("import sys; sys.modules['torch'] = None; import torch")
    printed = call(both, "build_wheel", "linux", users, status=2)
    assert "archfit init" in printed and "Traceback" not in printed


def test_facts_are_those_of_the_plan(tmp_path, users):
    script = """
        import json, sys, archfit
        facts = archfit.facts()
        seen = [facts.platform, facts.torch.version, facts.torch.version >= "2.10", facts.cuda]
        seen += [facts.toolkit.version, facts.archs, [t.name for t in facts.targets], facts.options]
        json.dump(seen, open("seen.json", "w"))
        assert "torch" not in sys.modules
        sources = [f"k{target.number}.cu" for target in facts.targets]
        archfit.setup(ext_modules=[archfit.Extension("_C", sources)])
    """
    files = {"setup.py": script, "k80.cu": "", "k90.cu": ""}
    project = write_project(tmp_path / "demo", TABLE + "options.tile = 1", files)
    toolkit = fakes.install_toolkit(tmp_path / "cuda")
    settings = ("--python", users["cuda"].python, "--cuda-home", toolkit, "--archs", "9.0+PTX")
    plan = archfit("plan", "--json", "--project", "demo", *settings, "--tile", "4", cwd=tmp_path)
    assert [source["name"] for source in json.loads(plan)["sources"]] == ["k90.cu"]
    expected = ["linux", "2.9.1", False, True, "13.0.88", ["9.0+PTX"], ["sm90"], {"tile": 4}]
    assert json.loads((project / "seen.json").read_text()) == expected
