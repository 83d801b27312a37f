"""Tests each known repair on its example of the same name in tests/fixtures/repairs.

An example source must fail in the real compiler, match its repair, and build with it. If it has a
`main`, it is also run. Its comments may give `Flags:` and `Link flags:`.

NAME.txt holds a tool's output, for errors in build scripts and in releases newer than CI's.
NAME.slow.cpp and NAME.slow.cu are examples with heavy headers.
"""

import os
import re
import subprocess
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import pytest

from archfit.compiling.repairs.catalogue import advice_for, catalogue, matching_entries, repairs_for
from archfit.compiling.repairs.missing import missing_names, short_name
from archfit.compiling.repairs.tracker import with_repairs
from archfit.compiling.step import Step
from archfit.compiling.view import REPAIRS, REPAIRS_IN_VIEW
from archfit.probes.toolkit import find_toolkits
from support.shell import REPOSITORY

EXAMPLES = REPOSITORY / "tests" / "fixtures" / "repairs"
KINDS = {".c": "c", ".cpp": "c++", ".cu": "cuda"}
TORCH = Path(find_spec("torch").origin).parent
WHEELS = sorted(TORCH.parent.glob("nvidia/*/include"))
CUDA = next(iter(find_toolkits(os.environ, [TORCH.parent])))
LIBRARIES = tuple(f"-L{folder}" for folder in CUDA.library_dirs)
TOOLS = {
    "c": (os.environ.get("CC", "gcc"),),
    "c++": (os.environ.get("CXX", "g++"), "-std=c++20"),
    "cuda": (f"{CUDA.root}/bin/nvcc", "-std=c++20", "-arch=sm_80", "--expt-relaxed-constexpr"),
}
HEADERS = (
    f"-I{TORCH}/include",
    f"-I{TORCH}/include/torch/csrc/api/include",
    *(word for folder in (CUDA.include, *WHEELS) for word in ("-isystem", str(folder))),
)
pytestmark = pytest.mark.skipif(int(CUDA.version.split(".")[0]) < 13, reason="needs CUDA 13")


def attempt(*command):
    done = subprocess.run(
        [str(word).replace(REPAIRS_IN_VIEW, str(REPAIRS)) for word in command],
        env={**os.environ, "LC_ALL": "C"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    return done.returncode, done.stdout


def succeed(*command):
    status, printed = attempt(*command)
    assert status == 0, printed


def flags_in(text, title):
    return " ".join(re.findall(rf"^// {title}:(.*)", text, re.M)).split()


def step_for(source):
    kind, own = KINDS[source.suffix], flags_in(source.read_text(), "Flags")
    return Step(source.name, kind, TOOLS[kind], (*HEADERS, *own), (str(source),), "")


def check_syntax(step):
    """Compiles a step and discards the output. nvcc stops at PTX unless the source has a `main`."""
    phase = "-c" if "int main(" in Path(step.inputs[0]).read_text() else "-ptx"
    mode = (phase, "-o", os.devnull) if step.kind == "cuda" else ("-fsyntax-only",)
    return attempt(*step.tool, *step.flags, *step.inputs, *mode)


def repaired(step):
    """Returns the step with the repairs that it needs to compile, found as a build finds them."""
    tried = step
    while (result := check_syntax(tried))[0]:
        new = {cure.name for cure in repairs_for(step.kind, result[1])} - set(tried.repairs)
        assert new, result[1]
        tried = with_repairs(step, {*tried.repairs, *new})
    return tried


def build_and_run(step, program, *libraries):
    if re.search("#include <(ATen|TH|THC|torch)/", Path(step.inputs[0]).read_text()):
        libraries += (f"-L{TORCH}/lib", "-Xlinker", f"-rpath={TORCH}/lib", "-lc10", "-ltorch_cpu")
        libraries += (*LIBRARIES, "-lc10_cuda", "-lcudart_static")
    succeed(*step.tool, *step.flags, *step.inputs, *libraries, "-o", program)
    succeed(program)


def name_of(path):
    return path.name.partition(".")[0]


def entries_of(name):
    return [entry for entry in catalogue().values() if entry.name.partition(":")[0] == name]


def examples(*suffixes):
    return [
        pytest.param(path, id=path.name, marks=[pytest.mark.slow] * (".slow." in path.name))
        for path in sorted(EXAMPLES.iterdir())
        if path.suffix in suffixes and entries_of(name_of(path))
    ]


def linked(source, folder):
    """Compiles the source with and without SECOND_FILE, links the two, and returns the repairs."""
    text, step = source.read_text(), step_for(source)
    halves = ["-DFIRST_FILE", "-DSECOND_FILE"] if "SECOND_FILE" in text else ["-DFIRST_FILE"]
    objects = tuple(str(folder / f"{half}.o") for half in halves)
    flags = (*LIBRARIES, *flags_in(text, "Link flags"), *["-shared"] * ("main(" not in text))
    link = Step("link", "link", TOOLS["c"], flags, objects, str(folder / "example"))
    pic = "-Xcompiler=-fPIC" if step.kind == "cuda" else "-fPIC"
    cures = []
    for _ in range(2):
        for half, output in zip(halves, objects, strict=True):
            one = replace(step, flags=(*step.flags, half, pic), output=output)
            succeed(*with_repairs(one, (c.name for c in cures if one.kind in c.kinds)).command)
        status, printed = attempt(
            *with_repairs(link, (cure.name for cure in cures if "link" in cure.kinds)).command
        )
        cures = cures or repairs_for("link", printed)
    assert status == 0, printed
    if "main(" in text:
        succeed(link.output)
    return [cure.name for cure in cures]


def test_every_entry_has_an_example_and_a_row_in_the_docs():
    names = {path.stem for path in REPAIRS.glob("*.toml")}
    assert names == {name_of(path) for path in EXAMPLES.iterdir()} - {"on_the_gpu"}
    assert names >= {path.name for path in REPAIRS.iterdir() if path.is_dir()}
    page = (REPOSITORY / "docs" / "packages" / "repairs.md").read_text()
    assert not [name for name in names if f"`{name}`" not in page]


def test_every_entry_matches_some_error_and_either_repairs_or_advises():
    for entry in catalogue().values():
        cures = entry.has_headers or entry.flags or entry.dropped_flags or entry.requires
        assert bool(cures or entry.variables) != bool(entry.fix), entry.name
        assert entry.names or entry.errors, entry.name
        for pattern in (*entry.errors, *entry.signs):
            re.compile(pattern)


@pytest.mark.parametrize("source", examples(*KINDS))
def test_source(source, tmp_path):
    step, entries, text = step_for(source), entries_of(name_of(source)), source.read_text()
    if entries[0].fix:
        status, printed = check_syntax(step)
        assert status, "it compiles"
        advice = advice_for(step.kind, printed, repairs_are_on=True)
        assert any(entry.fix in advice and entry.cause in advice for entry in entries), printed
    elif "// Link flags:" in text:
        assert entries[0].name in linked(source, tmp_path)
    else:
        step = repaired(step)
        needed = [entry for entry in entries if entry.name in step.repairs]
        assert needed, "it compiles without the repair"
        assert all(entry.sign.search(text) or entry.signs == ("(?!)",) for entry in needed)
        if "int main(" in text:
            build_and_run(step, tmp_path / "example")


@pytest.mark.parametrize("output", examples(".txt"))
def test_printed_error(output):
    entries = entries_of(name_of(output))
    called = matching_entries(entries[0].kinds[0], output.read_text())
    assert called
    assert set(called) <= set(entries)


def is_identifier(name):
    return re.fullmatch(r"[\w:]+", name)


@pytest.mark.parametrize("suffix", [".cpp", ".cu"])
def test_the_compilers_error_is_parsed_for_every_name(suffix, tmp_path):
    """The names go into a namespace of their own, so that none of them is declared."""
    kind = KINDS[suffix]
    entries = [entry for entry in catalogue().values() if kind in entry.kinds]
    names = {short_name(name) for entry in entries for name in entry.names if is_identifier(name)}
    lines = []
    for index, name in enumerate(sorted(names)):
        owner, _, member = name.rpartition("::")
        scope = f"namespace {owner} {{}}" if owner else ""
        lines += [f"#undef {member}", f"namespace n{index} {{ {scope} auto use = {name}; }}"]
    source = tmp_path / f"names{suffix}"
    source.write_text("\n".join(lines))
    step = step_for(source)
    limit = ("-Xcudafe=--error_limit=9999",) if kind == "cuda" else ()
    missing = missing_names(check_syntax(replace(step, flags=limit))[1])
    # nvcc includes the C library and its own intrinsics in every source.
    assert names - missing <= {name for name in names if "::" not in name and kind == "cuda"}
    assert {"AT_CHECK", "THCState", "cudaBindTexture"} <= missing


def names_are_declared(entries, source):
    checks = [
        f"#ifndef {name.rpartition('::')[2]}\nnamespace check {{ using ::{name}; }}\n#endif"
        if name not in ("std::chrono", "std::this_thread")
        else f"namespace check {{ using namespace {name}; }}"
        for entry in entries
        for name in entry.names
    ]
    source.write_text("\n".join(checks))
    status, printed = check_syntax(with_repairs(step_for(source), (e.name for e in entries)))
    assert status == 0, printed


@pytest.mark.slow
@pytest.mark.parametrize("entry", entries_of("standard-header"), ids=lambda entry: entry.name)
def test_each_standard_header_declares_its_names(entry, tmp_path):
    names_are_declared([entry], tmp_path / "names.cpp")


@pytest.mark.slow
@pytest.mark.parametrize("table", ["thrust-header.cu", "torch-header.cpp"])
def test_a_tables_headers_declare_its_names(table, tmp_path):
    names_are_declared(entries_of(name_of(Path(table))), tmp_path / table)


def test_the_linkers_error_is_parsed(tmp_path):
    _, printed = attempt(
        "gcc", "-shared", "-Wl,-nostdlib", "-nostdlib", "-lno-such", "-o", tmp_path / "x"
    )
    assert "-lno-such" in missing_names(printed)


@pytest.mark.parametrize("suffix", [".cpp", ".cu"])
def test_an_incomplete_standard_type_calls_for_its_header(suffix, tmp_path):
    source = tmp_path / f"incomplete{suffix}"
    source.write_text("#include <iosfwd>\nvoid write() { std::ostringstream text; }\n")
    printed = check_syntax(step_for(source))[1]
    assert [cure.name for cure in repairs_for("c++", printed)] == ["standard-header:sstream"], (
        printed
    )


@pytest.mark.gpu
def test_old_meanings_on_the_gpu(tmp_path):
    names = ["thc", "thc-blas", "cub-functors", "cub-helpers"]
    step = with_repairs(step_for(EXAMPLES / "on_the_gpu.cu"), names)
    cublas = next(TORCH.parent.glob("nvidia/*/lib/libcublas.so.*"))
    linker = f"-Xlinker={cublas},-rpath={cublas.parent}"
    build_and_run(step, tmp_path / "program", "-ltorch_cuda", linker)
