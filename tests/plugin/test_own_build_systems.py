"""Packages that run CMake, or the compilers, by themselves."""

import json
import re
import shutil
import sysconfig
from pathlib import Path

import pytest

from archfit.check.binaries import device_targets
from archfit.gpu.targets import join, normalize_targets
from support.packages import Node, quick_package
from support.projects import write_files
from support.shell import REPOSITORY, run

KERNELS = """
    #include <cublas_v2.h>
    #include <cuda.h>
    #include <cuda_profiler_api.h>
    __global__ void fill(float* x) { *x = FLT_MAX; }
    extern "C" int answer() { int v = 0; cublasGetProperty(MAJOR_VERSION, &v); return v; }
    extern "C" int profile() { return cudaProfilerStart(); }
    """
WITH_CUDA = """
    cmake_minimum_required(VERSION 3.18)
    project(blas LANGUAGES CUDA)
    find_package(CUDAToolkit REQUIRED)
    add_library(blas SHARED k.cu)
    set_target_properties(blas PROPERTIES CUDA_ARCHITECTURES "75;80;90")
    target_link_libraries(blas CUDA::cublas CUDA::cuda_driver)
    install(TARGETS blas DESTINATION blas)
    """
FOR_SCIKIT_BUILD = """
    [build-system]
    requires = ["scikit-build-core"]
    build-backend = "scikit_build_core.build"
    [project]
    name = "blas"
    version = "1"
    """
WITH_TORCH = """
    cmake_minimum_required(VERSION 3.18)
    project(own LANGUAGES CXX)
    set(CMAKE_CXX_STANDARD 14)
    add_library(_C MODULE m.cpp)
    target_include_directories(_C PRIVATE ${TORCH}/include ${PYTHON})
    target_link_libraries(_C ${TORCH}/lib/libc10.so)
    set_target_properties(_C PROPERTIES PREFIX "")
    """
RUNS_CMAKE = """
    import os, subprocess, sysconfig, setuptools, torch
    from setuptools.command.build_ext import build_ext
    class Build(build_ext):
        def build_extension(self, extension):
            out = os.path.abspath(os.path.dirname(self.get_ext_fullpath(extension.name)))
            values = [f"-DTORCH={torch.__path__[0]}", f"-DPYTHON={sysconfig.get_path('include')}"]
            values.append(f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY={out}")
            subprocess.check_call(["cmake", "-B", self.build_temp, *values])
            subprocess.check_call(["cmake", "--build", self.build_temp])
    setuptools.setup(name="own", version="1", packages=["own"], cmdclass={"build_ext": Build},
                     ext_modules=[setuptools.Extension("own._C", [])])
    """
needs_cmake = pytest.mark.skipif(not shutil.which("cmake"), reason="no cmake")


def record_of(node, name):
    return json.loads(next(node.site.glob(f"{name}-*/archfit.json")).read_text())


@needs_cmake
def test_cmake_gets_a_whole_toolkit_the_targets_repairs_and_the_store(tmp_path):
    files = {"pyproject.toml": FOR_SCIKIT_BUILD, "CMakeLists.txt": WITH_CUDA, "k.cu": KERNELS}
    source = write_files(tmp_path / "blas", files)
    common = ("--no-build-isolation", "--archs", "9.0", "--cuda-home", "pip")
    common += ("--wheel-store", tmp_path / "store")
    first, second = (Node(tmp_path / name, tmp_path) for name in ("first", "second"))
    printed = first.archfit("install", source, *common)
    assert "repairing k.cu with standard-header:cfloat" in printed
    library = first.site / "blas" / "libblas.so"
    assert join(normalize_targets(device_targets(library))) == "9.0"
    assert not re.search("/archfit-|/toolkits/", run("readelf", "-d", library))
    assert first.evaluate(f"import ctypes; print(ctypes.CDLL({str(library)!r}).answer())") == "13"
    record = record_of(first, "blas")
    assert (record["torch"], record["repairs"]) == (None, ["standard-header:cfloat"])
    assert "built for 9.0, not for 8.0" in first.archfit("check", "--archs", "8.0", status=1)

    moved = shutil.copytree(source, tmp_path / "elsewhere" / "blas")
    printed = second.archfit("install", moved, *common, "--cache-dir", tmp_path / "empty")
    assert "1 of 1 objects came from the cache" in printed and "added" not in printed


@needs_cmake
def test_a_script_that_runs_cmake_stops_with_the_true_cause_or_installs(tmp_path):
    module = (REPOSITORY / "tests/fixtures/answer.cpp").read_text()
    files = {
        "setup.py": RUNS_CMAKE,
        "CMakeLists.txt": WITH_TORCH,
        "own/__init__.py": "import torch",
    }
    source, node = write_files(tmp_path / "own", files), Node(tmp_path / "env", tmp_path)

    def install(code, status):
        (source / "m.cpp").write_text(f"{module}\n{code}")
        printed = node.archfit("install", source, status=status)
        for log in re.findall(r"full log: (.+)", printed):
            shutil.rmtree(Path(log).parent)
        return printed

    printed = install("#include <google/dense_hash_map>", 2)
    assert "m.cpp failed" in printed and "libsparsehash-dev" in printed
    uses_torch = (
        "namespace c10 { int NumNUMA(); bool IsNUMAEnabled(); }\nint answer() { return 7 + "
    )
    printed = install(uses_torch + "c10::IsNUMAEnabled() + c10::NumNUMA(); }", 2)
    assert "cannot be loaded" in printed and node.installed() == []
    install(uses_torch + "c10::IsNUMAEnabled() + (__cplusplus < 201703); }", 0)
    assert node.answer("own") == 7 and record_of(node, "own")["torch"]


def test_a_package_that_may_not_need_cuda_installs_where_there_is_no_plan(tmp_path):
    source, node = (
        write_files(quick_package(tmp_path / "data"), {"k.cu": ""}),
        Node(tmp_path / "env", tmp_path),
    )
    assert "built as pip would" in node.archfit("install", source, "--archs", "6.1")
    assert node.installed() == ["data"]


def test_as_is_passes_the_plan_on(tmp_path):
    names = ("TORCH_CUDA_ARCH_LIST", "CUDAARCHS", "MAX_JOBS", "CMAKE_BUILD_PARALLEL_LEVEL")
    code = f"""
import os, subprocess
globals()["SEEN"] = [*map(os.environ.get, {names}), os.path.realpath(os.environ["CUDACXX"]),
    os.path.isfile(os.environ["CUDA_HOME"] + "/lib64/stubs/libcuda.so")]
"""
    source = write_files(quick_package(tmp_path / "free", code=code), {"k.cu": ""})
    node = Node(tmp_path / "env", tmp_path)
    home = Path(sysconfig.get_path("platlib"), "nvidia", "cu13")
    plan = ("--archs", "9.0", "--jobs", "1", "--cuda-home", home)
    node.archfit("install", source, "--as-is", "free", *plan)
    seen = ["9.0", "90-real", "1", "1", str(home.resolve() / "bin" / "nvcc"), True]
    assert node.evaluate("import free; print(free.SEEN)") == str(seen)
