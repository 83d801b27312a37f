"""Tests the choice of toolkit, compilers, flags and job count."""

import re

import pytest

from archfit.compiling.commands import compile_step
from archfit.compiling.linking import library_flags
from archfit.config.declarations import Extension
from archfit.planning.planner import make_plan
from archfit.planning.requirements import build_requirements
from archfit.planning.summary import plan_rows
from archfit.planning.units import units_of
from archfit.probes import toolkit as toolkit_probe
from archfit.probes.compiler import Compiler
from archfit.probes.limits import Limits, probe_limits
from archfit.probes.toolkit import find_toolkits, read_toolkit
from archfit.support.errors import ArchfitError
from support import fakes
from support.builds import script
from support.projects import extension, write_files, write_project

HOPPER = {"archs": "9.0"}


def test_cuda_home_that_was_appended_to(project, tmp_path):
    home = fakes.install_toolkit(tmp_path / "cuda")
    plan = fakes.plan(project, HOPPER, {"CUDA_HOME": f":{home}"})
    assert plan.toolkit.root == home
    assert f"CUDA_HOME is ':{home}'; using" in plan.notices[0]
    with pytest.raises(ArchfitError, match="CUDA_HOME is ':/nowhere', which does not name"):
        fakes.plan(project, HOPPER, {"CUDA_HOME": ":/nowhere"})


@pytest.mark.parametrize("kind", ["link", "wrapper"])
def test_nvcc_on_path_leads_to_the_real_toolkit(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(toolkit_probe, "SYSTEM_TOOLKITS", ())
    home, front = fakes.install_toolkit(tmp_path / "cuda"), tmp_path / "local" / "bin" / "nvcc"
    front.parent.mkdir(parents=True)
    if kind == "link":
        front.symlink_to(home / "bin" / "nvcc")
    else:
        front.write_text(f'#!/bin/sh\nexec {home}/bin/nvcc "$@"\n')
        front.chmod(0o755)
    assert [found.root for found in find_toolkits({"PATH": str(front.parent)}, [])] == [home]


@pytest.mark.parametrize("prefix", ["", "targets/x86_64-linux/"], ids=["pip", "conda"])
def test_layouts(project, tmp_path, monkeypatch, prefix):
    monkeypatch.setattr("platform.machine", lambda: "x86_64")
    home = fakes.install_toolkit(tmp_path / "cuda", prefix=prefix)
    plan = fakes.plan(project, {**HOPPER, "cuda-home": home})
    assert f".archfit/toolkit/{prefix}include" in compile_step(plan, units_of(plan)[0]).command
    flags = library_flags(plan, Extension("x", ()), with_torch=True, with_cuda=True)
    assert f"-L.archfit/toolkit/{prefix}lib -l:libcudart.so.13" in " ".join(flags)


def test_nvcc_and_headers_of_different_releases(project, tmp_path):
    mixed = read_toolkit(fakes.install_toolkit(tmp_path, "13.2.51") / "bin" / "nvcc", {})
    probes = {"toolkits": (mixed,), "torch": fakes.torch(toolkit_pin="13.0.3")}
    with pytest.raises(
        ArchfitError, match=r"(?s)nvcc 13\.2\.51 with CUDA 13\.0 headers.*==13\.0\.3"
    ):
        fakes.plan(project, HOPPER, **probes)
    assert "cuda-toolkit[nvcc,cccl]==13.0.3" in build_requirements(fakes.inputs(project, **probes))


def test_an_early_pin_names_every_part_of_the_compiler(project):
    probes = {"toolkits": (), "torch": fakes.torch(toolkit_pin="13.0.2")}
    needed = build_requirements(fakes.inputs(project, **probes))
    assert "cuda-toolkit[nvcc,cccl,crt,nvvm,cudart]==13.0.2" in needed


def test_the_toolkit_that_matches_torch_is_preferred(project):
    twelve, later, exact = map(fakes.toolkit, ("12.8.93", "13.2.51", "13.0.88"))
    assert fakes.plan(project, HOPPER, toolkits=(twelve, later, exact)).toolkit == exact
    near = fakes.plan(project, HOPPER, toolkits=(twelve, later))
    assert near.toolkit == later and "warning: nvcc is 13.2.51" in near.notices[0]
    assert fakes.plan(project, HOPPER, toolkits=(twelve,)).missing == (
        "cuda-toolkit[nvcc,cccl]==13.0.*",
    )


def test_another_major_stops_where_no_wheels_exist(project, tmp_path):
    old = fakes.torch("2.4.1+cu121")
    with pytest.raises(ArchfitError, match=r"needs a CUDA 12\.1 toolkit; found 13\.0\.88"):
        fakes.plan(project, HOPPER, torch=old)
    with pytest.raises(ArchfitError, match=r"is CUDA 13\.0\.88, but torch 2\.4\.1\+cu121 needs"):
        fakes.plan(project, {**HOPPER, "cuda-home": fakes.install_toolkit(tmp_path)}, torch=old)
    assert build_requirements(fakes.inputs(project, torch=old)) == ["nvidia-cutlass>=4.2"]


def test_cutlass_dir_replaces_the_wheel(project, tmp_path):
    def inputs(minor):
        numbers = {"MAJOR": 4, "MINOR": minor, "PATCH": 0}
        header = "".join(f"#define CUTLASS_{part} {n}\n" for part, n in numbers.items())
        write_files(tmp_path / "cutlass", {"include/cutlass/version.h": header})
        made = fakes.inputs(project, HOPPER, {"CUTLASS_DIR": str(tmp_path / "cutlass")})
        del made.machine.cutlass  # so that it is probed
        return made

    assert build_requirements(inputs(3)) == []
    plan = make_plan(inputs(3))
    assert plan.cutlass.root == tmp_path / "cutlass"
    assert ".archfit/cutlass/include" in compile_step(plan, units_of(plan)[-1]).command
    with pytest.raises(ArchfitError, match=r"found CUTLASS 4\.1\.0 .* needs >=4\.2"):
        make_plan(inputs(1))


def test_torch_free_sources_do_not_depend_on_torch(project):
    def steps(torch):
        plan = fakes.plan(project, HOPPER, torch=torch)
        return [compile_step(plan, unit) for unit in units_of(plan)]

    new, old = steps(fakes.torch()), steps(fakes.torch("2.11.0", cxx11_abi=False))
    assert [a == b for a, b in zip(new, old, strict=True)] == [False, True, True, True]


def test_both_compilers_get_torchs_standard(project, edit):
    edit('"any.cu", torch = false', '"any.cu"')
    plan = fakes.plan(project, HOPPER, {"CXXFLAGS": "-std=c++14"})
    commands = (compile_step(plan, unit).command for unit in units_of(plan))
    standards = [flag for command in commands for flag in command if flag.startswith("-std")]
    assert standards == ["-std=c++20", "-std=c++20", "-std=c++17", "-std=c++17"]


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/pod/job\n",
            "sys/fs/cgroup/pod/job/memory.max": "max",
            "sys/fs/cgroup/pod/memory.max": "16000000000",
            "sys/fs/cgroup/pod/job/cpu.max": "550000 100000",
        },
        {
            "proc/self/cgroup": "4:memory:/docker/1\n2:cpu,cpuacct:/docker/1\n",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "16000000000",
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "600000",
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000",
        },
    ],
    ids=["v2", "v1"],
)
def test_container_limits(tmp_path, monkeypatch, files):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(96))
    limits = probe_limits(
        write_files(tmp_path, {"proc/meminfo": "MemAvailable: 900000000 kB", **files})
    )
    assert (limits.cpus, limits.memory) == (6, 16 * 10**9)


def test_jobs_fit_in_memory_unless_they_are_named(project):
    limits = Limits(96, 16 * 10**9)
    assert fakes.plan(project, HOPPER, limits=limits).jobs == 2  # three sources of 5.6 GB
    assert fakes.plan(project, {"archs": "8.0"}, limits=limits).jobs == 15
    assert fakes.plan(project, HOPPER, limits=Limits(96, 10**9)).jobs == 1
    assert fakes.plan(project, HOPPER, {"MAX_JOBS": "40"}, limits=limits).jobs == 40


@pytest.mark.parametrize(("lean", "jobs"), [("on", 9), ("off", 4)])
def test_more_jobs_fit_with_lean_headers(tmp_path, lean, jobs):
    write_project(tmp_path, 'torch = ">=2.4"' + extension('"a.cu"'), {"a.cu": ""})
    given = {**HOPPER, "lean-headers": lean}
    assert fakes.plan(tmp_path, given, limits=Limits(96, 16 * 10**9)).jobs == jobs


@pytest.mark.parametrize(
    ("flags", "environ", "jobs"),
    [
        ('"--threads=4"', {}, 24),
        ('"-t", "0"', {}, 24),  # one for each target
        ('"--threads=2"', {"NVCC_APPEND_FLAGS": "--split-compile=3"}, 16),
        ('"-t4"', {"MAX_JOBS": "8"}, 2),
    ],
)
def test_nvccs_own_threads_count_as_jobs(tmp_path, flags, environ, jobs):
    write_project(tmp_path, extension('"a.cu"', f"nvcc-flags = [{flags}]"), {"a.cu": ""})
    given, limits = {"archs": "7.5 8.0 8.6 9.0"}, Limits(96, 10**12)
    assert fakes.plan(tmp_path, given, environ, limits=limits).jobs == jobs


def test_nvcc_append_flags_follow_the_projects(project, edit):
    edit("sources =", 'nvcc-flags = ["-O2"]\nsources =')
    plan = fakes.plan(project, HOPPER, {"NVCC_PREPEND_FLAGS": "-O0", "NVCC_APPEND_FLAGS": "-O1"})
    command = compile_step(plan, units_of(plan)[-1]).command
    assert [word for word in command if word.startswith("-O")] == ["-O3", "-O0", "-O2", "-O1"]


NAMING_NVCCS_COMPILER = (
    "NVCC_APPEND_FLAGS",
    "nvcc-flags",
    "CUDAHOSTCXX",
    "NVCC_PREPEND_FLAGS",
    "NVCC_CCBIN",
    "CXX",
    "CC",
)


@pytest.mark.parametrize("winner", NAMING_NVCCS_COMPILER)
def test_what_names_nvccs_host_compiler(project, edit, tmp_path, winner):
    environ = {}
    for name in NAMING_NVCCS_COMPILER[NAMING_NVCCS_COMPILER.index(winner) :]:
        compiler = script(tmp_path / name, "echo 12.1.0")
        if name == "nvcc-flags":
            edit("sources =", f'nvcc-flags = ["-ccbin", "{compiler}"]\nsources =')
        else:
            environ[name] = f"-ccbin={compiler}" if "FLAGS" in name else str(compiler)
    plan = fakes.plan(project, HOPPER, environ)
    assert ("nvcc's compiler", "gcc 12.1.0", f"{winner}: {tmp_path / winner}") in plan_rows(plan)
    command = " ".join(compile_step(plan, units_of(plan)[-1]).command)
    assert re.findall(r"-ccbin[= ](\S+)", command) == [str(tmp_path / winner)]


def test_the_flags_in_cxx_reach_nvccs_compiler(project, tmp_path):
    compiler = script(tmp_path / "g++", "echo 12.1.0")
    plan = fakes.plan(project, HOPPER, {"CXX": f"{compiler} -B {tmp_path}"})
    command = " ".join(compile_step(plan, units_of(plan)[-1]).command)
    assert f"-ccbin {compiler} " in command and f"-Xcompiler=-B -Xcompiler={tmp_path} " in command


def test_a_compiler_too_old_for_torch(project):
    old = Compiler(("/opt/g++",), "gcc 9.5.0", "CXX")
    with pytest.raises(
        ArchfitError, match=r"(?s)9\.5\.0 .*from CXX.*C\+\+20.*gcc 11 or later.*set CXX"
    ):
        fakes.plan(project, HOPPER, compiler=old)
    assert fakes.plan(project, HOPPER, compiler=old, torch=fakes.torch("2.11.0")).compiler == old


def test_a_new_glibc_gets_a_toolkit_that_fits_it(project, tmp_path):
    def toolkit(name, declaration):
        root = fakes.install_toolkit(tmp_path / name)
        write_files(root, {"include/crt/math_functions.h": f"extern double {declaration};"})
        return read_toolkit(root / "bin" / "nvcc", {})

    def fetched(glibc, *toolkits):
        return build_requirements(fakes.inputs(project, glibc=glibc, toolkits=toolkits))[:-1]

    stock, patched = toolkit("a", "rsqrt(double x)"), toolkit("b", "rsqrt(double x) noexcept")
    assert fetched((2, 42)) == fetched((2, 42), stock) == ["cuda-toolkit[nvcc,cccl]==13.2.*"]
    assert fetched((2, 41), stock) == fetched((2, 42), stock, patched) == []
    newer = fakes.toolkit("13.2.51")
    assert fakes.plan(project, HOPPER, glibc=(2, 42), toolkits=(stock, newer)).toolkit == newer


def test_the_plan_is_a_value(project, tmp_path):
    home = fakes.install_toolkit(tmp_path / "cuda")
    inputs = fakes.inputs(project, environ={"CUDA_HOME": f":{home}"})
    plan = make_plan(inputs)
    assert len(plan.notices) == 2 and make_plan(inputs) == plan
    flags = library_flags(plan, Extension("x", ()), with_torch=True, with_cuda=True)
    (home / "lib" / "libcudart.so.13").unlink()
    assert library_flags(plan, Extension("x", ()), with_torch=True, with_cuda=True) == flags
