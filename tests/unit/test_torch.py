"""Tests finding, reading and choosing torch."""

import pytest

from archfit.compiling.commands import compile_step
from archfit.compiling.linking import library_flags
from archfit.config.declarations import Extension
from archfit.config.loading import load_project
from archfit.planning.requirements import build_requirements, local_label, runtime_dependencies
from archfit.planning.standard import with_standard
from archfit.planning.units import units_of
from archfit.probes.torch import read_torch
from archfit.support.errors import ArchfitError
from support import fakes
from support.projects import write_files

CPU_TORCH = fakes.torch("2.13.0+cpu")


def test_identity_is_version_cuda_and_abi(tmp_path):
    variants = [
        ("2.6.0+cu124", "12.4", False),
        ("2.6.0+cu126", "12.6", False),
        ("2.6.0", "12.6", True),
    ]
    found = [
        read_torch(fakes.install_torch(tmp_path / str(i), version, cuda, cxx11_abi=abi))
        for i, (version, cuda, abi) in enumerate(variants)
    ]
    assert len({torch.identity for torch in found}) == 3
    assert [local_label("auto", torch) for torch in found[1:]] == [
        "cu126.torch2.6.0.abi0",
        "cu126.torch2.6.0",
    ]
    assert found[0].pybind11_macros[2] == 'PYBIND11_BUILD_ABI="_cxxabi1011"'
    assert found[0].toolkit_pin == "13.0.3"


def test_a_broken_torch_is_named(tmp_path):
    (fakes.install_torch(tmp_path) / "lib" / "libc10.so").unlink()
    with pytest.raises(ArchfitError, match=r"(?s)is broken.*--force-reinstall torch"):
        read_torch(tmp_path / "torch")


@pytest.mark.parametrize(
    ("version", "standard"), [("2.11.0", 17), ("2.12.0.dev1", 20), ("2.14.1", 20)]
)
def test_the_standard_follows_torch(project, edit, version, standard):
    edit("sources =", 'cxx-flags = ["-std=c++14"]\nsources =')
    plan = fakes.plan(project, {"archs": "9.0"}, torch=fakes.torch(version))
    assert plan.cxx_standard == standard
    assert plan.notices == (f"demo._C asks for C++14; raised to C++{standard} for torch {version}",)
    assert with_standard(["-O2", "-std=gnu++2b"], standard) == ["-std=gnu++23", "-O2"]


@pytest.mark.parametrize(
    ("torch", "message"),
    [
        (fakes.torch("2.3.1"), r"found torch 2\.3\.1.*needs torch>=2\.4"),
        (fakes.torch("2.9.1+rocm6.4", cuda=None, hip="6.4"), "ROCm build"),
    ],
)
def test_an_unsupported_torch_stops(project, torch, message):
    with pytest.raises(ArchfitError, match=message):
        fakes.plan(project, torch=torch)


def test_an_old_driver_is_pointed_out(project):
    (notice,) = fakes.plan(project, driver=fakes.driver("9.0", version="12.4")).notices
    assert "up to 12.4" in notice and "needs CUDA 13.0" in notice


@pytest.mark.parametrize(
    ("given", "environ", "probes"),
    [
        ({"cuda": "off", "archs": "9.0"}, {"FORCE_CUDA": "1"}, {"driver": fakes.driver("9.0")}),
        ({}, {"TORCH_CUDA_ARCH_LIST": "9.0", "FORCE_CUDA": "0"}, {"torch": CPU_TORCH}),
    ],
)
def test_without_cuda_its_sources_are_left_out(project, given, environ, probes):
    plan = fakes.plan(project, given, environ, toolkits=(), **probes)
    assert [unit.name for unit in units_of(plan)] == ["binding.cpp"]
    assert "CUDA sources are left out" in plan.notices[0]
    assert build_requirements(fakes.inputs(project, given, environ, toolkits=(), **probes)) == []


@pytest.mark.parametrize(
    ("given", "environ", "gpus"),
    [
        ({"cuda": "on"}, {}, ()),
        ({}, {"FORCE_CUDA": "1"}, ()),
        ({"archs": "9.0"}, {}, ()),
        ({}, {}, ("9.0",)),
    ],
)
def test_a_cpu_torch_stops_where_cuda_is_wanted(project, given, environ, gpus):
    with pytest.raises(ArchfitError, match=r"(?s)CPU-only, but.*cuda=off"):
        fakes.plan(project, given, environ, torch=CPU_TORCH, driver=fakes.driver(*gpus))


def test_torch_is_fetched_only_where_there_is_none(project):
    def fetched(given=None, **probes):
        return build_requirements(fakes.inputs(project, given, **probes))[:-1]

    assert fetched() == []
    assert fetched(torch=None) == ["torch==2.14.1"]
    assert fetched({"torch-version": "2.11.0"}, torch=None, toolkits=()) == [
        "torch==2.11.0",
        "cuda-toolkit[nvcc,cccl]",
    ]
    with pytest.raises(ArchfitError, match=r"(?s)needs torch==2\.14\.1.*--no-build-isolation"):
        fakes.plan(project, torch=None).require_installed()


def test_the_wheel_pins_torch_and_the_sdist_does_not(project):
    assert runtime_dependencies(load_project(project), fakes.torch()) == ["torch==2.14.1"]
    assert runtime_dependencies(load_project(project), None) == ["torch>=2.4"]


NGC = ("2.9.0a0+50eac811a6.nv25.09", "2.9.0a0+145a3a7bda.nv25.10")


def test_a_vendors_build_is_part_of_the_pin_and_the_label(project, tmp_path):
    torch = read_torch(fakes.install_torch(tmp_path, NGC[0]))
    assert runtime_dependencies(load_project(project), torch) == [
        "torch==2.9.0a0+50eac811a6.nv25.9"
    ]
    assert local_label("auto", torch) == "cu130.torch2.9.0a0.50eac811a6.nv25.09"
    assert torch.as_recorded != read_torch(fakes.install_torch(tmp_path, NGC[1])).as_recorded


def test_the_pin_is_the_version_that_installers_see(project, tmp_path):
    root = fakes.install_torch(tmp_path, "2.5.1.post303")
    (tmp_path / "torch-2.5.1.post303.dist-info").rename(tmp_path / "torch-2.5.1-py3.11.egg-info")
    assert runtime_dependencies(load_project(project), read_torch(root)) == ["torch==2.5.1"]


def test_conda_keeps_torchs_headers_and_libraries_in_its_prefix(project, tmp_path):
    root = fakes.install_torch(tmp_path / "lib/python3.11/site-packages")
    (root / "lib/libc10.so").rename(tmp_path / "lib/libc10.so")
    write_files(tmp_path, {"include/ATen/ATen.h": "", "lib/libcudart.so.13": ""})
    plan = fakes.plan(project, {"archs": "9.0"}, torch=read_torch(root))
    command = compile_step(plan, units_of(plan)[0]).command
    shared = [word for word in command if word.startswith(".archfit/torch-prefix")]
    assert shared == [".archfit/torch-prefix", ".archfit/torch-prefix/torch/csrc/api/include"]
    flags = library_flags(plan, Extension("x", ()), with_torch=True, with_cuda=True)
    assert {f"-L{tmp_path / 'lib'}", str(tmp_path / "lib/libcudart.so.13")} <= set(flags)
