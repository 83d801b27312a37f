"""A build succeeds only if its binary loads, and `archfit doctor` tries the same."""

import json
import re
import sys
from pathlib import Path

import pytest

from support import fakes
from support.builds import build, evaluate, problems_of, said_by_both, script
from support.projects import (
    answer_project,
    edit_project,
    extension,
    stand_in_project,
    write_files,
    write_project,
)
from support.shell import PLUGIN, archfit, run

USES_TENS = {"csrc/answer.cpp": 'extern "C" int tens(); int answer() { return tens() + 2; }'}


def library(path, code, *flags):
    write_files(path.parent, {"library.c": code})
    soname = f"-Wl,-soname,{path.name}"
    run("gcc", "-shared", "-fPIC", soname, "library.c", "-o", path.name, *flags, cwd=path.parent)
    return path


@pytest.fixture
def old_libstdcxx(tmp_path):
    """Variables under which Python, and no other program, loads one without its newest versions."""
    data = Path(run("g++", "-print-file-name=libstdc++.so.6").strip()).read_bytes()
    (tmp_path / "conda/conda-meta").mkdir(parents=True)
    (old := tmp_path / "conda/lib/libstdc++.so.6").parent.mkdir()
    old.write_bytes(re.sub(rb"\0GLIBCXX_(3\.4\.(1[1-9]|[2-9]\d))", rb"\0RENAMED_\1", data))
    body = f'LD_LIBRARY_PATH={old.parent} exec {sys.executable} "$@"'
    return {"ARCHFIT_PYTHON": script(tmp_path / "python", body)}


def test_a_libstdcxx_older_than_the_compilers(tmp_path, old_libstdcxx):
    code = """#include <condition_variable>
        void wait(std::condition_variable& c, std::unique_lock<std::mutex>& l) { c.wait(l); }"""
    project = answer_project(tmp_path / "p", files={"csrc/wait.cpp": code})
    printed = build(project, old_libstdcxx, status=2)
    assert re.search(r"needs GLIBCXX_3\.4\.\d\d of libstdc\+\+.* goes up to 3\.4\.10", printed)
    assert f"conda install -p {tmp_path / 'conda'}" in printed and not list(project.glob("dist/*"))
    (problem,) = problems_of(project, old_libstdcxx)
    assert said_by_both(problem, printed)
    assert "nothing has proven" in build(project, old_libstdcxx, load_check="off")


def test_a_library_that_the_import_would_not_find(tmp_path):
    extra = 'library-dirs = ["demo"]\nlibraries = ["tens"]'
    project = answer_project(tmp_path, extra=extra, files=USES_TENS)
    tens = library(project / "demo/libtens.so", "int tens() { return 40; }")
    in_place = (sys.executable, "-c", "import archfit; archfit.setup()", "build_ext", "-i")
    printed = run(*in_place, cwd=project, env={"PYTHONPATH": PLUGIN}, status=2)
    assert "needs libtens.so" in printed and "-rpath" in printed
    build(project, {"LD_LIBRARY_PATH": tens.parent})

    edit_project(project, "libraries =", 'link-flags = ["-Wl,-rpath,$ORIGIN"]\nlibraries =')
    write_files(project, {"MANIFEST.in": "include demo/libtens.so"})
    assert "loads once libtens.so is found" in build(project)
    assert evaluate(project, "import demo; print(demo.ANSWER)") == "42"


def test_a_c_symbol_that_nothing_defines(tmp_path):
    project = answer_project(tmp_path, files=USES_TENS)
    assert "needs the symbol tens" in build(project, status=2)
    assert "another module must supply tens" in build(project, {"LDFLAGS": "-Wl,-z,undefs"})


def test_a_crash_as_it_loads(tmp_path):
    code = "#include <cstdlib>\nstatic int x = (std::abort(), 1);"
    project = answer_project(tmp_path, files={"csrc/crash.cpp": code})
    assert "loading it crashed with signal 6" in build(project, status=2)


def test_torch_does_not_autoload_an_installed_copy_first(tmp_path):
    torch = fakes.install_torch(tmp_path / "site")
    autoload = "import os\nassert os.getenv('TORCH_DEVICE_BACKEND_AUTOLOAD') == '0'\n"
    (torch / "__init__.py").write_text(autoload + (torch / "__init__.py").read_text())
    printed = build(stand_in_project(tmp_path / "p"), {"PYTHONPATH": f"{PLUGIN}:{torch.parent}"})
    assert "cannot prove" not in printed


def test_a_sanitized_binary_is_not_refused(tmp_path):
    flags = dict.fromkeys(("CXXFLAGS", "LDFLAGS"), "-fsanitize=address")
    assert "AddressSanitizer's runtime" in build(answer_project(tmp_path), flags)


def test_a_torch_that_cannot_be_imported_here_proves_nothing(tmp_path):
    torch = fakes.install_torch(tmp_path / "site")
    (torch / "__init__.py").write_text("raise ImportError('libcudnn.so.9 is missing')")
    printed = build(stand_in_project(tmp_path / "p"), {"PYTHONPATH": f"{PLUGIN}:{torch.parent}"})
    assert re.search(r"cannot prove here that demo\._C loads: .*libcudnn\.so\.9", printed)


def test_a_toolkit_newer_than_torchs_runtime(tmp_path):
    torch = fakes.install_torch(tmp_path / "site")
    mark = (torch / "lib/libc10.so").read_text().strip("\0")
    for name in ("c10", "torch", "torch_cpu", "torch_python", "c10_cuda", "torch_cuda"):
        library(torch / f"lib/lib{name}.so", f"void {mark}() {{}}")
    runtime = library(
        torch.parent / "nvidia/cu13/lib/libcudart.so.13", "int cudaFree() { return 7; }"
    )
    with (torch / "__init__.py").open("a") as file:
        file.write(f"import ctypes; ctypes.CDLL({str(runtime)!r})")
    table = 'torch = ""' + extension('"a.cpp"', 'libraries = ["cudart"]')
    project, env = write_project(tmp_path / "p", table), {"PYTHONPATH": f"{PLUGIN}:{torch.parent}"}

    def built_with(call):
        code = f'#include <cuda_runtime_api.h>\nextern "C" int call() {{ return {call}; }}'
        return build(write_files(project, {"a.cpp": code}), env, archs="9.0")

    assert "its own copy" not in built_with("cudaFree(0)")
    printed = built_with('cudaGetDriverEntryPointByVersion("", 0, 0, 0)')
    assert "uses cudaGetDriverEntryPointByVersion" in printed and "its own copy" in printed
    assert "cannot prove" not in printed


def test_a_broken_flag_is_blamed_on_its_variable_by_both(tmp_path):
    project, env = answer_project(tmp_path), {"CXXFLAGS": "-fno-such-flag"}
    (problem,) = problems_of(project, env)
    assert "CXXFLAGS='-fno-such-flag'" in problem["fix"]
    assert said_by_both(problem, build(project, env, status=2))


@pytest.mark.parametrize(
    ("extra", "code", "cause"),
    [
        ('libraries = ["absent"]', "", "-labsent"),
        ("", "#include <cusparse.h>", "cuda-libraries-dev"),
    ],
)
def test_doctor_finds_what_the_project_lacks_here(tmp_path, extra, code, cause):
    project = answer_project(tmp_path, extra=extra, files={"csrc/more.cpp": code})
    (problem,) = problems_of(project)
    assert cause in problem["problem"] + problem["fix"]


@pytest.mark.slow
def test_doctor_builds_and_loads_with_the_real_torch(tmp_path, fake_driver):
    env = {**fake_driver, "FAKE_GPUS": "H100:9.0", "FAKE_DRIVER": 13000}
    printed = archfit("doctor", cwd=tmp_path, env=env)
    assert "compiled, linked and loaded" in printed and printed.endswith("no problems found\n")


def test_doctor_knows_that_the_driver_cannot_compile_newer_ptx(example, fake_driver):
    env = {**fake_driver, "FAKE_GPUS": "H100:9.0", "FAKE_DRIVER": 12080}
    printed = archfit("doctor", "--json", "--archs", "8.0+PTX", cwd=example("templated"), env=env)
    problems = [problem["problem"] for problem in json.loads(printed)["problems"]]
    assert any("H100 (9.0) would run only the PTX" in problem for problem in problems)


def test_doctor_says_what_it_could_not_try(tmp_path):
    code = "import sys, archfit.cli as c; sys.modules['torch'] = None; c.main(['doctor'])"
    project = stand_in_project(tmp_path)
    printed = run(sys.executable, "-c", code, cwd=project, env={"PYTHONPATH": PLUGIN})
    assert "not tried: torch==2.9.0" in printed and "no problems found" not in printed
    assert "asks an index for archfit" in printed
