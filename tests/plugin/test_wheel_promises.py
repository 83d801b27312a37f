"""abi3 modules and torch's stable ABI: tags, file names and symbols."""

import importlib.util
import sys
import zipfile
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

import pytest

from archfit.check.installed import build_of
from archfit.compiling.verify.load_check import Binary
from archfit.compiling.verify.promises import check_declared_abis, cuda_needs
from archfit.planning.inputs import gather_inputs
from archfit.planning.planner import make_plan
from archfit.rendering.record import CudaNeeds
from archfit.support.errors import ArchfitError
from support.builds import build, build_in_place, evaluate, unpacked, wheel_of
from support.projects import extension, write_files, write_project
from support.shell import run

MODULE = """
    #include <Python.h>
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_C"};
    PyMODINIT_FUNC PyInit__C(void) {
      PyObject* module = PyModule_Create(&definition);
    #ifdef Py_LIMITED_API
      PyModule_AddIntConstant(module, "LIMIT", Py_LIMITED_API);
    #endif
      return module;
    }
    """
LIMITED = 'py-limited-api = "3.10"'
STABLE = 'package = "demo"\ntorch = ">=2.4"\ntorch-stable-abi = "2.10"\n'


def module_project(root, extra="", table="", files=None):
    files = {"demo/__init__.py": "", "module.c": MODULE, **(files or {})}
    return write_project(root, table + extension('"*.c"', extra), files)


def using(symbol):
    return {"user.c": f'extern char far __asm__("{symbol}"); void* user(void) {{ return &far; }}'}


def modules_in(wheel):
    return [name for name in zipfile.ZipFile(wheel).namelist() if name.endswith(".so")]


def test_bdist_wheels_option_gives_a_true_abi3_module(tmp_path):
    option = "[bdist_wheel]\npy_limited_api = cp310\n"
    project = module_project(tmp_path, files={"setup.cfg": option})
    build(project)
    assert "-cp310-abi3-" in wheel_of(project).name
    assert modules_in(wheel_of(project)) == ["demo/_C.abi3.so"]
    assert evaluate(project, "from demo._C import LIMIT; print(hex(LIMIT))") == "0x30a0000"


def test_one_module_for_this_python_ties_the_wheel_to_it(tmp_path):
    other = '[[tool.archfit.extensions]]\nname = "demo.sub._C"\nsources = ["*.c"]\n'
    project = module_project(tmp_path, f"{LIMITED}\n{other}abi-suffix = false")
    build(project)
    assert "abi3" not in wheel_of(project).name
    assert sorted(modules_in(wheel_of(project))) == ["demo/_C.abi3.so", "demo/sub/_C.so"]


@pytest.mark.parametrize("built", ["", LIMITED])
def test_a_module_that_is_left_out_does_not_change_the_tag(tmp_path, built):
    other = '[[tool.archfit.extensions]]\nname = "demo._gpu"\nsources = ["*.c"]\n'
    project = module_project(tmp_path, f"{built}\n{other}when = {{ cuda = true }}\n{LIMITED}")
    build(project, cuda="off")
    assert len(modules_in(wheel_of(project))) == 1
    assert ("-abi3-" in wheel_of(project).name) == bool(built)


def test_a_tag_that_the_module_cannot_keep_is_refused(tmp_path):
    project = module_project(tmp_path, LIMITED)
    write_files(project, {"setup.cfg": "[bdist_wheel]\npy_limited_api = cp39\n"})
    assert "tagged cp39-abi3, but demo._C needs Python 3.10" in build(project, status=2)


def test_a_build_in_place_removes_what_could_load_instead(tmp_path):
    stale = [f"demo/_C{suffix}" for suffix in (*EXTENSION_SUFFIXES, ".cpython-399-any.so")]
    files = {
        **dict.fromkeys([*stale, "demo/_C2.so"], ""),
        "setup.py": "import archfit\narchfit.setup()",
    }
    project = module_project(tmp_path, LIMITED, files=files)
    build_in_place(project)
    assert sorted(path.name for path in project.glob("demo/*.so")) == ["_C.abi3.so", "_C2.so"]
    run(sys.executable, "-c", "from demo._C import LIMIT", cwd=project)


def test_a_symbol_that_the_tag_does_not_promise_stops_the_build(tmp_path):
    project = module_project(tmp_path, LIMITED, files=using("PyType_GetName"))
    assert 'set py-limited-api = "3.11"' in build(project, status=2)


def test_a_stable_wheel_requires_that_release_and_later(tmp_path):
    guard = "#if TORCH_TARGET_VERSION != 0x020a000000000000 || defined(USE_CUDA)\n#error\n#endif"
    files = {**using("torch_call_dispatcher"), "guard.c": guard}
    project = module_project(tmp_path, LIMITED, STABLE, files)
    build(project, local_version="auto", load_check="off")
    with zipfile.ZipFile(wheel_of(project)) as wheel:
        (metadata,) = (name for name in wheel.namelist() if name.endswith("/METADATA"))
        assert "Requires-Dist: torch>=2.10\n" in wheel.read(metadata).decode()
        needs = build_of(wheel.read("demo/_archfit.py"))["stable_abi"]
    assert needs == {"torch": "2.10", "needs_cuda_torch": False, "cuda_major": None}
    assert ".stable2.10-cp310-abi3-" in wheel_of(project).name


def test_the_stable_example(example):
    """scripts/stable-wheel runs the same wheel on other torches and Pythons."""
    project = example("stable_abi")
    build(project, archs="8.0+PTX")
    assert "-cp310-abi3-" in wheel_of(project).name
    printed = run(sys.executable, project / "check.py", env={"PYTHONPATH": unpacked(project)})
    assert "right on cpu" in printed


@pytest.fixture
def check(tmp_path):
    """Checks a library that uses these symbols. With no link to torch, it takes a moment."""

    def check(*symbols, table=STABLE, extra="", flags=()):
        plan = make_plan(gather_inputs(module_project(tmp_path, extra, table), {}))
        defined = "".join(f'extern char s{i} __asm__("{s}");' for i, s in enumerate(symbols))
        used = "".join(f"&s{i}, " for i in range(len(symbols)))
        write_files(tmp_path, {"user.c": f"{defined} void* used[] = {{{used}}};"})
        run("gcc", "-shared", "-fPIC", "user.c", *flags, "-o", "user.so", cwd=tmp_path)
        binary = Binary(plan.project.config.extensions[0], tmp_path / "user.so")
        check_declared_abis(plan, binary)
        return cuda_needs([binary])

    return check


@pytest.mark.parametrize(
    ("symbol", "oldest", "said"),
    [
        ("_ZN3c106detail14torchCheckFailEPKcS2_jS2_", "2.10", "c10::detail::torchCheckFail"),
        ("torch_from_blob", "2.10", 'torch_from_blob\n.* torch-stable-abi = "2.11"'),
        ("torch_call_dispatcher", "2.9", 'torch-stable-abi = "2.10"'),
        ("aoti_torch_tensor_to_ivalue", "2.9", 'torch-stable-abi = "2.10"'),
    ],
)
def test_torchs_symbols_are_held_to_the_promised_release(check, symbol, oldest, said):
    with pytest.raises(ArchfitError, match=said):
        check(symbol, table=STABLE.replace("2.10", oldest))


def test_an_abi3_module_may_use_nothing_of_one_python(check):
    with pytest.raises(ArchfitError, match="outside Python's stable ABI: PyCode_NewEmpty"):
        check("PyCode_NewEmpty", table="", extra=LIMITED)
    with pytest.raises(ArchfitError, match="torch's Python bindings:\n  THPVariableClass"):
        check("THPVariableClass", table='torch = ">=2.4"', extra=LIMITED)


def test_the_binaries_say_which_torches_can_load_them(check):
    assert check("aoti_torch_get_dim", "torch_of_its_own") == CudaNeeds(False, False)
    assert check("cublasCreate_v2") == CudaNeeds(cuda_torch=True, same_major=True)
    folder = Path(importlib.util.find_spec("torch").origin).with_name("lib")
    flags = (f"-L{folder}", "-ltorch_cuda")
    needs = check("aoti_torch_get_current_cuda_stream", flags=flags)
    assert needs == CudaNeeds(cuda_torch=True, same_major=False)
