"""What real projects look like: their Python code, dependencies, libraries and flags."""

import zipfile

import pytest

from support import fakes
from support.builds import build, compiled, evaluate, unpacked, wheel_of
from support.projects import answer_project, edit_project, write_files
from support.shell import Environment, archfit, run

ANSWER = "import demo; print(demo.ANSWER)"


def test_all_the_python_code_is_found_or_the_build_stops(tmp_path):
    project = answer_project(tmp_path, files={"demo/ops/a.py": "", "tests/__init__.py": ""})
    build(project)
    with zipfile.ZipFile(wheel_of(project)) as wheel:
        code = {name for name in wheel.namelist() if name.endswith(".py")}
    assert code == {"demo/__init__.py", "demo/_archfit.py", "demo/ops/a.py"}
    edit_project(project, 'package = "demo"', 'package = "dmeo"')
    assert "package dmeo is not among" in build(project, status=2)
    write_files(project, {"helper/__init__.py": ""})
    assert "whether helper belongs" in build(project, status=2)


def test_the_torch_pin_joins_dependencies_from_a_file(tmp_path):
    project = answer_project(tmp_path / "p", 'torch = ">=2.4"', files={"needs.txt": "numpy\n"})
    edit_project(
        project,
        "[tool.archfit]",
        '[tool.setuptools.dynamic]\ndependencies.file = "needs.txt"\n[tool.archfit]',
    )
    edit_project(
        project,
        '"csrc/*.cpp", "templates/ones.cpp.j2"',
        '{ path = "templates/*.j2", torch = false }',
    )
    environment = Environment(tmp_path / "env", borrow=False)
    fakes.install_torch(environment.site, "2.10.0")
    build(project, python=environment.python)
    with zipfile.ZipFile(wheel_of(project)) as wheel:
        assert b"Requires-Dist: numpy\nRequires-Dist: torch==2.10.0" in wheel.read(
            "demo-1.0.dist-info/METADATA"
        )


@pytest.mark.parametrize(
    ("extra", "env"),
    [
        (
            'link-flags = ["-Lvendor", "-Wl,--whole-archive", "-ltens", "-Wl,--no-whole-archive"]',
            {},
        ),
        ('library-dirs = ["vendor"]\nlibraries = [":libtens.a", "cublas"]', {}),
        ("", {"LDFLAGS": "{project}/vendor/libtens.a"}),
    ],
)
def test_a_static_library_is_linked_afresh(tmp_path, extra, env):
    project = answer_project(tmp_path, extra=extra, files={"include/tens.h": "extern int TENS;\n"})
    for tens in (40, 50):
        vendor = write_files(project / "vendor", {"tens.cpp": f"int TENS = {tens};"})
        run("sh", "-c", "g++ -fPIC -c tens.cpp && ar rcs libtens.a tens.o", cwd=vendor)
        build(
            project,
            {name: value.format(project=project) for name, value in env.items()},
            cuda="off",
        )
        assert evaluate(project, ANSWER) == str(tens + 2)


def test_headers_and_macros(tmp_path):
    files = {
        "third/far.h": "",
        "templates/near.h": """
            #if FAST && __has_include("optional.h")
            #define ONES 9
            #else
            #define ONES 1
            #endif
            """,
        "templates/ones.cpp.j2": '#include "near.h"\n#include "far.h"\nint ones() { return ONES; }',
    }
    project = answer_project(
        tmp_path, extra='cxx-flags = ["-Ithird"]\ndefine-macros.FAST = true', files=files
    )
    build(project)
    write_files(project, {"include/optional.h": ""})
    assert compiled(build(project)) == ["ones.cpp"]
    assert evaluate(project, ANSWER) == "49"


def test_the_build_directory_may_hold_the_users_files(tmp_path):
    mine = dict.fromkeys(["tmp/a", "objects/b", "rendered/c"], "")
    build(answer_project(tmp_path, files=mine), build_dir=".")
    assert all((tmp_path / name).exists() for name in mine)


def test_a_module_of_another_name_stops_the_build(tmp_path):
    edit_project(project := answer_project(tmp_path), "demo._C", "demo.core")
    assert "its sources define the module _C" in build(project, status=2)


def test_a_source_that_mentions_memory_has_an_ordinary_error(tmp_path):
    project = answer_project(tmp_path, files={"csrc/a.cpp": 'int x = report("out of memory");'})
    assert "'report' was not declared" in build(project, status=2)


def test_flags_are_read_as_the_compiler_reads_them_from_the_root(tmp_path):
    code = """
        #include "here.h"
        #include "above.h"
        static_assert(VERSION == 1 && __cplusplus == 202002 && HERE + ABOVE + LISTED == 6);
        """
    files = {
        **dict.fromkeys(["VERSION", "c++20"], ""),
        "csrc/flags.cpp": code,
        "flags.cu": code,
        "inc/here.h": "#define HERE 1",
        "../beside/above.h": "#define ABOVE 2",
        "listed.rsp": "-DLISTED=3",
    }
    extra = """
        cxx-flags = ["-D", "VERSION", "--std", "c++20", "-I", "../beside", "@listed.rsp"]
        nvcc-flags = ["-D", "VERSION", "-std", "c++20", "-Xcompiler=-Iinc,-I../beside",
                      "-optf", "listed.rsp"]
        """
    (tmp_path / "p").mkdir()
    project = answer_project(tmp_path / "p", 'archs = "8.0"', extra, '"flags.cu"', files)
    build(project, {"CXXFLAGS": "-Iinc"})
    assert evaluate(project, ANSWER) == "42"


def test_a_long_link_line(tmp_path):
    flags = [f"-L{'x' * 200}{n}" for n in range(700)]
    project = answer_project(tmp_path, extra=f"link-flags = {flags}")
    assert "command line is too long" in build(project, status=2)
    (project / "link.rsp").write_text(" ".join(flags))
    edit_project(project, str(flags), '["-Wl,@link.rsp"]')
    build(project)
    assert evaluate(project, ANSWER) == "42"


def test_plan_and_build_agree_about_a_byte_order_mark(tmp_path):
    path = answer_project(tmp_path) / "pyproject.toml"
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes())
    printed = archfit("plan", cwd=tmp_path, status=2)
    assert "byte-order mark" in printed and printed == build(tmp_path, status=2)


def test_an_editable_installs_binaries_are_never_shipped(tmp_path):
    left_out = '[[tool.archfit.extensions]]\nname = "demo._gpu"\nsources = ["k.cu"]'
    stale = ["demo/_gpu.cpython-311-x86_64-linux-gnu.so", "demo/_C.cpython-39-x86_64-linux-gnu.so"]
    files = {**dict.fromkeys([*stale, "k.cu", "demo/libown.so"], ""), "MANIFEST.in": "graft demo"}
    build(answer_project(tmp_path, extra=left_out, files=files), cuda="off")
    shipped = {path.name.partition(".")[0]: path for path in unpacked(tmp_path).rglob("*.so")}
    assert len(list(unpacked(tmp_path).rglob("*.so"))) == 2 and sorted(shipped) == ["_C", "libown"]
    assert shipped["_C"].stat().st_size
