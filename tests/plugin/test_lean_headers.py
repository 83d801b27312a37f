"""Tests that lean headers give the same program. For speed, most tests use a tiny fake torch."""

import functools
import os
import random
import re
import shutil
from dataclasses import replace
from unittest.mock import patch

import pytest

from archfit.compiling.cache import lean_compile
from archfit.compiling.cache.pruner import STUB_MARK
from archfit.compiling.runner import open_runner
from archfit.planning.inputs import gather_inputs
from archfit.planning.planner import make_plan
from archfit.planning.units import units_of
from archfit.support.errors import ArchfitError
from support import fakes
from support.builds import binary_of, build, evaluate
from support.header_traps import TRAPS
from support.machine_code import cuobjdump
from support.projects import extension, write_files, write_project
from support.pruning import prune
from support.shell import run

pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="no compiler")
needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="no nvcc")

LEAN, FULL = "# with lean headers", "# with the full headers"
UNUSED = "\ninline int never_named() { return 0; }\n"
# The call `take({n, 0, 0})` constructs a Hidden without naming the class.
HIDDEN_CONSTRUCTOR = """
    struct Hidden { Hidden(int n, int, int) : n(n) { this->n *= 2; } int n; };
    inline int take(const Hidden &hidden) { return hidden.n; }
"""


def assembly_of(text, folder):
    (folder / "text.ii").write_text(text)
    listing = run("g++", "-std=c++20", "-fopenmp", "-O1", "-w", "-S", folder / "text.ii", "-o", "-")
    return re.sub(r"\.L(FB|FE|LSDA\w*?)\d+", "", listing)  # unused functions shift these labels


def assert_same_when_pruned(folder, declared, used):
    header = UNUSED + "\n".join(TRAPS[name][0] for name in declared)
    uses = (f"int use{n}() {{ {TRAPS[name][1]} }}\n" for n, name in enumerate(used))
    write_files(
        folder, {"torch/all.h": header, "a.cpp": f'#include "torch/all.h"\n{"".join(uses)}'}
    )
    text = run("g++", "-std=c++20", "-fopenmp", "-E", "a.cpp", cwd=folder)
    full = assembly_of(text, folder)
    (stubbed,), (lean,) = prune([text]), prune([text], "--no-stubs")
    assert "never_named" not in lean
    assert assembly_of(lean, folder) == full
    if {"pragmas", "friend that takes no own type"} & set(used):  # stubbed, though they run
        assert STUB_MARK in assembly_of(stubbed, folder)
    else:
        assert assembly_of(stubbed, folder) == full


@pytest.mark.parametrize("name", TRAPS)
def test_pruning_changes_no_instruction(tmp_path, name):
    assert_same_when_pruned(tmp_path, [name], [name])


@pytest.mark.parametrize("seed", range(8))
def test_pruning_changes_no_instruction_with_all_traps_shuffled_and_some_used(tmp_path, seed):
    shuffled = random.Random(seed).sample(list(TRAPS), len(TRAPS))
    assert_same_when_pruned(tmp_path, shuffled, random.Random(-seed).sample(shuffled, 5))


@pytest.mark.parametrize(
    "before",
    [
        "#pragma region kernels",
        "#pragma STDC FP_CONTRACT OFF",
        "#define THREADS 4",  # -g3 leaves it in the text
        "__extension__",
        'extern "C++"',
        "int guarded() try { return 1; } catch (...) { return 2; } [[nodiscard]] int after();",
        "template <class T> requires true void (*handler(T))() { return nullptr; }",
    ],
)
@pytest.mark.parametrize(
    "code",
    [
        "namespace at::native { int mine() { return block(); } }",
        'extern "C++" { namespace at { namespace native { int mine() { return block(); } } } }',
        "template struct at::List<int>;",
    ],
)
def test_what_is_not_recognized_hides_nothing_after_it(tmp_path, before, code):
    header = """namespace at {
        inline int block() { return 256; }
        namespace native { inline int block() { return 128; } }
        template <class T> struct List { int head() { return 1; } };
    }"""
    source = f'#include "torch/all.h"\nat::List<char> list;\n{before}\n{code}\n'
    write_files(tmp_path, {"torch/all.h": header + UNUSED, "a.cpp": source})
    debug = "-g3" if "#define" in before else "-g0"
    text = run("g++", "-std=c++20", debug, "-E", "a.cpp", cwd=tmp_path)
    (lean,) = prune([text])
    assert assembly_of(lean, tmp_path) == assembly_of(text, tmp_path)
    assert "never_named" not in lean


def test_a_linkage_stays_with_its_empty_namespace(tmp_path):
    text = 'namespace at {} extern "C" namespace at {} int mine() { return 0; }\n'
    assert assembly_of(prune([text])[0], tmp_path) == assembly_of(text, tmp_path)


@pytest.mark.parametrize(
    "main", ["Fault *volatile f = new Fault; return f->why() - 3;", "return 0;"]
)
def test_a_vtable_is_emitted_only_where_it_is_used(tmp_path, main):
    header = """
        struct Fault { Fault(int = 0) {} virtual int why(); };
        inline int Fault::why() { return 3; }
        int operator!(Fault);
    """
    source = f'#include "torch/all.h"\nint main() {{ {main} }}'
    write_files(tmp_path, {"torch/all.h": header, "a.cpp": source})
    (lean,) = prune([run("g++", "-E", "a.cpp", cwd=tmp_path)])
    assert ("_ZTV5Fault" in assembly_of(lean, tmp_path)) == ("Fault" in main)
    run("g++", "text.ii", "-o", "program", cwd=tmp_path)
    run(tmp_path / "program")


def compile_in(folder, header, files, extra="", tables="", **settings):
    """Compiles with a one-header torch, and returns an (object, outcome) pair for each source."""
    torch = replace(fakes.torch(), root=folder / "site" / "torch")
    write_files(torch.root, {"include/torch/all.h": header + UNUSED})
    files = {name: f"#include <torch/all.h>\n{code}\n" for name, code in files.items()}
    table = 'torch = ">=2.4"' + extension(", ".join(f'"{name}"' for name in files), extra)
    project = write_project(folder / "demo", table + tables, files)
    given = {key.replace("_", "-"): value for key, value in settings.items()}
    given = {"archs": "8.0", "cache-dir": folder / "cache", **given}
    inputs = gather_inputs(project, given, os.environ)
    vars(inputs.machine)["torch"] = torch
    with patch.object(lean_compile, "FEWEST_HEADERS", 1), open_runner(make_plan(inputs)) as runner:
        outcomes = runner.run(list(map(runner.step_for, units_of(runner.plan))), None)
        assert [o.step for o in outcomes] == list(map(runner.step_for, units_of(runner.plan)))
        return [(runner.real_path(o.step.output).read_bytes(), o) for o in outcomes]


@pytest.fixture(scope="session")
def cache_with_pruner(tmp_path_factory):
    """Returns a cache that holds the pruner, whose build would take most of each test's time."""
    fakes.install_torch((folder := tmp_path_factory.mktemp("pruner")) / "site")
    compile_in(folder, "", {"unrelated.cpp": "int unrelated;"})
    return folder / "cache"


@pytest.fixture
def compile_with(tmp_path, cache_with_pruner):
    fakes.install_torch(tmp_path / "site")
    shutil.copytree(cache_with_pruner, tmp_path / "cache")
    return functools.partial(compile_in, tmp_path)


def test_the_object_is_the_same_and_the_cache_follows_the_full_headers(compile_with):
    header, files = "inline int pick(long) { return 1; }", {"a.cpp": "int f() { return pick(0); }"}
    ((lean, first),) = compile_with(header, files)
    ((full, off),) = compile_with(header, files, lean_headers="off")
    assert LEAN in first.printed and not off.reused and not off.printed and lean == full
    assert compile_with(header, files)[0][1].reused
    ((changed, outcome),) = compile_with(header + "inline int pick(int) { return 2; }", files)
    assert not outcome.reused and changed != lean


def test_another_character_set_is_converted_once(compile_with):
    files, flags = {"a.cpp": 'const char *text = "é";'}, 'cxx-flags = ["-finput-charset=latin1"]'
    ((lean, outcome),) = compile_with("", files, flags)
    assert LEAN in outcome.printed
    assert lean == compile_with("", files, flags, lean_headers="off")[0][0]


def test_a_source_that_needs_the_full_headers_gets_them(compile_with):
    header = "void never_called(struct Opaque *const first, int second);"
    ((_, outcome),) = compile_with(header, {"a.cpp": "Opaque *handle;"})
    assert FULL in outcome.printed and "Opaque" in outcome.printed


@pytest.mark.parametrize("name", ["a.cpp", pytest.param("a.cu", marks=needs_nvcc)])
def test_a_stub_that_would_run_is_replaced_by_its_body(compile_with, name):
    files = {name: "int f(int n) { return take({n, 0, 0}); }"}
    ((lean, outcome),) = compile_with(HIDDEN_CONSTRUCTOR, files)
    assert re.match(rf"{LEAN}, but no stubs, .* at \S*torch/all.h:\d", outcome.printed)
    assert lean == compile_with(HIDDEN_CONSTRUCTOR, files, lean_headers="off")[0][0]


def test_the_cxx_library_loses_nothing_that_a_link_needs(compile_with, tmp_path):
    """<regex> defines a function as the friend of a class that a source need not name."""
    main = '#include <regex>\nint main() { return !std::regex_match("aa", std::regex("a+")); }'
    ((binary, outcome),) = compile_with("", {"a.cpp": main}, 'cxx-flags = ["-O0"]')
    assert LEAN in outcome.printed
    (tmp_path / "a.o").write_bytes(binary)
    run("g++", "a.o", "-o", "program", cwd=tmp_path)
    run(tmp_path / "program")


def test_stubs_bring_no_warning(compile_with):
    header = (
        "struct Idle { Idle(int a, int b = 0) : n(a) { n += b; } int n; }; int operator!(Idle);"
    )
    flags = 'cxx-flags = ["-Wextra", "-Wsystem-headers"]'
    ((_, outcome),) = compile_with(header, {"a.cpp": ""}, flags)
    assert outcome.printed.strip() == LEAN


@pytest.mark.parametrize("place", ["flags", "response file", "wrapper"])
@pytest.mark.parametrize("flag", ["-Werror", "-fkeep-inline-functions", "-flto"])
def test_a_flag_counts_wherever_it_is_given(compile_with, tmp_path, monkeypatch, flag, place):
    """The pruner wrongly stubs the constructor, which with -flto only the link would detect."""
    wrapper, file = tmp_path / "g++", tmp_path / "flags.txt"
    wrapper.write_text(f'#!/bin/sh\nexec g++ {flag} "$@"\n')
    wrapper.chmod(0o755)
    file.write_text(flag)
    if place == "wrapper":
        monkeypatch.setenv("CXX", str(wrapper))
    given = {"flags": [flag], "response file": [f"@{file}"], "wrapper": []}[place]
    files = {"a.cpp": "int main(int n, char **) { return take({n, 0, 0}) - 2; }"}
    ((binary, outcome),) = compile_with(HIDDEN_CONSTRUCTOR, files, f"cxx-flags = {given}")
    assert (LEAN in outcome.printed) == (flag == "-flto")
    (tmp_path / "a.o").write_bytes(binary)
    run("g++", "a.o", "-o", "program", cwd=tmp_path)
    run(tmp_path / "program")


@pytest.mark.parametrize(
    ("flags", "how"),
    [
        (["-Xpreprocessor", "-fopenmp"], FULL),
        (["-Wp,-fopenmp"], FULL),
        (["-fopenmp", "-Wp,-D_FORTIFY_SOURCE=2", "-march=native"], LEAN),
    ],
)
def test_an_option_given_through_the_preprocessor_still_applies(compile_with, flags, how):
    files = {"a.cpp": "void work();\nvoid f() {\n#pragma omp parallel\nwork(); }"}
    ((binary, outcome),) = compile_with("", files, f"cxx-flags = {flags}")
    assert b"GOMP_parallel" in binary and how in outcome.printed


@needs_nvcc
def test_a_flag_for_nvccs_compiler_counts_too(compile_with):
    flags = 'nvcc-flags = ["-Xcompiler=-fPIC,-fkeep-inline-functions"]'
    ((binary, outcome),) = compile_with("", {"a.cu": ""}, flags)
    assert LEAN not in outcome.printed and b"never_named" in binary


def test_an_error_is_that_of_the_usual_command(compile_with):
    files = {"a.cpp": "#define TWICE(x) (x + x)\nint f() { return TWICE(missing); }"}
    with pytest.raises(ArchfitError, match=r"a\.cpp:3:24: error: 'missing'"):
        compile_with("", files)


def test_extensions_with_the_same_text_share_a_compile(compile_with, tmp_path, monkeypatch):
    calls, compiler = tmp_path / "calls", tmp_path / "g++"
    compiler.write_text(f'#!/bin/sh\necho "$@" >> {calls}\nexec g++ "$@"\n')
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    others = "".join(
        extension('"a.cpp"', more).replace("_C", name)
        for name, more in [
            ("_same", 'define-macros = ["N=1", "IDLE"]'),
            ("_macro", 'define-macros = ["N=2"]'),
            ("_flag", 'define-macros = ["N=1"]\ncxx-flags = ["-O0"]'),
        ]
    )
    made = compile_with("", {"a.cpp": "int f() { return N; }"}, 'define-macros = ["N=1"]', others)
    assert made[0][0] == made[1][0] and len({binary for binary, _ in made}) == 3
    assert len(re.findall(r"-c \S+/pruned.ii", calls.read_text())) == 3


@needs_nvcc
@pytest.mark.parametrize("first", ["", "#ifndef __CUDA_ARCH__\nint only_on_the_host;\n#endif\n"])
@pytest.mark.parametrize("jobs", [2, 8])
def test_nvccs_stages_make_what_nvcc_makes(compile_with, jobs, first):
    """With spare jobs, each front end derives the module id from the first symbol that it sees."""
    header = """
        template <class T> static __global__ void fill(T *p) { *p = 3; }
        inline void launch(int *p) { fill<<<1, 1>>>(p); }
    """
    files = {"a.cu": first + "void f(int *p) {\n#ifndef __CUDA_ARCH__\nlaunch(p);\n#endif\n}"}
    flags = 'nvcc-flags = ["--threads=2", "-lineinfo"]'
    ((lean, outcome),) = compile_with(header, files, flags, archs="8.0,9.0", jobs=jobs)
    assert LEAN in outcome.printed and not outcome.not_cached
    assert outcome.step.threads == (3 if jobs == 8 else 2)
    assert lean == compile_with(header, files, flags, archs="8.0,9.0", lean_headers="off")[0][0]


@needs_nvcc
def test_nvccs_host_compiler_may_be_gcc(compile_with, monkeypatch):
    monkeypatch.setenv("NVCC_CCBIN", shutil.which("gcc"))
    ((_, outcome),) = compile_with("", {"a.cu": ""})
    assert shutil.which("gcc") in outcome.step.flags and LEAN in outcome.printed


@pytest.mark.slow
@needs_nvcc
def test_with_the_real_torch(tmp_path):
    files = {
        "demo/__init__.py": "import torch; from ._C import total",
        "module.cpp": """
            #include <torch/extension.h>
            double total(std::vector<torch::Tensor> all, std::optional<at::ScalarType> type) {
              return (torch::stack(all).to(type.value()) * 2).sum().item<double>();
            }
            PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("total", &total); }
        """,
        "kernel.cu": """
            #include <ATen/ATen.h>
            template <class T> __global__ void square(T *p) { *p = *p * *p; }
            void run(at::Tensor x) {
              AT_DISPATCH_FLOATING_TYPES_AND_HALF(x.scalar_type(), "run", [&] {
                square<<<1, 1>>>(x.data_ptr<scalar_t>());
              });
            }
        """,
    }
    table = 'package = "demo"\ntorch = ">=2.4"' + extension('"module.cpp", "kernel.cu"')
    seen = []
    for setting, lean_sources in (("on", 2), ("off", 0)):
        project = write_project(tmp_path / setting, table, files)
        build(project, archs="8.0", lean_headers=setting)
        assert next(project.rglob("build.log")).read_text().count(LEAN) == lean_sources
        call = "import demo, torch; print(demo.total([torch.ones(2)] * 3, torch.int32))"
        assert evaluate(project, call) == "12.0"
        exports = re.findall(r" [TDBR] (\S+)", run("nm", "--dynamic", binary_of(project)))
        seen.append((exports, cuobjdump("--dump-sass", binary_of(project))))
    assert seen[0] == seen[1] and "PyInit__C" in exports
