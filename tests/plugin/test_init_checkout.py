"""Tests `archfit init` in a git checkout, where a clone of the result must be able to build."""

import os
import sys
import tarfile

import pytest

from archfit.support.files import read_toml
from support.packages import committed
from support.projects import write_files
from support.shell import TORCH, archfit, run

SCRIPT = """
    import os, sys, torch
    from setuptools import setup
    from setuptools.command.build_py import build_py
    from torch.utils.cpp_extension import CUDA_HOME, BuildExtension, CUDAExtension

    os.environ.setdefault("TORCH_CUDA_ARCH_LIST", "7.5;8.6+PTX;9.0a")
    version = ".".join("10")
    open("demo/version.py", "w").write(f"__version__ = {version!r}")
    open("csrc/operators.def", "w").write("ADD")
    if not os.path.lexists("demo/include"):
        os.symlink(os.path.abspath("third"), "demo/include")
    macros = [("TORCH", torch.__version__.split(".")[1])]
    if sys.platform == "linux" and os.path.isdir("verbs"):
        macros += [("VERBS", None)]

    class Modules(build_py):
        def find_package_modules(self, *arguments):
            return self.public(super().find_package_modules(*arguments))

        def public(self, modules):
            return modules

    setup(
        name="demo",
        version=version,
        packages=["demo"],
        install_requires=["torch[opt-einsum]>=2.5"],
        ext_modules=[
            CUDAExtension(
                "demo._C",
                ["csrc/k.cu"],
                include_dirs=["demo/include", f"{CUDA_HOME}/extras"],
                define_macros=macros,
                extra_link_args=[f"-L{CUDA_HOME}/lib64/stubs", "-L", f"{torch.__path__[0]}/lib"],
                runtime_library_dirs=[f"{CUDA_HOME}/lib64"],
                optional=True,
            )
        ],
        cmdclass={"build_ext": BuildExtension, "build_py": Modules},
    )
"""
FILES = {
    **dict.fromkeys(["csrc/k.cu", "demo/__init__.py", "third/a.h", "tools/backend.py"], ""),
    "setup.py": SCRIPT,
    "demo/version.py": "__version__ = '1.0'",  # left by an earlier build
    ".gitignore": "build*\nversion.py\n*.orig\n",
    "pyproject.toml": """
        [build-system]
        requires = []
        build-backend = "backend"
        backend-path = ["tools"]
    """,
}


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """Returns the project after `init --write`, its pyproject.toml, and the command's output."""
    root = committed(write_files(tmp_path_factory.mktemp("moved"), FILES))
    printed = archfit("init", "--write", cwd=root)
    return root, read_toml(root / "pyproject.toml"), printed


def test_no_path_leads_into_a_simulated_toolkit(converted):
    _, new, printed = converted
    (extension,) = new["tool"]["archfit"]["extensions"]
    toolkit = os.path.dirname(extension["include-dirs"][1])
    assert os.path.isfile(f"{toolkit}/bin/nvcc")
    assert extension["link-flags"] == [f"-Wl,-rpath,{toolkit}/lib64"]
    assert not [group for group in extension["flags"] if "toolkit" in group["when"]]
    assert f"the absolute path {toolkit}/lib64 may not exist" in printed


def test_the_scripts_default_gpus_and_torchs_extras_stay(converted):
    table = converted[1]["tool"]["archfit"]
    assert table["fallback-archs"] == ["7.5", "8.6+PTX", "9.0a"]
    assert (table["torch"], table["dependencies"]) == (">=2.5", ["torch[opt-einsum]"])


def test_what_the_script_wrote_is_saved_and_what_git_ignores_is_named(converted):
    root, new, printed = converted
    assert (root / "csrc/operators.def").read_text() == "ADD"
    assert os.readlink(root / "demo/include") == "../third"
    assert new["project"]["version"] == "1.0" and not (root / "demo/version.py.orig").exists()
    assert "setup.py generates csrc/operators.def, demo/include, demo/version.py, which" in printed
    assert "git ignores build_hooks/, demo/version.py, which a clone needs" in printed


@pytest.mark.parametrize(
    "note",
    [
        "the old build backend, backend, no longer runs",
        "the custom build step Modules.find_package_modules no longer runs",
        "demo._C was optional",
        "setup.py computes the version, which is now hard-coded as 1.0",
        f"TORCH={int(TORCH.split('.')[1]) + 2} depends on the torch version",
        "os.path.isdir('verbs')` was never taken",
    ],
)
def test_what_is_lost_has_a_note(converted, note):
    assert note in converted[2] and "Modules.public" not in converted[2]


def test_what_setup_cfg_takes_from_files_still_comes_from_them(tmp_path):
    files = {
        "a.cpp": "",
        "demo/__init__.py": "RELEASE = '1.0'",
        **dict.fromkeys(["README.md", "NEWS.md"], "Old"),
        "all.txt": "rich",
        "points.ini": "[console_scripts]\ndemo = demo:main\n",
        "setup.py": "from setuptools import *; setup(ext_modules=[Extension('_C', ['a.cpp'])])",
        "setup.cfg": """
            [metadata]
            name = demo
            version = attr: demo.RELEASE
            long_description = file: README.md, NEWS.md
            long_description_content_type = text/markdown
            [options]
            packages = demo
            entry_points = file: points.ini
            [options.extras_require]
            all = file: all.txt
        """,
    }
    root = write_files(tmp_path / "project", files)
    printed = archfit("init", "--write", cwd=root)
    assert "reads all.txt; later edits to that file will not be picked up" in printed
    write_files(root, {"demo/__init__.py": "RELEASE = '2.0'", "NEWS.md": "New"})
    run(sys.executable, "-m", "build", "--sdist", "--no-isolation", "-x", "-o", tmp_path, cwd=root)
    with tarfile.open(tmp_path / "demo-2.0.tar.gz") as archive:
        metadata = archive.extractfile("demo-2.0/PKG-INFO").read().decode()
        assert b"demo:main" in archive.extractfile("demo-2.0/demo.egg-info/entry_points.txt").read()
    assert "text/markdown" in metadata and metadata.split()[-2:] == ["Old", "New"]


@pytest.mark.parametrize(
    ("arguments", "table"),
    [
        ("use_scm_version={'write_to': 'stamp.py'}", ""),
        ("", "[tool.setuptools_scm]\nversion_file = 'stamp.py'"),
    ],
)
def test_the_file_that_setuptools_scm_writes_is_not_missed(tmp_path, arguments, table):
    script = f"""
        from setuptools import Extension, setup
        open("stamp.py", "w").close()  # in its place
        setup(name="demo", ext_modules=[Extension("_C", ["a.cpp"])], {arguments})
    """
    files = {"a.cpp": "", "setup.py": script, "pyproject.toml": table, ".gitignore": "stamp.py"}
    assert "stamp.py" not in archfit("init", "--write", cwd=committed(write_files(tmp_path, files)))
