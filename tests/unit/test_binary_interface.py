"""dlink, py-limited-api and torch-stable-abi, as far as they need no compiler."""

import sys
from types import SimpleNamespace

import pytest

from archfit.build import check_prerequisites
from archfit.check.verdicts import FitChecker
from archfit.compiling.commands import compile_step, device_links
from archfit.compiling.linking import library_flags
from archfit.config.loading import load_project
from archfit.gpu.targets import Target
from archfit.planning.requirements import build_requirements, runtime_dependencies
from archfit.planning.units import units_of
from archfit.rendering.record import CudaNeeds, record_text
from archfit.support.errors import ArchfitError
from support import fakes
from support.projects import extension, write_project

STABLE = 'torch = ">=2.4"\ntorch-stable-abi = "2.10"\nfallback-archs = ["9.0"]\n'


def project_with(root, table=STABLE, extra="", sources='"a.cpp", "b.cu"'):
    return write_project(root, table + extension(sources, extra), {"a.cpp": "", "b.cu": ""})


def steps_of(plan):
    return [compile_step(plan, unit) for unit in units_of(plan)]


@pytest.mark.parametrize(
    ("table", "extra", "said"),
    [
        ('torch-stable-abi = "2.10"', "", "does not use torch"),
        (STABLE.replace("2.10", "2.8"), "", "the first that has this interface is 2.9"),
        (STABLE.replace("2.10", "2.10.0"), "", "in two parts"),
        (STABLE + 'tested-torch = ["2.9.1"]', "", "no release in tool.archfit.tested-torch"),
        ("", 'py-limited-api = "cp310"', 'as in "3.10"'),
        ("", "dlink = true", "no CUDA source"),
    ],
)
def test_mistakes(tmp_path, table, extra, said):
    with pytest.raises(ArchfitError, match=said):
        load_project(project_with(tmp_path, table, extra, '"a.cpp"'))


@pytest.mark.parametrize(
    ("extra", "links"),
    [
        ("", False),
        ("dlink = true", True),
        ('nvcc-flags = ["-rdc=true"]', True),
        ('nvcc-flags = ["--relocatable-device-code", "true"]', True),
        ('nvcc-flags = ["--device-c"]', True),
        ('nvcc-flags = ["-rdc=true", "-rdc=false"]', False),
    ],
)
def test_what_asks_for_a_device_link(tmp_path, extra, links):
    plan = fakes.plan(project_with(tmp_path, extra=extra))
    steps = steps_of(plan)
    assert ("-rdc=true" in steps[1].flags) == links
    found = device_links(plan, plan.project.config.extensions[0], steps)
    assert [step.inputs for step in found] == ([(steps[1].output,)] if links else [])


def test_a_stable_build_has_its_macros_and_its_own_runtime(tmp_path):
    plan = fakes.plan(project_with(tmp_path, extra='py-limited-api = "3.10"'))
    macros = {"-DTORCH_TARGET_VERSION=0x020a000000000000", "-DPy_LIMITED_API=0x030a0000"}
    assert all({*macros, "-DUSE_CUDA"} <= set(step.flags) for step in steps_of(plan))
    flags = library_flags(plan, plan.project.config.extensions[0], with_torch=True, with_cuda=True)
    assert "-lcudart_static" in flags and "-ltorch_python" not in flags
    (step,) = steps_of(fakes.plan(tmp_path, {"cuda": "off"}))
    assert macros <= set(step.flags) and "-DUSE_CUDA" not in step.flags


def test_an_older_torch_neither_builds_nor_is_fetched(tmp_path):
    project = project_with(tmp_path, extra='py-limited-api = "3.10"')
    with pytest.raises(ArchfitError, match=r"found torch 2\.9\.1.*>=2\.10"):
        fakes.plan(project, torch=fakes.torch("2.9.1+cu130"))
    assert build_requirements(fakes.inputs(project, torch=None)) == [
        "abi3info",
        "torch>=2.10,>=2.4",
    ]


def test_a_python_older_than_the_promise_is_found_before_the_build(tmp_path):
    plan = fakes.plan(project_with(tmp_path, extra='py-limited-api = "3.99"'))
    with pytest.raises(ArchfitError, match=r"asks for Python 3\.99 or later"):
        check_prerequisites(plan)


def test_only_a_project_that_may_be_limited_asks_for_the_list(tmp_path):
    project = project_with(tmp_path)
    assert build_requirements(fakes.inputs(project)) == []
    (project / "setup.cfg").write_text("[bdist_wheel]\npy_limited_api = cp310\n")
    assert build_requirements(fakes.inputs(project)) == ["abi3info"]


def test_the_wheels_requirement_leaves_a_nightly_in_place(tmp_path):
    project = load_project(project_with(tmp_path))
    assert runtime_dependencies(project, fakes.torch()) == ["torch>=2.10"]
    assert runtime_dependencies(project, fakes.torch("2.10.0a0+nv25")) == ["torch>=2.10.0a0"]


ANY, CUDA, SAME = CudaNeeds(False, False), CudaNeeds(True, False), CudaNeeds(True, True)


@pytest.mark.parametrize(
    ("needs", "version", "driver", "unmet"),
    [
        (SAME, "2.10.0+cu130", None, None),
        (SAME, "3.0.0.dev20300101+cu132", None, None),
        (ANY, "2.9.1+cu130", None, "torch 2.10 or later"),
        (ANY, "2.13.0+cpu", None, None),
        (CUDA, "2.13.0+cpu", None, "a CUDA build of torch"),
        (CUDA, "2.10.0+cu128", 13, None),
        (CUDA, "2.10.0+cu128", None, None),
        (CUDA, "2.10.0+cu128", 12, "a driver for CUDA 13, not 12"),
        (SAME, "2.10.0+cu128", 13, "a torch for CUDA 13"),
    ],
)
def test_the_import_and_archfit_check_agree(tmp_path, monkeypatch, needs, version, driver, unmet):
    record = {"__file__": str(tmp_path / "demo" / "_archfit.py")}
    exec(record_text(fakes.plan(project_with(tmp_path)), needs), record)
    torch = fakes.torch(version)
    module = SimpleNamespace(
        __version__=version, version=torch, compiled_with_cxx11_abi=lambda: False
    )
    monkeypatch.setitem(sys.modules, "torch", module)
    record |= {"_cuda_of_driver": lambda: driver, "reinstall_command": str}
    machine = SimpleNamespace(torch=torch, driver=fakes.driver(version=driver and f"{driver}.0"))
    misfit = FitChecker(machine, [], {}).by_recorded_torch(record["BUILD"])
    if unmet is None:
        record["check"]()
        assert not misfit.reason
    else:
        assert unmet in misfit.reason
        with pytest.raises(ImportError, match=unmet):
            record["check"]()


def test_archfit_check_finds_a_stable_build_without_kernels(tmp_path):
    record = {}
    plan = fakes.plan(project_with(tmp_path), torch=fakes.torch("2.13.0+cpu"))
    exec(record_text(plan, ANY), record)
    judge = FitChecker(SimpleNamespace(torch=fakes.torch()), [Target(9, 0)], {})
    misfit = judge.by_gpus((), record["BUILD"])
    assert misfit.reason == "built for no GPU, not for 9.0"
