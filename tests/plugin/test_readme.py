"""The README's snippets for the plugin, run as they are written."""

import os
import shutil

import pytest

from support.builds import compiled, script
from support.packages import Node, pack, valued_package
from support.projects import write_files
from support.readme import snippets
from support.shell import PLUGIN, REPOSITORY, Environment, copy_sources, run


def install_the_package(environment, tmp_path, variables):
    """Runs the snippet in a shell that has this environment active and names a GPU."""
    copy_sources(PLUGIN, tmp_path / "clone" / "build_hooks")
    script(environment.path / "bin" / "pip", f'exec "{environment.python}" -m pip "$@"')
    path = f"{environment.path / 'bin'}:{os.environ['PATH']}"
    (commands,) = snippets("Install a CUDA package", "sh")
    variables = {**variables, "PATH": path, "ARCHFIT_ARCHS": "9.0"}
    return run("bash", "-ec", commands, cwd=tmp_path / "clone", env=variables)


def test_installing_a_package(tmp_path, offline):
    """A tiny package stands in for torch-scatter, which takes minutes to compile."""
    source = valued_package(tmp_path / "torch_scatter", keys="define_macros=[('VALUE', '7')]")
    pack(source, tmp_path / "index", "torch_scatter")
    node = Node(tmp_path / "env", tmp_path / "index")
    links = f"{offline['PIP_FIND_LINKS']} {tmp_path / 'index'}"
    printed = install_the_package(node, tmp_path, {**offline, "PIP_FIND_LINKS": links})
    assert node.answer("torch_scatter") == 7 and "fits" in printed.splitlines()[-1]


@pytest.mark.slow
def test_installing_the_real_package(tmp_path):
    environment = Environment(tmp_path / "env")
    install_the_package(environment, tmp_path, {})
    call = "torch_scatter.scatter_max(torch.tensor([1, 5, 2]), torch.tensor([0, 0, 1]))[0]"
    assert environment.evaluate(f"import torch, torch_scatter; print({call}.tolist())") == "[5, 2]"


def test_building_an_extension(tmp_path, offline):
    plugin = copy_sources(PLUGIN, tmp_path / "archfit" / "build_hooks")
    (table,) = snippets("Build my own extension", "toml")
    files = {
        "pyproject.toml": table.replace("/path/to/archfit", str(plugin.parent)),
        "src/demo/__init__.py": snippets("Build my own extension", "python")[0],
        "csrc/kernel.cu": "__global__ void kernel() {}\nint answer() { return 42; }",
    }
    project = write_files(tmp_path / "demo", files)
    shutil.copy(REPOSITORY / "tests/fixtures/answer.cpp", project / "csrc")
    environment = Environment(tmp_path / "env")
    printed = environment.pip("install", "-v", ".", cwd=project, env=offline)
    assert compiled(printed) == ["csrc/answer.cpp", "csrc/kernel.cu"]
    assert environment.evaluate("import demo; print(demo._C.ANSWER)") == "42"
