"""Tests reading, replaying, merging and writing locks."""

import json
import resource
import sys
from dataclasses import replace

import pytest

from archfit.config.loading import load_project
from archfit.config.lock import Choice, TuningTable, read_lock
from archfit.config.lock_merging import merge_locks
from archfit.config.lock_writing import write_lock
from archfit.gpu.targets import join
from archfit.planning.dispatch import tables_of
from archfit.planning.format_1 import source_hash
from archfit.planning.planner import make_plan
from archfit.planning.replay import lock_of
from archfit.planning.requirements import build_requirements
from archfit.planning.source_files import source_files
from archfit.probes.compiler import Compiler
from archfit.support.errors import ArchfitError
from support import fakes
from support.projects import extension, write_project
from support.shell import PLUGIN, REPOSITORY, run

FORMAT_1 = REPOSITORY / "tests" / "fixtures" / "format-1.lock"
TABLE = """
torch = ">=2.4"
cutlass = ">=4.2"
options.flavour = "plain"

[tool.archfit.tunables.scale]
template = "scale.cu.j2"
inputs = "tuning:inputs"
reference = "tuning:reference"
cases = [{ size = 8 }]
spaces = [{ parameters = { tile = [1, 96, 193] }, shared-memory = "tile * 1024" }]
defaults = [{ params = { tile = 1 } }]
""" + extension('{ path = "scale.cu.j2", for-each = "scale" }', 'include-dirs = ["csrc"]')
FILES = {"scale.cu.j2": '#include "scale.cuh"', "csrc/scale.cuh": "// 1\n", "csrc/other.h": ""}


@pytest.fixture
def project(tmp_path):
    return write_project(tmp_path, TABLE, FILES)


def tuned(project, target="9.0", tile=96, device="H100", name="archfit.lock"):
    plan = fakes.plan(project, {"archs": target, "flavour": "spicy"})
    measured = TuningTable(
        device,
        source_hash(plan.project, "scale", plan.options),
        (Choice({"size": 8}, {"tile": tile}),),
    )
    write_lock(project / name, lock_of(replace(plan, tuning={"scale": {target: measured}})))
    return project / name


def chosen(plan):
    return [table.candidates[0].params["tile"] for table in tables_of(plan, "scale")]


def test_format_1_is_read_whole(tmp_path):
    write_lock(tmp_path / "again.lock", lock := read_lock(FORMAT_1))
    assert (tmp_path / "again.lock").read_bytes() == FORMAT_1.read_bytes()
    assert (lock.torch.version, lock.toolkit) == ("2.11.0", "13.0.88")
    assert lock.tuning["linear"]["9.0"].device == "NVIDIA H200"


def test_replay_supplies_targets_options_and_choices(project):
    lock = tuned(project)
    plan = fakes.plan(project, {"lock": lock}, {"TORCH_CUDA_ARCH_LIST": "7.5"}, driver=None)
    assert (join(plan.targets), plan.options, chosen(plan)) == ("9.0", {"flavour": "spicy"}, [96])
    assert str(project) not in lock.read_text()
    assert chosen(fakes.plan(project, {"archs": "9.0"})) == [1]  # read only when named


def test_replay_supplies_the_versions_to_fetch(project):
    inputs = fakes.inputs(
        project, {"lock": tuned(project)}, torch=None, toolkits=(fakes.toolkit("13.2.51"),)
    )
    assert build_requirements(inputs) == [
        "torch==2.14.1",
        "cuda-toolkit[nvcc,cccl]==13.0.*",
        "nvidia-cuda-nvcc==13.0.88",
        "nvidia-cutlass==4.2.0.*",
    ]


def test_differences_are_listed_and_update_takes_them(project):
    probes = {"torch": fakes.torch("2.16.0"), "toolkits": (fakes.toolkit("13.2.51"),)}
    inputs = fakes.inputs(project, {"lock": tuned(project)}, **probes)
    message = r"(?s)torch: 2\.14.*lock, 2\.16.*toolkit: 13\.0\.88.*13\.2\.51 here.*--update"
    with pytest.raises(ArchfitError, match=message):
        make_plan(inputs)
    write_lock(project / "new.lock", lock_of(make_plan(inputs, enforce_lock=False)))
    assert chosen(fakes.plan(project, {"lock": project / "new.lock"}, **probes)) == [96]


def test_another_host_compiler_is_a_warning(project):
    plan = fakes.plan(project, {"lock": tuned(project)}, compiler=Compiler(("g++",), "gcc 13.3.0"))
    assert "gcc 13.3.0 and the lock's was gcc 12.2.0" in plan.notices[0]


def test_only_the_kernels_own_sources_invalidate_it(project, edit):
    lock = tuned(project)
    (project / "csrc/other.h").write_text("// unrelated")
    (project / "csrc/scale.cuh").write_bytes(b"// 1\r\n")
    edit("1, 96, 193", "193, 2, 96, 1")
    assert chosen(fakes.plan(project, {"lock": lock})) == [96]
    (project / "csrc/scale.cuh").write_text("// 2\n")
    with pytest.raises(
        ArchfitError, match=r"(?s)other kernel sources.*scale on 9\.0.*archfit tune"
    ):
        fakes.plan(project, {"lock": lock})


@pytest.mark.parametrize(
    ("setting", "header"),
    [
        ('nvcc-flags = ["-Icsrc"]', "scale.cuh"),
        ('nvcc-flags = ["-isystem", "csrc"]', "scale.cuh"),
        ('nvcc-flags = ["-include", "csrc/other.h"]', "other.h"),
    ],
)
def test_a_header_named_through_a_flag_is_part_of_the_source(project, edit, setting, header):
    edit('include-dirs = ["csrc"]', setting)
    lock = tuned(project)
    assert f"csrc/{header}" in source_files(load_project(project))
    (project / "csrc" / header).write_text("// 2\n")
    with pytest.raises(ArchfitError, match="other kernel sources"):
        fakes.plan(project, {"lock": lock})


@pytest.mark.parametrize(
    "setting", ['cuda-macros = ["A"]', 'define-macros = ["A"]', "openmp = true"]
)
def test_what_changes_the_compilers_flags_is_part_of_the_source(project, edit, setting):
    lock = tuned(project)
    edit("include-dirs", f"{setting}\ninclude-dirs")
    with pytest.raises(ArchfitError, match="other kernel sources"):
        fakes.plan(project, {"lock": lock})


def test_the_source_hash_never_changes(project):
    """A different hash would make every stored format-1 lock stale."""
    assert source_hash(load_project(project), "scale", {}) == "51a8f99a0449b55c3475bab082039d83"


def test_an_option_that_the_template_reads_is_part_of_its_source(project):
    assert chosen(fakes.plan(project, {"lock": tuned(project), "flavour": "mild"})) == [96]
    (project / "scale.cu.j2").write_text("// {{ options.flavour }}")
    with pytest.raises(ArchfitError, match="other kernel sources"):
        fakes.plan(project, {"lock": tuned(project), "flavour": "mild"})


def test_tuning_is_not_overwritten_unasked(project):
    hopper, ampere = tuned(project), read_lock(tuned(project, "8.6", name="other"))
    with pytest.raises(ArchfitError, match=r"would lose its tuning \(scale on 9\.0"):
        write_lock(hopper, ampere)
    write_lock(hopper, ampere, force=True)
    assert read_lock(hopper) == ampere


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"device": "H200"}, r"(?s)measured on H100 and now on H200.*--out"),
        ({"choices": (Choice({"size": 9}, {"tile": 1}),)}, 'such as {"size": 8}'),
        (
            {"choices": (Choice({"size": 8}, {"tile": 1}, timed=False),)},
            r"(?s)1 of its cases.*--tune-cases",
        ),
    ],
)
def test_nor_is_a_case_or_another_models_tuning(project, change, message):
    old = read_lock(path := tuned(project))
    new = replace(old, tuning={"scale": {"9.0": replace(old.tuning["scale"]["9.0"], **change)}})
    with pytest.raises(ArchfitError, match=message):
        write_lock(path, new)
    assert read_lock(path) == old


def test_a_tile_too_large_for_the_card_is_refused_when_building(project):
    with pytest.raises(ArchfitError, match=r"needs 197632 bytes of shared memory; 8\.6 has 101376"):
        chosen(fakes.plan(project, {"lock": tuned(project, "8.6", tile=193)}))


def test_merging(project, capsys):
    locks = [
        tuned(project, "9.0", 193, "H100", "a"),
        tuned(project, "8.6", 96, "A10", "b"),
        tuned(project, "9.0", 1, "H200", "c"),
    ]
    write_lock(merged := project / "merged", merge_locks(locks))
    assert "kept the first choices (H100)" in capsys.readouterr().err
    assert chosen(fakes.plan(project, {"lock": merged})) == [96, 193]
    assert chosen(fakes.plan(project, {"lock": merged, "archs": "9.0"})) == [193]
    with pytest.raises(ArchfitError, match=r"covers only 8\.6, 9\.0"):
        fakes.plan(project, {"lock": merged, "archs": "8.0"})
    write_lock(locks[1], replace(read_lock(locks[1]), toolkit="13.2.51"))
    with pytest.raises(ArchfitError, match=r"toolkit: 13\.0\.88 before, 13\.2\.51 in"):
        merge_locks(locks)


def test_a_bom_and_crlf_change_nothing(tmp_path):
    (tmp_path / "l").write_bytes(b"\xef\xbb\xbf" + FORMAT_1.read_bytes().replace(b"\n", b"\r\n"))
    assert read_lock(tmp_path / "l") == read_lock(FORMAT_1)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:200], "is damaged"),
        (lambda text: "[]", "not an archfit lock"),
        (lambda text: "[" * 10**5, "is damaged"),
        (lambda text: json.dumps({"format": 3, "new": 1}), r"(?s)has format 3.*upgrade archfit"),
        (lambda text: text.replace('"choices"', '"choice"'), "is damaged: unknown key 'choice'"),
        (lambda text: text.replace('"13.0.88"', "13"), r"is damaged: lock\.toolkit"),
    ],
)
def test_damage(tmp_path, damage, message):
    (tmp_path / "l").write_text(damage(FORMAT_1.read_text()))
    with pytest.raises(ArchfitError, match=message):
        read_lock(tmp_path / "l")


def test_a_failed_write_leaves_the_old_lock_whole(tmp_path):
    (tmp_path / "l").write_text(old := FORMAT_1.read_text() + " ")
    code = (
        f"import resource; resource.setrlimit({resource.RLIMIT_FSIZE}, (500, 500));"
        f"from archfit.cli import main; main(['lock', '--merge', '{FORMAT_1}', '--out', 'l'])"
    )
    printed = run(
        sys.executable, "-B", "-c", code, cwd=tmp_path, env={"PYTHONPATH": PLUGIN}, status=2
    )
    assert "cannot write the lock" in printed
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("l", old)]


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("shared-memory", 'constraints = ["tile != 96"], shared-memory', "breaks the constraint"),
        ("1, 96, 193", "1, 193", "tile=96 is in no space"),
        ("size = 8", "rows = 8", "dimensions"),
    ],
)
def test_a_choice_that_the_project_no_longer_allows_is_stale(project, edit, old, new, reason):
    lock = tuned(project)
    edit(old, new)
    with pytest.raises(ArchfitError, match=rf"(?s)scale on 9\.0: .*{reason}.*tune --lock"):
        fakes.plan(project, {"lock": lock})
    plan = fakes.plan(project, {"lock": lock, "tune": "full"})
    assert chosen(plan) == [1] and lock_of(plan).tuning == read_lock(lock).tuning


def test_whatever_is_written_can_be_read(project):
    params = {f"parameter_{i}": i for i in range(10)}
    table = TuningTable("H100", "0", tuple(Choice({"size": n + 1}, params) for n in range(1000)))
    tuning = {name: dict.fromkeys("123456", table) for name in "abc"}
    large = replace(read_lock(FORMAT_1), tuning=tuning)
    write_lock(project / "large", large)
    assert (project / "large").stat().st_size > 4 << 20 and read_lock(project / "large") == large
    many = replace(large, targets=tuple(f"{8 + n // 10}.{n % 10}" for n in range(33)))
    with pytest.raises(ArchfitError, match="33 targets"):
        write_lock(project / "many", many)


@pytest.mark.parametrize("name", ["pyproject.toml", "uv.lock", "package.json", "binary"])
def test_what_is_no_lock_is_never_overwritten(project, name):
    texts = {"uv.lock": b"version = 1", "package.json": b'{"format": 1}', "binary": b"\xff\0"}
    if name in texts:
        (project / name).write_bytes(texts[name])
    before = (project / name).read_bytes()
    with pytest.raises(ArchfitError, match="is not an archfit lock"):
        write_lock(project / name, read_lock(FORMAT_1), force=True)
    assert (project / name).read_bytes() == before


def test_a_linked_lock_is_written_through(project):
    real = tuned(project, name="real")
    real.chmod(0o664)
    (link := project / "link").symlink_to(real)
    write_lock(link, replace(read_lock(link), compiler="gcc 99"))
    assert link.is_symlink() and read_lock(real).compiler == "gcc 99"
    assert real.stat().st_mode & 0o777 == 0o664
