"""Tests the rendered headers, dispatch tables and `_archfit.py`."""

import re
import runpy
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest

from archfit.config.lock import Choice
from archfit.planning.dispatch import tables_of
from archfit.planning.units import units_of
from archfit.rendering.record import record_text
from archfit.rendering.renderer import Renderer
from archfit.support.errors import ArchfitError
from support import fakes
from support.projects import extension, write_files, write_project
from support.shell import REPOSITORY, Environment, archfit, run

CUDA_12 = {"torch": fakes.torch("2.4.1+cu121"), "toolkits": (fakes.toolkit("12.1.105"),)}


def rendered(plan, directory):
    return {
        path.name: path.read_text() for path in Renderer(plan).render(units_of(plan), directory)
    }


def test_the_header_has_each_cards_values_and_nothing_that_varies(project, tmp_path):
    cards = fakes.driver("8.6", "9.0")
    header = rendered(fakes.plan(project, driver=cards), tmp_path)["device_config.h"]
    limits = re.findall(r"namespace archfit::(\w+) \{.*?max_shared_memory = (\d+)", header, re.S)
    assert limits == [("sm86", "101376"), ("sm90", "232448")]
    assert "#define ARCHFIT_HAS_SM90 1" in header
    before = (tmp_path / "device_config.h").stat()
    rendered(fakes.plan(project, {"archs": "9.0a;8.6"}, **CUDA_12), tmp_path)
    assert (tmp_path / "device_config.h").stat().st_ino == before.st_ino


@pytest.mark.parametrize(
    ("archs", "most", "least"),
    [
        ("8.0", 166912, 101376),
        ("9.0", 232448, 232448),
        ("9.0+PTX", 232448, 101376),
        ("8.7", 166912, 166912),
    ],
)
def test_the_header_has_the_least_memory_of_the_cards_reached(
    project, tmp_path, archs, most, least
):
    header = rendered(fakes.plan(project, {"archs": archs}), tmp_path)["device_config.h"]
    assert re.findall(r"(max|least)_shared_memory = (\d+)", header) == [
        ("max", str(most)),
        ("least", str(least)),
    ]


def test_an_undefined_name_is_an_error_with_its_line(tmp_path):
    write_project(tmp_path, extension('"a.cpp.j2"'), {"a.cpp.j2": "int x;\n{{ tagrets }}\n"})
    with pytest.raises(ArchfitError, match=r"(?s)a\.cpp\.j2:2: 'tagrets' is undefined.*targets"):
        rendered(fakes.plan(tmp_path), tmp_path / "out")


def test_for_each_in_groups(tmp_path):
    sources = '{ path = "a.cpp.j2", for-each = "sizes", group = 2 }'
    write_project(tmp_path, "options.sizes = [1]" + extension(sources), {"a.cpp.j2": "{{ items }}"})
    files = rendered(fakes.plan(tmp_path, {"sizes": "4,8,16"}), tmp_path / "out")
    assert list(files.values())[1:] == ["[4, 8]", "[16]"]


@pytest.mark.parametrize(
    ("version", "calls"),
    [
        ("1.10.0", {"cudnn_convolution_backward"}),
        ("1.11.0", {"convolution_backward"}),
        ("2.8.0", {"convolution_backward"}),
        ("2.9.0.dev20250902+cu128", {"convolution_backward", "_fused_rms_norm_backward"}),
        ("2.12.1", {"convolution_backward", "_fused_rms_norm_backward"}),
    ],
)
def test_the_backward_source_follows_torch(tmp_path, version, calls):
    settings = ("--torch-version", version, "--archs", "8.0", "--project", REPOSITORY)
    archfit("render", "--out", tmp_path, *settings, env={"PATH": "", "CUDA_HOME": "/nowhere"})
    used = set(re.findall(r"at::(\w+_backward)\(", (tmp_path / "backward.cpp").read_text()))
    assert used == calls | {"native_layer_norm_backward", "native_batch_norm_backward"}


@pytest.mark.parametrize(
    ("target", "family"),
    [
        ("7.0", "dp4a"),
        ("7.5", "sm75"),
        ("9.0", "sm90"),
        *((target, "sm80") for target in ("8.0", "8.6", "8.9", "10.0", "10.3", "12.0", "12.1")),
    ],
)
def test_the_family_of_each_generation(target, family):
    plan = fakes.plan(REPOSITORY, {"archs": target}, **(CUDA_12 if target == "7.0" else {}))
    (table,) = tables_of(plan, "linear")
    assert {candidate.params["family"] for candidate in table.candidates} == {family}
    assert bool(tables_of(plan, "conv")) == (family != "dp4a")


def test_ptx_gets_kernels_that_later_gpus_can_run():
    tables = tables_of(fakes.plan(REPOSITORY, {"archs": "9.0+PTX"}), "linear")
    reached = [(90 in t.reach, 120 in t.reach, t.candidates[0].params["family"]) for t in tables]
    assert reached == [(True, False, "sm90"), (True, True, "sm80")]


@pytest.mark.parametrize(
    ("ops", "kernels"),
    [
        ("nn.Linear,nn.ReLU", {"linear", "relu"}),
        ("nn.Conv2d", {"linear", "conv", "unfold"}),
        ("nn.LayerNorm", set()),
    ],
)
def test_ops_leaves_out_kernels(ops, kernels):
    units = units_of(fakes.plan(REPOSITORY, {"archs": "9.0", "ops": ops}))
    names = " ".join(unit.name for unit in units if unit.suffix == ".cu")
    assert set(re.findall("linear|conv|unfold|relu", names)) == kernels


class TestRecord:
    def write(self, project, tmp_path, given):
        plan = fakes.plan(project, given)
        (tmp_path / "_archfit.py").write_text(record_text(plan))
        return runpy.run_path(tmp_path / "_archfit.py")

    def test_says_where_the_targets_came_from_and_keeps_text(self, project, tmp_path):
        title = "a \"b\" 'c' $HOME\n{{ d }}\\"
        build = self.write(project, tmp_path, {"title": title})["BUILD"]
        assert (build["targets_from"], build["options"]["title"]) == ("fallback-archs", title)
        assert str(tmp_path) not in repr(build) and "/site" not in repr(build)

    @pytest.mark.parametrize(
        ("running", "named"),
        [
            ({"version": "2.15.0+cu130"}, "2.15.0 (CUDA 13.0, C++11"),
            ({"version": "2.14.1+cu126", "cuda": "12.6"}, "2.14.1 (CUDA 12.6, C++11"),
            ({"version": "2.14.1+145a3a7bda.nv25.10"}, "2.14.1+145a3a7bda.nv25.10 (CUDA 13.0"),
            ({"cxx11_abi": False}, "2.14.1 (CUDA 13.0, pre-C++11"),
        ],
    )
    def test_another_torch_is_an_import_error(self, project, tmp_path, running, named):
        self.write(project, tmp_path, {})
        check = (sys.executable, "-B", "-c", "import _archfit; _archfit.check()")
        fakes.install_torch(tmp_path)
        run(*check, cwd=tmp_path)
        fakes.install_torch(tmp_path, **running)
        printed = run(*check, cwd=tmp_path, status=1)
        assert "ImportError: demo was built for torch 2.14.1 (CUDA 13.0, C++11 ABI)" in printed
        assert named in printed and "--no-cache-dir" in printed

    @pytest.mark.parametrize(
        ("installer", "pip", "start"),
        [
            ("pip", "26.1", "{python} -m pip install "),
            ("pip", "22.0.2", "env ARCHFIT_ARCHS=9.0 {python} -m pip install "),
            ("Poetry 2.2", None, "pip --python {python} install "),
            ("uv", "26.1", "uv pip install --python {python} "),
        ],
    )
    def test_the_rebuild_command_suits_the_installer(
        self, project, tmp_path, installer, pip, start
    ):
        environment = Environment(tmp_path / "env", borrow=False)
        for name, version in {"demo": "1.0+cu130", **({"pip": pip} if pip else {})}.items():
            files = {"METADATA": f"Name: {name}\nVersion: {version}", "WHEEL": "x"}
            write_files(environment.site / f"{name}-1.dist-info", {**files, "INSTALLER": installer})
        self.write(project, environment.site, {"archs": "9.0"})
        command = environment.evaluate("import _archfit; print(_archfit.reinstall_command())")
        assert command.startswith(start.format(python=environment.python))
        assert command.endswith("demo==1.0" + ("" if pip == "22.0.2" else " -C archs=9.0"))

    def test_only_what_was_compiled_counts(self, project, edit, tmp_path):
        edit('">=8.0"', '"8.9"')
        record = self.write(project, tmp_path, {"archs": "8.0;9.0+PTX", "layers": "b"})
        assert list(filter(record["runs_on"], [(8, 0), (9, 0), (12, 0)])) == [(9, 0)]
        assert "-C layers=b" in record["reinstall_command"]()

    def test_which_cards_can_run_it(self, project, tmp_path, monkeypatch):
        record = self.write(project, tmp_path, {"archs": "8.6;10.0a;12.0f"})
        cards = [(8, 0), (8, 6), (8, 9), (9, 0), (10, 0), (10, 3), (12, 1), (13, 0)]
        assert "-C archs=8.6,10.0a,12.0f" in record["reinstall_command"]()
        assert list(filter(record["runs_on"], cards)) == [(8, 6), (8, 9), (10, 0), (12, 1)]

        class Cuda:
            get_device_capability = staticmethod(lambda _: (9, 0))
            get_device_name = staticmethod(lambda _: "H100")

        monkeypatch.setitem(sys.modules, "torch", type("torch", (), {"cuda": Cuda}))
        with pytest.raises(RuntimeError, match=r"(?s)8\.6, 10\.0a, 12\.0f, which H100.*archs=9\.0"):
            record["check_device"]()


def test_a_table_serves_only_the_cards_that_have_room_for_its_tiles(tmp_path):
    table = """
        [tool.archfit.tunables.t]
        template = "t.cu.j2"
        inputs = "m:i"
        reference = "m:r"
        cases = [{ n = 8 }]
        spaces = [{ parameters = { kib = [64, 128] }, shared-memory = "kib * 1024" }]
        defaults = [{ params = { kib = 64 } }]
        """ + extension('{ path = "t.cu.j2", for-each = "t" }')
    plan = fakes.plan(write_project(tmp_path, table, {"t.cu.j2": ""}), {"archs": "8.0"})
    measured = SimpleNamespace(choices=[Choice({"n": 8}, {"kib": 128})], device="A100")
    tuned, others = tables_of(replace(plan, tuning={"t": {"8.0": measured}}), "t")
    assert 80 in tuned.reach and 86 not in tuned.reach and 89 not in tuned.reach
    assert 86 in others.reach and others.rows[0].candidate.params == {"kib": 64}
