"""Finding, reading and choosing torch."""

import importlib.util
import os
import sys

import pytest

from archfit.config.loading import load_project
from archfit.planning.requirements import build_requirements, local_label, runtime_dependencies
from archfit.planning.standard import with_standard
from archfit.planning.units import units_of
from archfit.probes.environments import find_environment
from archfit.probes.torch import read_torch
from archfit.support.errors import ArchfitError
from support import fakes
from support.shell import Environment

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


class TestHiddenEnvironments:
    @pytest.fixture(autouse=True)
    def _inside_a_build_environment(self, tmp_path, monkeypatch):
        monkeypatch.setattr(sys, "prefix", "/cache/builds-v0/.tmp1")
        monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
        self.full, self.bare = (
            Environment(tmp_path / name, borrow=False) for name in (".venv", "bare")
        )
        self.torch = fakes.install_torch(self.full.site).resolve()

    @pytest.mark.parametrize("hint", ["VIRTUAL_ENV", "CONDA_PREFIX", "PATH", ".venv"])
    def test_each_hint(self, tmp_path, hint):
        environ = {
            "VIRTUAL_ENV": sys.prefix,
            hint: str(self.full.path / ("bin" * (hint == "PATH"))),
        }
        found = find_environment(None, environ, tmp_path if hint == ".venv" else tmp_path / "x")
        assert (found.torch, found.guessed) == (self.torch, True)
        assert found.origin.endswith(hint)

    def test_an_activated_environment_without_torch_ends_the_search(self, tmp_path):
        assert find_environment(None, {"VIRTUAL_ENV": str(self.bare.path)}, tmp_path).torch is None

    def test_another_python_abi_is_never_used(self, tmp_path, monkeypatch):
        monkeypatch.setattr("archfit.probes.environments.python_abi", lambda: "cpython-39")
        assert find_environment(None, {}, tmp_path).torch is None
        with pytest.raises(ArchfitError, match="the build runs on cpython-39"):
            find_environment(str(self.full.python), os.environ, tmp_path)

    def test_the_python_setting_comes_first(self, tmp_path):
        environ = {"VIRTUAL_ENV": str(self.bare.path)}
        assert find_environment(str(self.full.python), environ, tmp_path).torch == self.torch
