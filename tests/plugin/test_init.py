"""Tests `archfit init`, and both ways for its result to get archfit: a copy and a pinned URL."""

import email
import json
import shutil
import sys
import tarfile

import pytest

from archfit.init.archfit_source import COPY_REQUIREMENTS, build_system
from archfit.support.files import read_toml
from support import fakes
from support.packages import committed
from support.projects import edit_project, stand_in_project, write_files
from support.shell import PLUGIN, REPOSITORY, TORCH, Environment, archfit, copy_sources, run

MODULE = (REPOSITORY / "tests/fixtures/answer.cpp").read_text()
FILES = {
    "csrc/module.cpp": MODULE + "int answer() { return TENS + ONES; }\n",
    "csrc/kernel.cu": "__global__ void kernel() {}\n",
    "include/tens.h": "#define TENS 40\n",
    "src/mover/__init__.py": "from ._C import ANSWER\nfrom .stamp import STAMP\n",
    "src/mover/data.txt": "",
    "README.rst": "Mover\n=====\n",
    "pyproject.toml": """
        # And this.
        [build-system]
        requires = ["torch"]

        # Keep this.
        [tool.ruff]
        line-length = 80
    """,
}


def files_of(root):
    return {str(p.relative_to(root)): p.read_bytes() for p in root.rglob("*") if p.is_file()}


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """Returns the project after `init --write`, its files before that, and the command's output."""
    root = tmp_path_factory.mktemp("moved") / "the project"
    write_files(copy_sources(REPOSITORY / "tests/fixtures/to_move", root), FILES)
    before = files_of(root)
    return root, before, archfit("init", "--write", cwd=root)


def test_no_file_is_lost(converted):
    root, before, _ = converted
    renamed = {"setup.py": "setup_legacy.py", "pyproject.toml": "pyproject.toml.orig"}
    assert {name: files_of(root)[renamed.get(name, name)] for name in before} == before
    text = (root / "pyproject.toml").read_text()
    assert text.lstrip().startswith("# And this.\n[build-system]\n")
    assert "# Keep this.\n[tool.ruff]\nline-length = 80" in text
    assert "has archfit's extensions already" in archfit("init", "--write", cwd=root, status=2)


def test_the_scripts_branches_become_conditions(converted):
    assert read_toml(converted[0] / "pyproject.toml")["tool"]["archfit"] == {
        "package": "mover",
        "torch": ">=2.5",
        "tested-torch": [TORCH],
        "dependencies": ['jinja2; python_version >= "3"'],
        "toolkit": ">=11.8",
        "min-arch": "8.0",
        "fallback-archs": ["8.0", "9.0"],
        "hand-over": {"script": "setup_legacy.py", "requires": ["torch"]},
        "options": {
            "debug": {"default": False, "env": "MOVER_DEBUG"},
            "with-ones": {"default": True, "env": "WITH_ONES"},
        },
        "flags": [{"link-flags": ["-s"]}],
        "extensions": [
            {
                "name": "mover._C",
                "sources": ["csrc/module.cpp", "csrc/*.cu"],
                "include-dirs": ["include"],
                "define-macros": ['TITLE="a b"'],
                "cxx-flags": ["-include", "include/tens.h"],
                "flags": [
                    {"when": {"torch": ">=2.9"}, "define-macros": ["NEW_TORCH"]},
                    {"when": {"with-ones": True}, "define-macros": ["ONES=2"]},
                    {"when": {"cuda": True}, "define-macros": ["WITH_CUDA"]},
                    {"when": {"toolkit": ">=12.4,<12.6"}, "nvcc-flags": ["-Xptxas", "-O2"]},
                    {"when": {"debug": True}, "cxx-flags": ["-g"]},
                ],
            },
            {
                "name": "mover._hopper",
                "when": {"cuda": True},
                "archs": ["9.0a"],
                "sources": ["csrc/*.cu"],
            },
        ],
    }


def test_it_says_what_it_could_not_carry_over(converted):
    root, _, printed = converted
    assert all(line.startswith("archfit: ") for line in printed.splitlines()), printed
    notes = [line.partition("not carried over: ")[2] for line in printed.splitlines()]
    assert list(filter(None, notes)) == [
        "the custom build step Build.build_extensions no longer runs; "
        "the flags that it adds were kept",
        "setup.py generates src/mover/stamp.py, which builds will not regenerate",
        "fallback-archs is a guess, since setup.py fails without a GPU: line 42: RuntimeError: "
        "the script asks for GPU 0; this build has no such target",
        "no option replaces $EXTRA_FLAGS: setup.py copies its value into the build",
        "line 26: the branch `if os.path.exists('vendor/blas')` was never taken",
        "the branches for other platforms (line 28) were not taken; "
        "ROCm, Windows and macOS still build with the old script",
    ]
    assert "# - no option replaces $EXTRA_FLAGS" in (root / "pyproject.toml").read_text()


def test_the_plan_shows_extensions_what_is_left_out_and_commands(converted):
    printed = archfit("plan", "--archs", "8.0", "--commands", cwd=converted[0])
    lines = [" ".join(line.split()) for line in printed.splitlines()]
    assert {"mover._C 2 8.0", "mover._hopper 0 left out"} <= set(lines)
    assert "mover._hopper csrc/kernel.cu it is for 9.0a, not for 8.0" in lines
    assert "code=sm_80" in lines[lines.index("# csrc/kernel.cu for 8.0") + 1]
    assert not (converted[0] / "build").exists()


@pytest.mark.slow
def test_its_sdist_holds_the_copy_and_installs_with_the_same_metadata(converted, tmp_path, offline):
    project = shutil.copytree(converted[0], tmp_path / "project")
    run(sys.executable, "-m", "build", "--sdist", "--no-isolation", "-x", cwd=project)
    with tarfile.open(sdist := project / "dist" / "mover-1.2.tar.gz") as archive:
        assert "mover-1.2/setup_legacy.py" in archive.getnames()
    user = Environment(tmp_path / "env")
    user.pip("install", "--no-cache-dir", "-C", "archs=9.0", sdist, env=offline)
    assert user.evaluate("import torch, mover; print(mover.ANSWER, mover.STAMP)") == "42 generated"
    assert (user.site / "mover/data.txt").is_file() and not (user.site / "archfit").exists()
    info = user.site / "mover-1.2.dist-info"
    metadata = email.message_from_string((info / "METADATA").read_text())
    assert [metadata[key] for key in ("Summary", "Author", "License", "Requires-Python")] == [
        'Moves "things"',
        "The maintainers",
        "MIT",
        ">=3.10",
    ]
    assert metadata.get_payload().strip() == FILES["README.rst"].strip()
    assert metadata.get_all("Provides-Extra") == ["all", "none"]
    assert f"torch=={TORCH}" in metadata.get_all("Requires-Dist")
    points = (info / "entry_points.txt").read_text()
    assert "mover = mover:main" in points and "[mover.plugins]\na = mover:ANSWER" in points


def test_a_project_table_is_kept_and_printing_changes_nothing(tmp_path):
    files = {
        "a.cpp": "",
        "requirements.txt": "numpy\n",
        "pyproject.toml": """
            [project]
            name = "kept"  # by hand
            dynamic = ["version", "description"]
            dependencies = ["torch<3", "rich"]
        """,
        "setup.py": """
            from setuptools import Extension, setup
            modules = [Extension("plain", ["a.cpp"]), Extension("other", ["b.rs"])]
            setup(version="3+abc", description="From the script", ext_modules=modules)
        """,
    }
    before = files_of(write_files(tmp_path / "p", files))
    url = "git+https://example.invalid/archfit@0123abc"
    command = f'"$0" -m archfit init --archfit-url {url} > ../new.toml'
    said = run("sh", "-c", command, sys.executable, cwd=tmp_path / "p", env={"PYTHONPATH": PLUGIN})
    assert files_of(tmp_path / "p") == before
    assert "the extension other was not converted: archfit cannot compile b.rs" in said
    assert "the version loses its label +abc" in said
    new = read_toml(tmp_path / "new.toml")
    assert new["build-system"]["requires"] == [f"archfit @ {url}#subdirectory=build_hooks"]
    assert new["project"] == {
        "name": "kept",
        "dynamic": ["dependencies"],
        "version": "3",
        "description": "From the script",
    }
    table = new["tool"]["archfit"]
    assert (table["torch"], table["dependencies"]) == (">=2.4,<3", ["rich"])
    assert table["extensions"] == [
        {"name": "plain", "sources": [{"path": "a.cpp", "torch": False}]}
    ]


@pytest.mark.parametrize(
    ("files", "arguments", "message"),
    [
        ({"a.txt": ""}, (), "has no setup.py"),
        ({"setup.py": "#", "setup_legacy.py": ""}, (), "setup_legacy.py is in the way"),
        ({"setup.py": "#", "build_hooks/archfit/a": ""}, (), "archfit is in the way"),
        ({"setup.py": "#"}, ("--archfit-url", "archfit"), "which is not a URL"),
        ({"setup.py": "#", "pyproject.toml": "tool = 3"}, (), "tool is 3"),
        ({"setup.py": "import setuptools; setuptools.setup()"}, (), "the project has no name"),
        ({"setup.py": "\nimport absent"}, (), "line 2: ModuleNotFoundError"),
    ],
)
def test_a_refusal_changes_nothing(tmp_path, files, arguments, message):
    before = files_of(write_files(tmp_path, files))
    assert message in archfit("init", "--write", *arguments, cwd=tmp_path, status=2)
    assert files_of(tmp_path) == before


def test_a_copy_needs_what_this_repository_builds_with():
    requires = read_toml(REPOSITORY / "pyproject.toml")["build-system"]["requires"]
    assert set(COPY_REQUIREMENTS) == set(requires)


@pytest.mark.parametrize(
    ("repository", "is_used"),
    [("https://example.invalid/archfit", True), ("file:///archfit", False)],
)
def test_the_git_url_of_this_archfit_is_used_unless_it_is_local(tmp_path, repository, is_used):
    copy_sources(PLUGIN / "archfit", tmp_path / "archfit")
    origin = {"url": repository, "vcs_info": {"vcs": "git", "commit_id": "0123abc"}}
    info = {"METADATA": "Name: archfit\nVersion: 1\n", "direct_url.json": json.dumps(origin)}
    write_files(tmp_path / "archfit-1.dist-info", info)
    code = "from archfit.init import archfit_source as d; print(d.installed_from_git())"
    printed = run(sys.executable, "-c", code, cwd=tmp_path).strip()
    assert printed == (f"git+{repository}@0123abc" if is_used else "None")


@pytest.mark.slow
def test_a_pinned_git_url_from_an_sdist(tmp_path, offline):
    repository = committed(copy_sources(PLUGIN, tmp_path / "archfit" / "build_hooks").parent)
    commit = run("git", "rev-parse", "HEAD", cwd=repository).strip()
    (repository / "build_hooks/archfit/backend.py").write_text("raise SystemExit('not pinned')")
    committed(repository)
    project = stand_in_project(tmp_path / "project")
    (requirement,) = build_system(f"git+{repository.as_uri()}@{commit}")["requires"]
    edit_project(project, '["archfit"]', f'["{requirement}"]')
    code = "import archfit.backend as b; b.build_sdist('dist')"
    run(sys.executable, "-c", code, cwd=project, env={"PYTHONPATH": PLUGIN})
    user = Environment(tmp_path / "env", borrow=False)
    fakes.install_torch(user.site)
    user.pip("install", "--no-cache-dir", project / "dist" / "demo-1.0.tar.gz", env=offline)
    assert user.evaluate("import demo; print(demo.ANSWER)") == "42"
