"""Packages that compile as they are imported are compiled when they are installed."""

from support.packages import BARE, Node, pack, pure_wheel, quick_package
from support.shell import REPOSITORY

SOURCE = (REPOSITORY / "tests/fixtures/answer.cpp").read_text()
FILES = {
    "lazy/__init__.py": """
import os, helper
from torch.utils.cpp_extension import load
here, flags = os.path.dirname(__file__), ["-DONES=" + os.environ.get("ONES", "2")]
ANSWER = load("_C", [f"{here}/m.cpp"], flags, extra_include_paths=[f"{here}/include"]).ANSWER
""",
    "lazy/m.cpp": f'{SOURCE}\n#include "tens.h"\nint answer() {{ return TENS + ONES; }}\n',
    "lazy/include/tens.h": "#define TENS 40",
}


def test_it_is_listed_then_cured_and_imports_with_no_compiler(tmp_path):
    node = Node(tmp_path / "node", tmp_path / "index", TORCH_EXTENSIONS_DIR=tmp_path / "jit")
    pure_wheel(tmp_path / "index", "helper")
    pure_wheel(tmp_path / "index", "lazy_ops", requires=["helper"], files=FILES)
    node.pip("install", "--no-deps", "lazy_ops", env=node.variables)
    printed = node.archfit("check", status=1)
    assert "not compiled: importing lazy needs a compiler" in printed
    node.cure(printed)
    bare, code = {**node.variables, **BARE}, "import lazy; print(lazy.ANSWER)"
    assert node.evaluate(code, env=bare).endswith("42")
    assert "Every installed extension fits" in node.archfit("check")
    assert "in _jit_compile" in node.evaluate(code, env={**bare, "ONES": 3}, status=1)
    node.pip("uninstall", "-y", "lazy_ops")
    assert not list(node.site.glob("_archfit*"))


def test_the_sdist_of_the_same_release_is_preferred(tmp_path):
    node, index = Node(tmp_path / "node", tmp_path / "index"), tmp_path / "index"
    for name in ("both", "alone"):
        pure_wheel(index, name, files=FILES)
    pack(quick_package(tmp_path / "both"), index, "both")
    printed = node.archfit("install", "both", "alone", "--dry-run")
    assert "taking its sdist" in printed and "both-1.0.tar.gz" in printed
    assert "alone: would compile what lazy asks for" in printed
