"""Relocatable device code, with the real nvcc. No kernel runs."""

import ctypes

from archfit.compiling.runner import open_runner
from archfit.planning.candidates import on_each_target
from archfit.planning.inputs import gather_inputs
from archfit.planning.planner import make_plan
from archfit.tuner.libraries import compile_candidates
from support.builds import binary_of, build
from support.machine_code import TOOLS, embedded, instructions
from support.projects import edit_project, extension, write_project
from support.shell import run
from support.tunables import doubling_project, on_fake_gpus

SOURCES = {
    "demo/__init__.py": "",
    "host.cpp": "int host() { return 1; }",
    "twice.cu": "__device__ int twice(int x) { return 2 * x; }",
    "caller.cu": """
        __device__ int twice(int);
        __global__ void kernel(int* x) { *x = twice(*x); }
        void launch(int* x) { kernel<<<1, 1>>>(x); }
        """,
}


def project_of(root, sources, extra=""):
    return write_project(root, extension(sources, extra), SOURCES)


def test_a_flag_implies_the_link_which_serves_each_sources_targets(tmp_path):
    sources = '"twice.cu", { path = "caller.cu", archs = ["9.0a"] }'
    project = project_of(tmp_path, sources, 'nvcc-flags = ["-dc"]')
    assert "linked the device code of demo._C" in build(project, archs="8.0,9.0")
    assert embedded(binary_of(project)) == {"sm_80", "sm_90", "sm_90a"}
    assert "_Z6kernelPi" in instructions(binary_of(project))["sm_90a"]


def test_link_time_optimization_reaches_into_a_static_library(tmp_path):
    """With NVIDIA's wheels, whose nvlink cannot find its optimizer by itself."""
    extra = 'nvcc-flags = ["-dlto"]\nlibrary-dirs = ["."]\nlibraries = ["twice"]'
    project = project_of(tmp_path, '"caller.cu"', extra)
    flags = "-dc", "-arch=sm_90", "-dlto", "-Xcompiler=-fPIC"
    run(TOOLS / "nvcc", *flags, "twice.cu", cwd=project)
    run("ar", "rcs", "libtwice.a", "twice.o", cwd=project)
    build(project, archs="9.0", cuda_home=TOOLS.parent)
    (opcodes,) = instructions(binary_of(project))["sm_90"].values()
    assert not any(opcode.startswith("CALL") for opcode in opcodes)  # it was inlined
    edit_project(project, '["twice"]', "[]")
    printed = build(project, archs="9.0", cuda_home=TOOLS.parent, status=2)
    assert "Undefined reference to '_Z5twicei'" in printed and "in a static library too" in printed


def test_without_cuda_there_is_nothing_to_link(tmp_path):
    project = project_of(tmp_path, '"host.cpp", "twice.cu"', "dlink = true")
    assert "device code" not in build(project, cuda="off")


def test_a_tunables_candidates_get_a_link_of_their_own(tmp_path):
    project = on_fake_gpus(doubling_project(tmp_path, kinds=["slow"]))
    with (project / "pyproject.toml").open("a") as file:
        file.write(extension('{ path = "double.cu.j2", for-each = "double" }', "dlink = true"))
    plan = make_plan(gather_inputs(project, {"archs": "9.0"}))
    (on_target,) = on_each_target(plan.project.config, "double", plan.targets)
    with open_runner(plan) as runner:
        libraries, failures = compile_candidates(runner, [(on_target, on_target.candidates())])
        assert not failures and "-dlink" in runner.log.read_text()
        ((symbol, library),) = libraries.items()
        assert hasattr(ctypes.CDLL(str(library.path)), symbol)
