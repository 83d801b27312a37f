"""A repository's setup.py as it is: old sources, its own flags and its own handling of errors."""

import json
import re
import sysconfig
from pathlib import Path

import pytest

import archfit
from archfit.check.binaries import device_targets
from archfit.gpu.targets import join, normalize_targets
from support.builds import binary_of, build, compiled, evaluate
from support.packages import BARE, Node, pure_wheel, torch_package, valued_package
from support.projects import answer_project, extension, write_files, write_project
from support.shell import REPOSITORY, run

MODULE = (REPOSITORY / "tests/fixtures/answer.cpp").read_text()


@pytest.fixture
def node(tmp_path):
    return Node(tmp_path / "env", tmp_path, TMPDIR=str(tmp_path))  # a failure keeps its logs there


def old_source(name):
    return f'#include "limit.h"\nfloat {name}() {{ return limit(); }}\n'


def test_one_failure_teaches_the_build_and_is_paid_for_once(tmp_path):
    files = {f"csrc/old{n}.cpp": old_source(f"old{n}") for n in range(3)}
    files["include/limit.h"] = "inline float limit() { return FLT_MAX; }\n"
    # It comes first and needs no repair, but gets it, as it would if it came last.
    files["csrc/a.cpp"] = "#include <cfloat>\nfloat a() { return FLT_MAX; }"
    files["csrc/own.cpp"] = "#ifndef FLT_MIN\n#define FLT_MIN 1\n#endif\nstatic_assert(FLT_MIN);"
    files["csrc/plain.cpp"] = "int DBL_MAX = 3;"  # the repair would break it
    project = answer_project(tmp_path / "p", files=files)
    log = tmp_path / "compiles"
    launcher = write_files(
        tmp_path, {"launcher": f'#!/bin/sh\n"$@"; s=$?; echo $s >>{log}; exit $s'}
    )
    (launcher / "launcher").chmod(0o755)
    settings = {"jobs": 1, "launcher": launcher / "launcher"}

    printed = build(project, status=2, repairs="off")
    assert "<cfloat>" in printed and "repairs=on" in printed
    printed = build(project, **settings)  # old0.cpp fails without it, and plain.cpp with it
    assert printed.count("repairing") == 1 and log.read_text().split().count("1") == 2
    assert evaluate(project, "import demo; print(demo.BUILD['repairs'])") == (
        "['standard-header:cfloat']"
    )
    commands = json.loads(next(project.rglob("compile_commands.json")).read_text())
    repaired = {Path(each["file"]).stem for each in commands if "cfloat" in each["arguments"]}
    assert repaired == {"a", "old0", "old1", "old2"}
    binary = binary_of(project).read_bytes()

    log.unlink()
    assert "repairing" in build(project, **settings) and log.read_text().split() == ["1"]
    build(project, jobs=2, cache_dir=tmp_path / "empty")
    assert binary_of(project).read_bytes() == binary


def test_a_links_failure_repairs_the_sources(tmp_path):
    files = {
        "launch.cu": "template <int> __global__ void k();\nvoid go() { k<1><<<1, 1>>>(); }",
        "kernel.cu": "template <int> __global__ void k() {}\ntemplate __global__ void k<1>();",
        "demo/__init__.py": "",
    }
    project = write_project(tmp_path, 'package = "demo"' + extension('"*.cu"'), files)
    printed = build(project, archs="9.0")
    assert "with kernel-templates" in printed and set(compiled(printed)) == {
        "kernel.cu",
        "launch.cu",
    }


def test_the_repairs_of_a_script_and_its_sources_go_through_the_store(tmp_path, node):
    pure_wheel(tmp_path, "py_cpuinfo", files={"cpuinfo.py": ""})
    source = valued_package(tmp_path / "old", "import cpuinfo", code="#define VALUE (FLT_MAX > 1)")
    store = ("--wheel-store", tmp_path / "store")
    printed = node.archfit("install", source, *store)
    assert "with standard-header:cfloat" in printed and node.answer("old") == 1
    for name, variables in (("other", {}), ("bare", BARE)):
        other = Node(tmp_path / name, tmp_path, **variables)
        printed = other.archfit("install", source, *store)
        assert "from the store" in printed and "repaired with standard-header:cfloat" in printed
        record = json.loads(next(other.site.glob("old-*/archfit.json")).read_text())
        assert record["repairs"] == ["build-tool:py-cpuinfo", "standard-header:cfloat"]
        assert record["archfit"] == archfit.__version__
        assert other.installed() == ["old"]


def test_a_scripts_own_flags_for_each_file_hold(tmp_path, node):
    before = """
from torch.utils import cpp_extension as torchs
def write(path, sources, objects, cflags, post_cflags, cuda_cflags, **_):
    lines = ["rule cxx", f"  command = c++ {' '.join(cflags)} -DVALUE=5 -c $in -o $out"]
    lines += ["rule cuda", "  command = nvcc -Xcompiler -fPIC -arch=sm_$arch -c $in -o $out"]
    for source, out in zip(map(os.path.abspath, sources), objects):
        lines += [f"build {out}: {'cuda' if '.cu' in source else 'cxx'} {source}"]
        lines += [f"  arch = {source.rpartition('_')[2][:-3]}"]
    open(path, "w").write("\\n".join(lines) + "\\n")
torchs._write_ninja_file = write
"""
    files = {f"k_{a}.cu": f"__global__ void k{a}() {{}}" for a in ("80", "90a")}
    files |= {"m.cpp": f"{MODULE}\nint answer() {{ return VALUE; }}", "each/__init__.py": ""}
    flags = "extra_compile_args={'cxx': [], 'nvcc': ['-gencode=arch=compute_90a,code=sm_90a']}"
    modules = f"CUDAExtension('each._C', ['m.cpp', 'k_80.cu', 'k_90a.cu'], {flags})"
    source = torch_package(tmp_path / "each", modules, before, files=files, packages=["each"])
    printed = node.archfit("install", source, "--archs", "8.0")
    assert "compiled k_80.cu for 8.0\n" in printed
    assert "will not run" not in printed and node.answer("each") == 5
    assert join(normalize_targets(device_targets(next(node.site.glob("each/*.so"))))) == "8.0, 9.0a"


def test_a_wrapper_inside_torchs_holds_and_may_look_at_its_objects(tmp_path, node):
    before = """
class BuildExtension(BuildExtension.with_options(use_ninja=False)):
    def build_extensions(self):
        plain = self.compiler._compile
        def wrapped(out, source, suffix, first, last, options):
            plain(out, source, suffix, first, [*last, "-DVALUE=2"], options)
            print(os.path.getsize(out))
        self.compiler._compile = wrapped
        super().build_extensions()
"""
    node.archfit("install", valued_package(tmp_path / "wrapped", before))
    assert node.answer("wrapped") == 2


def test_a_script_that_catches_a_failure_goes_on_and_the_user_is_told(tmp_path, node):
    before = """
class BuildExtension(BuildExtension):
    def build_extensions(self):
        try:
            super().build_extensions()
        except Exception:
            self.extensions = []
"""
    names = {"good": "good.cpp", "maybe": "bad.cpp", "bad": "bad.cpp"}
    modules = ", ".join(
        f"CppExtension('part.{name}', [{file!r}], optional={name == 'maybe'})"
        for name, file in names.items()
    )
    files = {"good.cpp": "int good() { return 1; }", "bad.cpp": "#error it is broken"}
    printed = node.archfit(
        "install", torch_package(tmp_path / "part", modules, before, files=files)
    )
    assert re.findall(r"(\S+) is LEFT OUT", printed) == ["part.bad", "part.maybe"]
    assert "it is broken" in printed
    assert [file.name.partition(".")[0] for file in node.site.glob("part/*.so")] == ["good"]


def test_threaded_extensions_are_compiled_together_and_reach_a_bare_node(tmp_path, node):
    before = """
class BuildExtension(BuildExtension):
    def finalize_options(self):
        super().finalize_options()
        self.parallel = 2
    def build_extension(self, extension):
        plain = vars(self).setdefault("plain", self.compiler.compile)
        self.compiler.compile = lambda *a, **k: plain(*a, **{**k, "macros": [("VALUE", "1")]})
        super().build_extension(extension)
"""
    modules = ", ".join(f"CUDAExtension('{name}', ['m.cpp'], libraries=['cuda'])" for name in "abc")
    code = "#include <cuda.h>\nint m() { return cuInit(VALUE); }"
    source = torch_package(tmp_path / "many", modules, before, files={"m.cpp": code})
    common = ("--archs", "9.0", "--wheel-store", tmp_path / "store")
    assert "built a, b, c in" in node.archfit("install", source, "--cuda-home", "pip", *common)
    bare = Node(tmp_path / "bare", tmp_path, **BARE)
    assert "took a, b, c from the store" in bare.archfit("install", source, *common)


def test_host_code_may_use_torchs_cuda_and_a_dependencys_library(tmp_path, node):
    (tmp_path / "core.cpp").write_text("int core() { return 1; }")
    run("g++", "-shared", "-fPIC", tmp_path / "core.cpp", "-o", tmp_path / "libcore.so")
    pure_wheel(tmp_path, "core", files={"libcore.so": (tmp_path / "libcore.so").read_bytes()})
    (wheel,) = tmp_path.glob("core-*.whl")
    wheel.rename(tmp_path / wheel.name.replace("any", sysconfig.get_platform().replace("-", "_")))
    code = """
        #include <cudnn.h>
        namespace c10::cuda { signed char device_count() noexcept; }
        int core();
        #define VALUE core() + c10::cuda::device_count()
        """
    source = valued_package(tmp_path / "user", code=code, arguments="install_requires=['core']")
    assert "must first load libcore.so" in node.archfit("install", source, "--archs", "9.0")


def test_a_dry_run_lists_all_that_every_package_lacks(tmp_path, node):
    files = {
        ".gitmodules": '[submodule "maths"]\n\tpath = third/maths\n',
        "a.cpp": "#include <maths/vector.h>\n#include <google/dense_hash_map>\n#include <cudnn.h>",
    }
    keys = "include_dirs=['third/maths'], libraries=['absent', 'cudnn', 'cuda', 'lost']"
    modules = f"CppExtension('one', ['a.cpp', 'gone.cpp'], {keys})"
    one = torch_package(tmp_path / "one", modules, files=files)
    two = valued_package(tmp_path / "two", code="#include <THC/THC.h>\n#include <nowhere.h>")
    three = torch_package(tmp_path / "three", "", "os.getenv('WITH_KERNELS')", files={"k.cu": ""})
    printed = node.archfit(
        "install", "--dry-run", "--archs", "9.0", one, "-e", two, three, status=2
    )
    assert "three: its script read these variables, which are not set: WITH_KERNELS" in printed
    listed = printed.partition("the builds would fail:")[2]
    found = re.findall(
        r"(\w+): the (?:source|header|submodule|linker cannot find) ([^\s,]+)", listed
    )
    lacking = ["gone.cpp", "maths/vector.h", "google/dense_hash_map", "-labsent", "-llost"]
    expected = [*(("one", name) for name in (*lacking, "third/maths")), ("two", "nowhere.h")]
    assert sorted(found) == sorted(expected) and "libsparsehash-dev" in listed
    assert compiled(printed) == [] and not (two / "build").exists()

    printed = node.archfit("install", one, status=2)
    assert "git submodule update --init --recursive -- third/maths" in printed
    assert compiled(printed) == []
