"""What the table can say: conditions, groups of flags, toolkits, submodules and coverage."""

import json

import pytest

from archfit.compiling.preview import commands_of
from archfit.config.loading import load_project
from archfit.planning.planner import make_render_plan
from archfit.planning.requirements import build_requirements
from archfit.planning.source_files import source_files
from archfit.planning.summary import as_json
from archfit.planning.units import units_of
from archfit.rendering.renderer import Renderer
from archfit.support.errors import ArchfitError
from support import fakes
from support.projects import extension, write_files, write_project

FILES = dict.fromkeys(["a.cpp", "b.cpp", "k.cu", "hopper.cu"], "")
HEAD = 'torch = ">=2.4"\nfallback-archs = ["8.0", "9.0"]\n'
CUDA_12 = {"torch": fakes.torch("2.8.0+cu128"), "toolkits": (fakes.toolkit("12.4.131"),)}


def project_with(root, sources, extra="", table="", files=None):
    return write_project(root, HEAD + table + extension(sources, extra), {**FILES, **(files or {})})


def names(plan):
    return [unit.name for unit in units_of(plan)]


def command_for(plan, name):
    return next(words for label, words in commands_of(plan) if label.split()[0] == name)


@pytest.mark.parametrize(
    ("when", "holds"),
    [
        ('toolkit = ">=12.4"', True),
        ('toolkit = ">12.4"', False),
        ('toolkit = "<=12.4"', True),
        ('toolkit = "==12.4"', True),
        ('toolkit = "==12.*"', True),
        ('toolkit = ">=12.4.200"', False),
        ('toolkit = ">=12.10"', False),
        ('toolkit = ["<12", ">=12.3,<13"]', True),
        ('torch = ">=2.9"', False),
        ('torch = ">=2.8", toolkit = ">=12"', True),
        ('torch = ">=2.8", toolkit = ">=13"', False),
    ],
)
def test_conditions_on_versions(tmp_path, when, holds):
    project = project_with(tmp_path, f'"k.cu", {{ path = "a.cpp", when = {{ {when} }} }}')
    plan = fakes.plan(project, **CUDA_12)
    assert ("a.cpp" in names(plan)) == holds
    assert [entry["name"] for entry in as_json(plan)["left_out"]] == ([] if holds else ["a.cpp"])


def test_a_nightly_counts_as_its_release_and_no_cuda_has_no_toolkit(tmp_path):
    sources = """{ path = "a.cpp", when = { torch = ">=2.15" } },
        { path = "b.cpp", when = { toolkit = "<99" } }"""
    nightly = fakes.torch("2.15.0.dev20260901+cu130")
    plan = fakes.plan(project_with(tmp_path, sources), {"cuda": "off"}, torch=nightly)
    assert names(plan) == ["a.cpp"]
    assert as_json(plan)["left_out"][0]["why"] == "it needs toolkit <99; this build has none"


GROUPS = """
define-macros = ["OWN"]
flags = [
  { when = { toolkit = ">=13" }, define-macros = { NEW = 2 }, nvcc-flags = ["--use_fast_math"] },
  { when = { fp8 = true }, cxx-flags = ["-UOWN"], libraries = ["z"], include-dirs = ["fp8"] },
  { archs = ["9.0"], define-macros = ["WITH_HOPPER"] },
]
"""


def test_flags_by_condition_and_by_source(tmp_path):
    table = 'options.fp8 = false\nflags = [{ define-macros = ["SHARED"] }]\n'
    sources = """"a.cpp", "k.cu", { path = "b.cpp", cxx-flags = ["-mavx2"], define-macros = ["B"] },
        { path = "hopper.cu", nvcc-flags = ["-maxrregcount=64"] }"""
    project = project_with(tmp_path, sources, GROUPS, table)

    def macros(plan, name):
        ours = ("SHARED", "OWN", "NEW=2", "WITH_HOPPER", "B")
        return [word for word in command_for(plan, name) if word[2:] in ours]

    plan = fakes.plan(project, {"archs": "8.0"}, **CUDA_12)
    assert macros(plan, "a.cpp") == macros(plan, "k.cu") == ["-DSHARED", "-DOWN"]
    assert macros(plan, "b.cpp") == ["-DSHARED", "-DOWN", "-DB"]
    assert "-mavx2" in command_for(plan, "b.cpp") and "-mavx2" not in command_for(plan, "a.cpp")
    assert "-maxrregcount=64" in set(command_for(plan, "hopper.cu")) - {*command_for(plan, "k.cu")}
    assert "--use_fast_math" not in command_for(plan, "k.cu")
    assert "-lz" not in command_for(plan, "demo._C")

    plan = fakes.plan(project, {"fp8": "on"})
    assert macros(plan, "a.cpp") == ["-DSHARED", "-DOWN", "-DNEW=2", "-DWITH_HOPPER", "-UOWN"]
    assert "--use_fast_math" in command_for(plan, "k.cu") and "-Ifp8" in command_for(plan, "a.cpp")
    assert "-lz" in command_for(plan, "demo._C")


def test_a_group_for_cuda_makes_a_cpp_project_use_it(tmp_path):
    group = 'flags = [{ when = { cuda = true }, define-macros = ["WITH_CUDA"] }]'
    project = project_with(tmp_path, '"a.cpp"', group)
    assert "-DWITH_CUDA" in command_for(fakes.plan(project), "a.cpp")
    assert "-DWITH_CUDA" not in command_for(fakes.plan(project, {"cuda": "off"}), "a.cpp")


@pytest.mark.parametrize(
    ("extra", "table", "message"),
    [
        ('when = { toolkit = "12.4" }', "", "write a range"),
        ("when = { toolkit = 12.4 }", "", "write a range"),
        ('when = { tolkit = ">=12" }', "", "did you mean 'toolkit'"),
        ('flags = [{ nvcc-flags = ["-arch=sm_80"] }]', "", "archfit does itself"),
        ('flags = [{ nvcc = ["-O2"] }]', "", "did you mean 'nvcc-flags'"),
        ("", "flags = [{ when = { fp8 = true } }]\n", "unknown condition 'fp8'"),
        ("", 'toolkit = "12.4"\n', "write a range"),
        ("", 'options.a = { default = 1, env = "A B" }\n', "name of a variable"),
        ("", 'hand-over.script = "gone.py"\n', "not a file"),
        ("", 'hand-over = { script = "a.cpp", platforms = ["mac"] }\n', "did you mean 'macos'"),
    ],
)
def test_mistakes_are_named(tmp_path, extra, table, message):
    with pytest.raises(ArchfitError, match=message):
        load_project(project_with(tmp_path, '"k.cu"', extra, table))


def test_an_options_own_variable_yields_to_archfits(tmp_path):
    table = 'options.fp8 = { default = false, env = "DEMO_FP8" }\n'
    project, own = project_with(tmp_path, '"k.cu"', table=table), {"DEMO_FP8": "TRUE"}
    assert fakes.plan(project, {}, own).options == {"fp8": True}
    assert fakes.plan(project, {}, {**own, "ARCHFIT_FP8": "0"}).options == {"fp8": False}
    for text, value in (("Y", True), ("n", False)):
        assert fakes.plan(project, {}, {"DEMO_FP8": text}).options == {"fp8": value}
    with pytest.raises(ArchfitError, match="'maybe' in DEMO_FP8"):
        fakes.plan(project, {}, {"DEMO_FP8": "maybe"})


def test_a_minimum_toolkit_is_chosen_fetched_or_asked_for(tmp_path):
    project = project_with(tmp_path / "12", '"k.cu"', table='toolkit = ">=12.6"\n')
    with pytest.raises(ArchfitError, match=r"needs CUDA >=12\.6, but the toolkit in .* 12\.4\.131"):
        fakes.plan(project, **CUDA_12)
    both = (*CUDA_12["toolkits"], fakes.toolkit("12.9.86"))
    assert fakes.plan(project, **{**CUDA_12, "toolkits": both}).toolkit.version == "12.9.86"

    sources = '{ path = "k.cu", when = { toolkit = ">=13.2" } }'
    project = project_with(tmp_path / "13", sources, table='toolkit = ">=13.2"\n')
    assert build_requirements(fakes.inputs(project)) == ["cuda-toolkit[nvcc,cccl]==13.2.*"]
    plan = fakes.plan(project)
    assert plan.missing == ("cuda-toolkit[nvcc,cccl]==13.2.*",) and names(plan) == ["k.cu"]


def test_templates_see_the_toolkit(tmp_path):
    text = '{{ toolkit.version }} {{ toolkit.major }} {{ toolkit.version >= "12.10" }}'
    files = {"t.cpp.j2": f"{{% if toolkit %}}{text}{{% endif %}}"}
    project = project_with(tmp_path, '"k.cu", "t.cpp.j2"', files=files)

    def rendered(render_plan):
        return Renderer(render_plan).texts(units_of(render_plan))["t.cpp"]

    assert rendered(fakes.plan(project, **CUDA_12)) == "12.4.131 12 False"
    assert rendered(fakes.plan(project, {"cuda": "off"})) == ""
    elsewhere = fakes.inputs(project, {"torch-version": "2.11.0"})
    assert rendered(make_render_plan(elsewhere)) == "13.0 13 True"


GITMODULES = {".gitmodules": '[submodule "x"]\n\tpath = third party/x\n\turl = ../x\n'}
NOT_THERE = r"(?s)submodule third party/x is not checked out.*--recursive -- 'third party/x'"


def test_a_declared_submodule_stops_the_plan_where_it_is_needed(tmp_path):
    table = 'submodules = [{ path = "third party/x", when = { cuda = true } }]\n'
    project = project_with(tmp_path, '"a.cpp", "k.cu"', 'include-dirs = ["third party/x/i"]', table)
    with pytest.raises(ArchfitError, match=NOT_THERE):
        fakes.plan(project)
    assert names(fakes.plan(project, {"cuda": "off"})) == ["a.cpp"]
    write_files(project, {"third party/x/i/by_macro.h": "", "third party/x/docs/big.pdf": ""})
    assert names(fakes.plan(project)) == ["a.cpp", "k.cu"]
    assert source_files(load_project(project)) == ["a.cpp", "k.cu", "third party/x/i/by_macro.h"]


def test_an_undeclared_empty_submodule_is_named_too(tmp_path):
    write_files(tmp_path, GITMODULES)
    (tmp_path / "third party/x").mkdir(parents=True)
    project = project_with(tmp_path / "sub", '"k.cu"', 'include-dirs = ["../third party/x/i"]')
    assert "submodule ../third party/x is not checked out" in "".join(fakes.plan(project).notices)
    with pytest.raises(ArchfitError, match=NOT_THERE):
        load_project(project_with(tmp_path, '"third party/x/*.cu"'))


@pytest.fixture
def for_hopper(tmp_path):
    host = '[[tool.archfit.extensions]]\nname = "demo._host"\nsources = ["b.cpp"]\n'
    extra = f'archs = ["9.0a"]\nwhen = {{ kernels = true }}\n{host}'
    shared = 'flags = [{ when = { cuda = true }, define-macros = ["WITH_CUDA"] }]\n'
    return project_with(tmp_path, '"a.cpp", "k.cu"', extra, f"options.kernels = true\n{shared}")


@pytest.mark.parametrize(
    ("given", "environ"),
    [({"archs": "10.3"}, {}), ({"archs": "9.0,10.3"}, {}), ({}, {"TORCH_CUDA_ARCH_LIST": "10.3"})],
)
def test_a_named_target_that_no_extension_serves_stops_the_build(for_hopper, given, environ):
    with pytest.raises(ArchfitError, match=r"serves 10\.3:\n  demo._C: it is for 9\.0a, not for"):
        fakes.plan(for_hopper, given, environ)


@pytest.mark.parametrize(
    ("given", "environ", "gpus"),
    [
        ({"archs": "all"}, {}, ()),
        ({}, {"TORCH_CUDA_ARCH_LIST": "8.0 9.0"}, ()),
        ({}, {}, ()),
        ({}, {}, ("8.0",)),
    ],
)
def test_other_unserved_targets_get_a_warning(for_hopper, given, environ, gpus):
    plan = fakes.plan(for_hopper, given, environ, driver=fakes.driver(*gpus))
    assert "warning: no extension of demo serves" in "".join(plan.notices)


def test_what_an_option_turns_off_is_not_missed(for_hopper):
    plan = fakes.plan(for_hopper, {"archs": "10.3", "kernels": "off"})
    assert as_json(plan)["extensions"] == ["demo._host"] and not plan.notices
    assert "it needs kernels = true, not false" in json.dumps(as_json(plan)["left_out"])


def test_a_target_with_only_host_code_gets_a_warning(tmp_path):
    project = project_with(tmp_path, '"a.cpp", { path = "hopper.cu", archs = ["9.0a"] }')
    assert "no kernel is compiled for 8.0" in "".join(fakes.plan(project).notices)


def test_a_later_macro_replaces_one_that_nvcc_gets_in_a_header(tmp_path):
    source = '{ path = "k.cu", define-macros = ["PAIR=c"] }'
    plan = fakes.plan(project_with(tmp_path, source, 'define-macros = ["PAIR=a,b"]'))
    assert "-DPAIR=c" in command_for(plan, "k.cu") and "-include" not in command_for(plan, "k.cu")


@pytest.mark.parametrize(
    ("sources", "extra"),
    [('"k.cu"', "when = { skip = false }"), ('"a.cpp", { path = "k.cu", when.skip = false }', "")],
)
def test_an_option_that_skips_the_kernels_needs_no_cuda_torch(tmp_path, sources, extra):
    project = project_with(tmp_path, sources, extra, 'cuda = "on"\noptions.skip = false\n')
    cpu_only = fakes.torch("2.14.1+cpu")
    assert not fakes.plan(project, {"skip": "on"}, torch=cpu_only).cuda
    with pytest.raises(ArchfitError, match="is CPU-only"):
        fakes.plan(project, torch=cpu_only)
