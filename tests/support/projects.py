"""Small projects, written for one test."""

import textwrap

from support.shell import REPOSITORY

PROJECT = """
[build-system]
requires = ["archfit"]
build-backend = "archfit.backend"

[project]
name = "demo"
version = "1.0"
dynamic = ["dependencies"]

[tool.archfit]
"""


def write_files(root, files):
    for name, text in files.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        # Python would reuse the bytecode of an earlier text of the same size and the same second.
        for stale in path.parent.glob("__pycache__/*.pyc") if path.suffix == ".py" else ():
            stale.unlink()
    return root


def write_project(root, table, files=None):
    """`table` is the text that follows [tool.archfit]."""
    return write_files(root, {"pyproject.toml": PROJECT + textwrap.dedent(table), **(files or {})})


def edit_project(root, old, new):
    path = root / "pyproject.toml"
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def extension(sources, extra=""):
    return f'\n[[tool.archfit.extensions]]\nname = "demo._C"\nsources = [{sources}]\n{extra}\n'


def stand_in_project(root):
    """It needs torch but links to none of it, so a stand-in will do."""
    answer_project(root, 'torch = ">=2.4"\ntested-torch = ["2.9.0"]')
    for source in ('"csrc/*.cpp"', '"templates/ones.cpp.j2"'):
        edit_project(root, source, f"{{ path = {source}, torch = false }}")
    return root


def answer_project(root, table="", extra="", sources="", files=None):
    """Its module demo._C has the constant ANSWER, from a header, a template and a source."""
    usual = {
        "demo/__init__.py": "from ._archfit import BUILD, check; check(); from ._C import ANSWER",
        "csrc/module.cpp": (REPOSITORY / "tests" / "fixtures" / "answer.cpp").read_text(),
        "csrc/answer.cpp": '#include "tens.h"\nint ones(); int answer() { return TENS + ones(); }',
        "include/tens.h": "#define TENS 40\n",
        "templates/ones.cpp.j2": "int ones() { return {{ options.ones }}; }\n",
    }
    table = f'package = "demo"\noptions.ones = 2\n{table}\n'
    listed = f'"csrc/*.cpp", "templates/ones.cpp.j2", {sources}'
    extra = f'include-dirs = ["first", "include"]\n{extra}'
    return write_project(root, table + extension(listed, extra), {**usual, **(files or {})})
