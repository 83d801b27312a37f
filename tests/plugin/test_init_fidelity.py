"""Tests that `archfit init`'s result builds what setup.py built, or that a note says otherwise."""

import sys
import tarfile

import pytest

from archfit.support.files import read_toml
from support import fakes
from support.projects import write_files
from support.shell import Environment, archfit, run

SCRIPT = """
    import os, platform, sys
    from setuptools import setup
    from torch.utils.cpp_extension import CUDA_HOME, BuildExtension, CppExtension, CUDAExtension

    here = os.path.dirname(os.path.abspath(__file__))
    open("demo/made.json", "w").write("{}")
    macros = [("KERNELS", f'"{here}/kernels"')]
    macros += [("FAST", None)] if os.getenv("DEMO_FAST", "ON") == "ON" else []
    macros += [("TRACE", None)] if os.getenv("DEMO_TRACE") else []
    macros += [("EXACT", None)] if os.getenv("DEMO_MODE", "exact") == "exact" else []
    debug = ["-O0"] if os.getenv("DEMO_DEBUG", "0") == "1" else []
    if sys.platform == "linux" and platform.machine() == "riscv64":
        macros += [("RISCV", None)]

    def flags(own, *gpus):
        codes = [f"-gencode=arch=compute_{gpu},code=sm_{gpu}" for gpu in gpus]
        return {"cxx": own, "nvcc": ["-O3", "-Xptxas", "-O3", "--use_fast_math", *codes]}

    modules = [
        (CUDAExtension if CUDA_HOME else CppExtension)(
            "_both",
            ["a.cpp", "k.cu"] if CUDA_HOME else ["a.cpp"],
            define_macros=macros,
            extra_compile_args=flags(["-DX", "-UX", "-DX", "-O2", *debug], "80", "90a"),
            py_limited_api=os.getenv("DEMO_ABI3") == "1",
        )
    ]
    if CUDA_HOME:
        own = flags([*debug, "-O1"], "90")
        modules += [CUDAExtension("_hopper", ["a.cpp", "k.cu"], extra_compile_args=own)]

    class Build(BuildExtension):
        def build_extensions(self):
            self.compiler.add_library("z")
            self.compiler.compiler_so.append("-ffp-contract=off")
            super().build_extensions()

    setup(
        name="demo",
        version=open("VERSION").read().strip(),
        install_requires=open("requirements.txt").read().splitlines(),
        author_email="The team <team@example.invalid>",
        license_files=["legal/TERMS"],
        packages=["demo"],
        package_data={"demo": ["*.json"]},
        ext_package="demo",
        ext_modules=modules,
        cmdclass={"build_ext": Build},
    )
"""
FILES = {
    **dict.fromkeys(["a.cpp", "k.cu", "demo/__init__.py", "legal/TERMS"], ""),
    "setup.py": SCRIPT,
    "setup.cfg": "[build_ext]\ndefine = FROM_CFG\n",
    "VERSION": "1.0\n",
    "requirements.txt": 'torch>=2.14.1\ntorch<2.3; python_version < "3.10"\nrich\n',
}


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """Returns the project after `init --write`, its `[tool.archfit]`, and the command's output."""
    root = write_files(tmp_path_factory.mktemp("moved"), FILES)
    printed = archfit("init", "--write", cwd=root)
    return root, read_toml(root / "pyproject.toml")["tool"]["archfit"], printed


@pytest.mark.slow
def test_only_switches_become_options_and_each_keeps_its_direction(converted):
    _, table, printed = converted
    defaults = {name: option["default"] for name, option in table["options"].items()}
    assert defaults == {"debug": False, "fast": True, "trace": False}
    assert {"when": {"fast": True}, "define-macros": ["FAST"]} in table["extensions"][0]["flags"]
    assert "no option replaces $DEMO_MODE: it has more values than on and off" in printed
    assert "no option replaces $DEMO_ABI3" in printed
    assert "py-limited-api" not in table["extensions"][0]


def test_flags_keep_their_arguments_their_repeats_and_their_order(converted):
    root, table, printed = converted
    both = table["extensions"][0]
    assert table["flags"] == [
        {
            "cxx-flags": ["-ffp-contract=off"],
            "nvcc-flags": ["-Xptxas", "-O3", "--use_fast_math"],
            "libraries": ["z"],
        }
    ]
    assert both["cxx-flags"] == ["-DX", "-UX", "-DX", "-O2"]
    assert {"when": {"debug": True}, "cxx-flags": ["-O0"]} in both["flags"]
    assert both["define-macros"] == [f'KERNELS="{root}/kernels"', "EXACT", "FROM_CFG=1"]
    assert "in demo._hopper, -O0 now comes after -O1" in printed
    assert f"the absolute path {root}/kernels may not exist" in printed
    assert "platform.machine() == 'riscv64'` was never taken" in printed


def test_each_extension_keeps_its_own_gpus_and_its_build_without_cuda(converted):
    both, hopper = converted[1]["extensions"]
    assert both["sources"] == ["a.cpp", {"path": "k.cu", "archs": ["9.0a", ">=8.0"]}]
    assert "archs" not in both and (hopper["name"], hopper["archs"]) == ("demo._hopper", [">=9.0"])


def test_metadata_is_still_read_from_its_files(converted, tmp_path):
    root, table, _ = converted
    assert table["torch"] == ">=2.14.1"
    write_files(root, {"VERSION": "2.0\n", "requirements.txt": "numpy\n"})
    run(sys.executable, "-m", "build", "--sdist", "--no-isolation", "-x", "-o", tmp_path, cwd=root)
    with tarfile.open(tmp_path / "demo-2.0.tar.gz") as archive:
        assert {"demo-2.0/demo/made.json", "demo-2.0/legal/TERMS"} <= set(archive.getnames())
        lines = archive.extractfile("demo-2.0/PKG-INFO").read().decode().splitlines()
    assert {"Requires-Dist: numpy", "Author-email: The team <team@example.invalid>"} <= set(lines)


def test_a_cpu_only_torch_is_refused(tmp_path):
    user = Environment(tmp_path / "env", borrow=False)
    fakes.install_torch(user.site, "2.9.1+cpu", None)
    project = write_files(tmp_path / "project", FILES)
    printed = archfit("init", "--python", user.python, cwd=project, status=2)
    assert "is CPU-only, so setup.py would not show its CUDA build" in printed


@pytest.mark.slow
def test_globs_and_ptx_are_kept_and_what_is_frozen_gets_a_note(tmp_path):
    script = """
        import glob, os, pathlib, setuptools
        from torch.utils.cpp_extension import BuildExtension, CUDAExtension

        sources = glob.glob("csrc/**/*.cpp", recursive=True)
        sources += [str(path) for path in pathlib.Path("cuda").rglob("*.cu")]
        sources += [path for path in glob.glob("some/*.cpp") if "unused" not in path]
        sources += [f"listed/{name}" for name in os.listdir("listed")]
        macros = [("TILE", open("tile.txt").read().strip())]
        flags = {"nvcc": ["-arch=sm_90a"]}
        module = CUDAExtension("m", sorted(sources), define_macros=macros, extra_compile_args=flags)
        setuptools.setup(name="m", ext_modules=[module], cmdclass={"build_ext": BuildExtension})
        """
    names = [
        "csrc/a.cpp",
        "csrc/x/b.cpp",
        "cuda/k.cu",
        "some/c.cpp",
        "some/unused.cpp",
        "listed/d.cpp",
    ]
    write_files(tmp_path, {**dict.fromkeys(names, ""), "tile.txt": "128", "setup.py": script})
    printed = archfit("init", "--write", cwd=tmp_path)
    table = read_toml(tmp_path / "pyproject.toml")["tool"]["archfit"]
    sources = ["csrc/**/*.cpp", "cuda/**/*.cu", "listed/d.cpp", "some/c.cpp"]
    assert table["extensions"][0]["sources"] == sources and table["fallback-archs"] == ["9.0+PTX"]
    assert "sources in some/*.cpp" in printed and "sources in listed/" in printed
    assert "sources in csrc" not in printed and "TILE=128 may come from tile.txt" in printed
    assert "code=compute_90 " in archfit("plan", "--commands", cwd=tmp_path)
