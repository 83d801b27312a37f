"""The plugin uses each library's private names in one module, and those names still exist."""

import ast

import pytest

from archfit.install.child import torch_internals
from support.shell import PLUGIN

HOMES = {"pip_driver.py", "setuptools_internals.py", "torch_internals.py"}
# These belong to Python's own library.
OTHERS = {"_exit", "_getframe", "_replace", "_option_string_actions"}
PRIVATE_MODULES = ("distutils", "pip", "setuptools.config", "setuptools.discovery")


def private_uses(text):
    nodes = list(ast.walk(ast.parse(text)))
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    own = {node.attr for node in attributes if isinstance(node.ctx, ast.Store) and is_self(node)}
    own |= {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    used = {node.attr for node in attributes if not is_self(node)} - own - OTHERS
    modules = [node.module or "" for node in nodes if isinstance(node, ast.ImportFrom)]
    modules += [a.name for node in nodes if isinstance(node, ast.Import) for a in node.names]
    return sorted(
        {name for name in used if name.startswith("_") and not name.endswith("__")}
        | {m for m in modules if any(f"{m}.".startswith(f"{p}.") for p in PRIVATE_MODULES)}
        | {m for m in modules if "._" in m}
    )


def is_self(attribute):
    return getattr(attribute.value, "id", "") in ("self", "cls")


def test_the_scan_finds_attributes_and_imports():
    text = "import distutils.core\nfrom torch._C import x\nbuilder._jit_compile(self._mine)"
    assert private_uses(text) == ["_jit_compile", "distutils.core", "torch._C"]


def test_private_names_stay_in_their_modules():
    files = (file for file in (PLUGIN / "archfit").rglob("*.py") if file.name not in HOMES)
    assert {file.name: uses for file in files if (uses := private_uses(file.read_text()))} == {}


def test_torch_has_the_functions_that_archfit_replaces():
    """Replacing a name that torch has dropped would do nothing, in silence."""
    builder = pytest.importorskip("torch.utils.cpp_extension")
    names = (
        *torch_internals.NINJA_WRITERS,
        *torch_internals.CUDA_VERSION_CHECKS,
        *torch_internals.PRECOMPILED_HEADER_STEPS,
    )
    assert [name for name in names if not hasattr(builder, name)] == []


def test_setuptools_has_the_function_that_archfit_replaces():
    from setuptools import build_meta

    assert "no_install_setup_requires" in vars(build_meta)
