"""Small builds with the real nvcc."""

import json
import os
import sys

import pytest

from support import machine_code
from support.builds import (
    binary_of,
    build,
    build_command,
    compiled,
    evaluate,
    problems_of,
    said_by_both,
    script,
    wheel_of,
)
from support.projects import answer_project, extension, write_files, write_project
from support.shell import PLUGIN, REPOSITORY, archfit, run

ANSWER = "import demo; print(demo.ANSWER)"
KERNEL = """
    namespace { __global__ void name(const char** out) { *out = __FILE__; } }
    void launch() { name<<<1, 1>>>(nullptr); }
    """
# cuda.h renames most of these functions, as cuMemAlloc to cuMemAlloc_v2 and cuMemsetD32Async to
# cuMemsetD32Async_ptsz.
USES_DRIVER = """
    #define CUDA_API_PER_THREAD_DEFAULT_STREAM
    #include <cuda.h>
    #define TRY(call) if (int error = call) return -error
    __global__ void add_two(int* x) { *x += 2; }
    extern "C" int through_the_driver() {
      CUdeviceptr x;
      int result = 0;
      TRY(cuInit(0));
      TRY(cudaSetDevice(0));
      TRY(cuMemAlloc(&x, sizeof result));
      TRY(cuMemsetD32Async(x, 40, 1, nullptr));
      add_two<<<1, 1, 0, cudaStreamPerThread>>>(reinterpret_cast<int*>(x));
      TRY(cuMemcpyDtoH(&result, x, sizeof result));
      return result;
    }
    """


def cuda_project(root, extra="", code=KERNEL):
    return answer_project(root, 'fallback-archs = ["8.0"]', extra, '"k.cu"', {"k.cu": code})


@pytest.mark.parametrize("flags", ["", "-lineinfo -g"])
def test_two_checkouts_with_empty_caches_give_the_same_wheel(tmp_path, flags):
    first, second = cuda_project(tmp_path / "one"), cuda_project(tmp_path / "O'Brien, 2")
    archfit("lock", "--archs", "8.0;9.0+PTX", cwd=first)
    os.utime(second / "k.cu", (0, 0))
    for project in (first, second):
        settings = {"lock": first / "archfit.lock", "cache_dir": project / "its cache"}
        assert "k.cu" in compiled(build(project, {"NVCC_APPEND_FLAGS": flags}, **settings))
    assert wheel_of(first).read_bytes() == wheel_of(second).read_bytes()
    assert (b".nv_debug_line_sass" in binary_of(first).read_bytes()) == bool(flags)


def test_nvidias_wheels_are_a_whole_toolkit(tmp_path):
    project = cuda_project(tmp_path)
    assert "NVIDIA's wheels" in build(project, cuda_home="pip")
    assert evaluate(project, ANSWER) == "42"
    assert (
        "RPATH" not in (dynamic := run("readelf", "-d", binary_of(project)))
        and "RUNPATH" not in dynamic
    )


def test_a_host_compiler_that_nvcc_rejects_stops_before_any_real_source(tmp_path):
    project = cuda_project(tmp_path / "p")
    body = """case $1 in --version|-dumpfullversion) exec echo 99.1.0 ;; esac
        exec g++ -U__GNUC__ -D__GNUC__=99 "$@" """
    env = {"CC": script(tmp_path / "g++", body)}
    printed = build(project, env, status=2)
    assert "unsupported GNU version" in printed and compiled(printed) == []
    (problem,) = problems_of(project, env)
    assert "accepts gcc up to" in problem["problem"] and "from CC" in problem["problem"]
    assert "set CUDAHOSTCXX" in problem["fix"] and said_by_both(problem, printed)


def test_a_c_library_too_new_for_the_toolkit_is_not_blamed_on_gcc(tmp_path):
    as_in_glibc_2_42 = '#include_next <math.h>\nextern "C" double rsqrt(double) noexcept(true);'
    headers = write_files(tmp_path / "libc", {"math.h": as_in_glibc_2_42})
    project, env = cuda_project(tmp_path / "p"), {"CPATH": headers, "CUDA_HOME": "pip"}
    (problem,) = problems_of(project, env)
    assert "glibc, is too new for CUDA 13." in problem["problem"] and "13.2" in problem["fix"]
    assert said_by_both(problem, build(project, env, status=2))


def test_macros_and_openmp(tmp_path):
    code = """
        #include <omp.h>
        #include <string>
        static_assert(WITH_CUDA && _OPENMP && SUM(1, 2) == 3 && CHANGED == 2);
        constexpr int from_cxx[] = {PAIR};
        #ifdef DROPPED
        #error "a -U flag lost to a declared macro"
        #endif
        extern "C" const char* text() { return omp_get_max_threads() ? TEXT : ""; }
        """
    extra = """
        openmp = true
        cuda-macros = ["WITH_CUDA", "DROPPED=a,b", "CHANGED=(1)"]
        cxx-flags = ["-UDROPPED", "-UCHANGED", "-DCHANGED=2"]
        nvcc-flags = ["-U", "DROPPED", "-DCHANGED=2", "-Xcompiler", "-std=c++14"]
        define-macros = { TEXT = '''"a, $b 'c' \\"d\\""''', "SUM(a,b)" = "a + b" }
        """
    project = cuda_project(tmp_path, extra, code)
    (project / "csrc" / "twin.cpp").write_text(code.replace("text()", "twin()"))
    build(project, {"CXX": "g++ '-DPAIR=(1), 2'"})
    call = (
        "import ctypes, demo; c = ctypes.CDLL(demo._C.__file__);"
        "c.text.restype = c.twin.restype = ctypes.c_char_p;"
        "print(c.text().decode(), c.twin().decode())"
    )
    assert evaluate(project, call) == " ".join(["""a, $b 'c' "d\""""] * 2)


def linked_to_archfits_stub(root):
    """The build finds no driver and no stub, whatever this machine has."""
    project = cuda_project(root, 'libraries = ["cuda"]', USES_DRIVER)
    *python, code = build_command()
    blind = "import archfit.probes.libraries as l; l._driver_places = lambda *_: []"
    printed = run(*python, f"{blind}; {code}", cwd=project, env={"PYTHONPATH": PLUGIN})
    assert list(project.glob("build/archfit/*/objects/driver/libcuda.so"))
    return project, printed


def loader_finds_a_driver():
    """Another process asks, so that no driver stays loaded in this one."""
    code = "import ctypes\ntry: ctypes.CDLL('libcuda.so.1')\nexcept OSError: print('no driver')"
    return "no driver" not in run(sys.executable, "-c", code)


def test_linking_the_driver_without_one(tmp_path):
    project, printed = linked_to_archfits_stub(tmp_path)
    assert ("where it runs, it needs a driver" in printed) != loader_finds_a_driver()
    assert "[libcuda.so.1]" in run("readelf", "-d", binary_of(project))


@pytest.mark.gpu
def test_what_was_linked_to_the_stub_runs_on_the_driver(tmp_path):
    project, _ = linked_to_archfits_stub(tmp_path)
    call = "import ctypes, demo; print(ctypes.CDLL(demo._C.__file__).through_the_driver())"
    assert evaluate(project, call) == "42"


def test_the_templated_example(example):
    project, title = example("templated"), 'say "hi"\n$HOME \\ é??/'
    build(project, archs="8.6;9.0+PTX", title=title, radii=3)
    code = (
        "import json, stencil as s; print(json.dumps([s.TITLE, s.describe(), s.BUILD['options']]))"
    )
    assert json.loads(evaluate(project, code)) == [
        title,
        {"8.6": 512, "9.0": 512},
        {"radii": [3], "title": title},
    ]
    kernels = machine_code.instructions(binary_of(project))
    assert {arch: ["fence" in name for name in kernels[arch]] for arch in kernels} == {
        "sm_86": [False],
        "sm_90": [False],
        "sm_90a": [True],
    }
    assert machine_code.embedded(binary_of(project), "ptx") == {"sm_90"}

    assert "stencil._C is left out" in build(project, cuda="off")


@pytest.mark.gpu
def test_the_examples_run(example):
    templated, conventional = example("templated", "t"), example("conventional", "c")
    build(templated)
    assert (
        evaluate(templated, "import stencil; print(stencil.window_sum([1, 2, 3], 1))")
        == "[3.0, 6.0, 5.0]"
    )
    build(conventional)
    code = "import axpy, torch; x = torch.ones(2).cuda(); print(axpy.axpy(2, x, x).tolist())"
    assert evaluate(conventional, code) == "[3.0, 3.0]"


@pytest.mark.parametrize(
    ("target", "tile", "message"),
    [
        ("75", "64, 64, 64, 32, 32, 3", "needs a newer GPU than the target"),
        ("86", "128, 256, 128, 64, 64, 4", "more shared memory than the target has"),
    ],
)
def test_kernels_that_would_misbehave_do_not_compile(tmp_path, target, tile, message):
    code = f"""
        #include "device_config.h"
        #include "kernels/gemm2x/linear.cuh"
        using namespace archfit_ops::gemm2x;
        using Kernel = int(const archfit_ops::LinearProblem&, int, cudaStream_t);
        Kernel* kernel = launch<Tiling<archfit::sm{target}::Target, Sm80, {tile}>>;
        """
    table = 'cutlass = ">=4.2"' + extension('"k.cu"', f'include-dirs = ["{REPOSITORY / "csrc"}"]')
    assert message in build(write_project(tmp_path, table, {"k.cu": code}), archs=target, status=2)


def test_tuning_without_a_gpu_invents_nothing(tmp_path):
    settings = (
        "--tune",
        "quick",
        "--archs",
        "9.0",
        "--build-dir",
        tmp_path,
        "--out",
        tmp_path / "l",
    )
    printed = archfit("tune", *settings, cwd=REPOSITORY, env={"CUDA_VISIBLE_DEVICES": ""}, status=2)
    assert "optimized_int keeps its defaults" in printed and "nothing could be measured" in printed
    assert not (tmp_path / "l").exists()


def test_a_launcher_that_resolves_paths_changes_nothing(tmp_path):
    """As sccache does. nvcc's path must also stay valid after the build."""
    resolve = f"""echo "$1" >> {tmp_path}/compilers
        for word; do
          case $word in *.cu) word=$(realpath "$word") ;; esac
          shift; set -- "$@" "$word"
        done
        exec "$@" """
    plain, launched = cuda_project(tmp_path / "a"), cuda_project(tmp_path / "b")
    build(plain)
    build(launched, cache_dir=tmp_path / "cache", launcher=script(tmp_path / "resolve", resolve))
    assert wheel_of(launched).read_bytes() == wheel_of(plain).read_bytes()
    assert all(map(os.path.isfile, (tmp_path / "compilers").read_text().split()))
