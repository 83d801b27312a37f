"""Tests how GPU targets are parsed and chosen."""

import pytest

from archfit.gpu.targets import gencode_flags, join, parse_targets
from archfit.planning.units import units_of
from archfit.support.errors import ArchfitError
from support import fakes

PRESET = "5.2 6.0 7.0 7.5 8.0 9.0+PTX"


def listed(project, text, **probes):
    return fakes.plan(project, {}, {"TORCH_CUDA_ARCH_LIST": text}, **probes)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        *((t, "8.0, 8.6") for t in ["8.0;8.6", "8.0 8.6", "8.0,8.6", "8.0; 8.6", '"8.0;8.6"']),
        ("86", "8.6"),
        ("sm_86", "8.6"),
        ("compute_90a", "9.0a"),
        ("120", "12.0"),
        ("8", "8.0"),
        ("Ampere", "8.0, 8.6+PTX"),
        ("hopper", "9.0+PTX"),
        ("12.0f;9.0a;8.6+PTX", "8.6+PTX, 9.0a, 12.0f"),
        ("9.0a 9.0+PTX 9.0", "9.0+PTX, 9.0a"),
        ("", "7.5, 9.0+PTX"),
        ('""', "7.5, 9.0+PTX"),
        ("all", "7.5, 8.0, 8.6, 8.7, 8.9, 9.0, 10.0, 10.3, 11.0, 12.0, 12.1"),
    ],
)
def test_spellings(project, text, expected):
    assert join(listed(project, text).targets) == expected


def test_native_is_the_visible_gpus(project):
    assert join(listed(project, "native", driver=fakes.driver("8.9")).targets) == "8.9"
    with pytest.raises(ArchfitError, match="says native, but no CUDA driver"):
        listed(project, "native")


@pytest.mark.parametrize("token", ["8.x", "cpu", "8.0a", "9.0f", "8.60"])
def test_a_bad_token_is_shown_with_a_good_one(project, token):
    with pytest.raises(ArchfitError, match=rf"(?s)'{token}' in TORCH_CUDA_ARCH_LIST.*like 8\.6"):
        listed(project, f"8.0;{token}")


def test_a_preset_list_loses_what_cannot_be_built(project):
    plan = listed(project, PRESET)
    assert join(plan.targets) == "7.5, 8.0, 9.0+PTX"
    assert [notice.split()[2] for notice in plan.notices] == ["5.2", "6.0", "7.0"]
    with pytest.raises(ArchfitError, match=r"no target .* needs 7\.5 or later"):
        listed(project, "5.2 7.0")
    with pytest.raises(ArchfitError, match=r"cannot build for 5\.2"):
        fakes.plan(project, {"archs": PRESET})


def test_volta_needs_cuda_12(project, edit):
    edit('min-arch = "7.5"', 'min-arch = "7.0"')
    with pytest.raises(ArchfitError, match="Volta needs a CUDA 12 toolkit"):
        fakes.plan(project, {"archs": "7.0"})


def test_a_capability_that_only_nvcc_knows_is_built_cautiously(project):
    future = fakes.toolkit(capabilities=frozenset({90, 130}))
    assert (
        "cautious limits" in fakes.plan(project, {"archs": "13.0"}, toolkits=(future,)).notices[0]
    )


def test_gpus(project):
    plan = fakes.plan(project, driver=fakes.driver("9.0", "6.1", "8.6", "9.0"))
    assert (join(plan.targets), plan.origins["targets"]) == ("8.6, 9.0", "gpus")
    assert plan.notices == ("left out 6.1 (demo needs 7.5 or later)",)
    with pytest.raises(ArchfitError, match="no target from gpus"):
        fakes.plan(project, driver=fakes.driver("6.1"))


@pytest.mark.parametrize(("card", "target"), [("10.7", "10.3"), ("13.0", "12.1+PTX")])
def test_a_card_newer_than_nvcc(project, card, target):
    plan = fakes.plan(project, driver=fakes.driver(card))
    assert join(plan.targets) == target
    assert f"predates Card {card}" in plan.notices[0]


@pytest.mark.parametrize(
    ("card", "target"), [("10.3", "10.0"), ("11.0", "10.1"), ("8.8", "8.6"), ("13.0", "12.0+PTX")]
)
def test_tegras_targets_serve_only_tegra(project, card, target):
    nvcc = fakes.toolkit("12.8.93", capabilities=frozenset({80, 86, 87, 90, 100, 101, 120}))
    probes = {"toolkits": (nvcc,), "torch": fakes.torch("2.8.0+cu128")}
    assert join(fakes.plan(project, driver=fakes.driver(card), **probes).targets) == target


def test_a_pattern_cannot_ask_for_a_target_that_nvcc_lacks(project):
    probes = {"toolkits": (fakes.toolkit("11.8.89"),), "torch": fakes.torch("2.4.1+cu118")}
    with pytest.raises(ArchfitError, match=r"(?s)hopper\.cu is written for 9\.0a.*CUDA 12\.0"):
        fakes.plan(project, {"archs": "9.0"}, **probes)
    assert fakes.plan(project, {"archs": "8.0"}, **probes).cuda


def test_no_gpu_is_never_a_cpu_build(project, edit):
    plan = fakes.plan(project)
    assert plan.cuda and plan.origins["targets"] == "fallback-archs"
    edit('fallback-archs = ["7.5", "9.0+PTX"]', "")
    with pytest.raises(ArchfitError, match="nothing names a target"):
        fakes.plan(project)


def test_a_source_is_compiled_only_for_its_own_archs(project):
    units = units_of(fakes.plan(project, {"archs": "7.5;9.0+PTX;12.0"}))
    assert {unit.name: join(unit.targets) for unit in units[1:]} == {
        "any.cu": "7.5, 9.0+PTX, 12.0",
        "ampere.cu": "9.0+PTX, 12.0",
        "hopper.cu": "9.0a",
    }
    turing = units_of(fakes.plan(project, {"archs": "7.5"}))
    assert [unit.name for unit in turing] == ["binding.cpp", "any.cu"]


def test_a_family_target_replaces_its_plain_twin_but_not_its_ptx():
    assert gencode_flags(parse_targets("10.0+PTX 10.0f", "test")) == [
        "-gencode=arch=compute_100,code=compute_100",
        "-gencode=arch=compute_100f,code=sm_100f",
    ]


def test_limits():
    many = " ".join(f"{major}.{minor}" for major in range(7, 12) for minor in range(10))
    with pytest.raises(ArchfitError, match="50 targets; the limit is 32"):
        parse_targets(many, "archs")
    with pytest.raises(ArchfitError, match="the limit is 4096"):
        parse_targets("8.0;" * 10**6, "archs")
