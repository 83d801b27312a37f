"""What only the tuner uses, and so no ordinary build would show to be broken."""

import ctypes
import re
import runpy
import shutil

import pytest

from support import machine_code
from support.builds import binary_of, build
from support.projects import extension, write_project
from support.shell import REPOSITORY, run

C_TYPES = {ctypes.c_int32: "int32_t", ctypes.c_int64: "int64_t", ctypes.c_float: "float"}
C_TYPES[ctypes.c_uint32] = "uint32_t"


def test_the_ctypes_mirrors_match_the_header(tmp_path):
    mirrors = runpy.run_path(str(REPOSITORY / "tuning" / "problems.py"))
    structs = [v for v in mirrors.values() if isinstance(v, type(ctypes.Structure))]
    assert len(structs) >= 8
    lines = [
        "#include <cstddef>",
        "#include <type_traits>",
        '#include "kernels/problems.h"',
        "using namespace archfit_ops;",
        "template <class T> auto as_ctypes() {",
        "  if constexpr (std::is_enum_v<T>) return std::underlying_type_t<T>{};",
        "  else if constexpr (std::is_pointer_v<T>) return (void*)0;",
        "  else return T{}; }",
    ]
    for struct in structs:
        name, fields = struct.__name__, dict(struct._fields_)
        # A structured binding compiles only with a name for every member.
        lines.append(f"void count({name} s) {{ auto [{', '.join(fields)}] = s; }}")
        lines.append(f"static_assert(sizeof({name}) == {ctypes.sizeof(struct)});")
        for field, kind in fields.items():
            wanted = "void*" if kind is ctypes.c_void_p else C_TYPES.get(kind, kind.__name__)
            actual = f"decltype(as_ctypes<decltype({name}::{field})>())"
            lines.append(f"static_assert(std::is_same_v<{actual}, {wanted}>);")
            offset = getattr(struct, field).offset
            lines.append(f"static_assert(offsetof({name}, {field}) == {offset});")
    for dtype, code in mirrors["DTYPE_CODES"].items():
        lines.append(f"static_assert(int(Dtype::k{str(dtype)[6:].title()}) == {code});")
    for constant, value in mirrors["CONSTANTS"].items():
        lines.append(f"static_assert(int({constant}) == {value});")
    (tmp_path / "mirrors.cpp").write_text("\n".join(lines))
    run("g++", "-std=c++17", "-fsyntax-only", "-I", REPOSITORY / "csrc", tmp_path / "mirrors.cpp")


def tunable(name, dimensions, *variants):
    usual = {"family": '"sm90"', "tile_m": 64, "tile_k": 128, "cluster_m": 1, "cluster_n": 1}
    usual |= {"pingpong": "true", "band": 2048}
    text = f'[tool.archfit.tunables.{name}]\ntemplate = "gemm.cu.j2"\ngroup = 4\n'
    text += 'inputs = "unused:inputs"\nreference = "unused:reference"\n'
    cases = [", ".join(f"{d} = {i + 1}" for d in dimensions.split()) for i in range(len(variants))]
    text += f"cases = [{', '.join(f'{{ {case} }}' for case in cases)}]\n"
    for case, variant in zip(cases, variants, strict=True):
        params = (usual | variant).items()
        text += f"[[tool.archfit.tunables.{name}.spaces]]\narchs = ['sm90']\n"
        text += f"parameters = {{ {', '.join(f'{k} = [{v}]' for k, v in params)} }}\n"
        text += f"[[tool.archfit.tunables.{name}.defaults]]\ncases = [{{ {case} }}]\n"
        text += f"params = {{ {', '.join(f'{k} = {v}' for k, v in params)} }}\n"
    return text


@pytest.mark.slow
def test_the_hopper_kernels_that_no_default_uses_compile(tmp_path):
    swapped, paired = {"tile_n": 16, "swap": "true"}, {"tile_n": 64, "cluster_n": 2}
    table = 'cutlass = ">=4.2"\nfamilies.sm90 = ["9.0a"]\n'
    table += tunable("linear", "m n k", swapped, swapped | {"split": 4})
    table += tunable("conv", "pixels channels filters taps", paired)
    sources = (
        f'{{ path = "gemm.cu.j2", for-each = "{t}", group = 4 }}' for t in ("linear", "conv")
    )
    table += extension(", ".join(sources), f'include-dirs = ["{REPOSITORY / "csrc"}"]')
    shutil.copy(REPOSITORY / "templates" / "gemm.cu.j2", tmp_path)
    build(write_project(tmp_path, table), archs="9.0")

    kernels = machine_code.instructions(binary_of(tmp_path))["sm_90a"].values()
    found = [" ".join(opcodes) for opcodes in kernels]
    assert len(found) == 3 and all("IGMMA" in opcodes for opcodes in found)
    assert sum("IGMMA.64x16x32" in opcodes for opcodes in found) == 2
    assert sum(bool(re.search(r"UTMALDG\S*MULTICAST", opcodes)) for opcodes in found) == 1
