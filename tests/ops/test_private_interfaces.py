"""Only `archfit_ops._compat` may use another library's private names. This needs no build."""

import ast
import re

import pytest

from support.shell import REPOSITORY

PACKAGE = REPOSITORY / "src" / "archfit_ops"
# Methods that torch, transformers and diffusers document for subclasses to override.
HOOKS = {"_load_from_state_dict", "_save_to_state_dict"}
HOOKS |= {"_process_model_before_weight_loading", "_process_model_after_weight_loading"}
DOCUMENTED_BY_PYTHON = {"_fields", "_getframe"}
# Endings of our own names, and the private names that our old pickles hold.
OUR_STRINGS = {"_int8", "_scale", "_rotation", "_assign", "_blank", "_Cache", "_load_hook"}


def private_parts(dotted):
    parts = dotted.split(".") if re.fullmatch(r"[\w.]+", dotted) else []
    return [part for part in parts if re.match("_[A-Za-z]", part)]


def names_used(node):
    match node:
        case ast.Attribute(ast.Name("ops"), _) | ast.ImportFrom("__future__"):
            return []
        case ast.Attribute(_, name) | ast.keyword(str(name)):
            return [name]
        case ast.Import(aliases):
            return [alias.name for alias in aliases]
        case ast.ImportFrom(module, aliases) if not module.startswith("archfit_ops"):
            return [module, *(alias.name for alias in aliases)]
        case ast.Constant(str(text)) if text not in OUR_STRINGS:
            return [text]
    return []


def members(tree):
    """Yields the names that the file's classes define in their bodies."""
    for cls in (node for node in ast.walk(tree) if isinstance(node, ast.ClassDef)):
        for statement in cls.body:
            match statement:
                case ast.FunctionDef(name) | ast.Assign([ast.Name(name)]):
                    yield name


def foreign_private_names(source):
    """Returns the private names that the source uses without defining them, or only overrides."""
    tree = ast.parse(source)
    suffixes = {part for n in ast.walk(tree) if isinstance(n, ast.JoinedStr) for part in n.values}
    nodes = [node for node in ast.walk(tree) if node not in suffixes]
    used = {part for node in nodes for name in names_used(node) for part in private_parts(name)}
    own = set(filter(private_parts, members(tree)))
    overridden = own - used
    for node in nodes:
        match node:
            case ast.Attribute(ast.Name("self"), name, ast.Store()) | ast.arg(name):
                own.add(name)
    found = ((used - own) | overridden) - HOOKS - DOCUMENTED_BY_PYTHON
    return sorted(name for name in found if not name.startswith("_archfit"))


def test_private_names_are_used_in_compat_only():
    files = [file for file in PACKAGE.rglob("*.py") if file.parent.name != "_compat"]
    files = [file for file in files if file.name != "_archfit.py"]  # an in-place build writes it
    found = {str(f.relative_to(PACKAGE)): foreign_private_names(f.read_text()) for f in files}
    assert "layers/forms.py" in found
    assert {file: names for file, names in found.items() if names} == {}


@pytest.mark.parametrize(
    "source",
    [
        "import torch._x",
        "from torch._x import config",
        "from torch import _x",
        "module._x.get(name)",
        "module._x = 1",
        "vars(module).get('_x')",
        "vars(module).update(_x=1)",
        "sys.modules['torch._x.config']",
        "class Layer(Module):\n  def forward(self): return self._x",
        "class Layer(Module):\n  def _x(self): pass",
        "class Weight(Tensor):\n  _x = True",
    ],
)
def test_each_kind_of_use_is_found(source):
    assert foreign_private_names(source) == ["_x"]
