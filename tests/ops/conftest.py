"""archfit-ops is built once, by the README's first command, and shared by these tests."""

import importlib
import shlex
import sys
from types import SimpleNamespace

import pytest

from support.readme import snippets
from support.shell import REPOSITORY, Environment, copy_sources


@pytest.fixture(scope="session")
def install(request, tmp_path_factory):
    if request.config.getoption("--installed"):
        pytest.skip("--installed builds nothing")
    root = tmp_path_factory.mktemp("install")
    checkout, environment = copy_sources(REPOSITORY, root / "checkout"), Environment(root / "env")
    program, *arguments = shlex.split(snippets("archfit", "sh")[0].splitlines()[0], comments=True)
    assert program == "pip"
    printed = environment.pip(*arguments, cwd=checkout)
    return SimpleNamespace(checkout=checkout, environment=environment, printed=printed)


@pytest.fixture(scope="session")
def python(request):
    """An interpreter that has the package."""
    if request.config.getoption("--installed"):
        return sys.executable
    return request.getfixturevalue("install").environment.python


@pytest.fixture(scope="session")
def ao(request):
    """The archfit_ops package."""
    if not request.config.getoption("--installed"):
        sys.path.insert(0, str(request.getfixturevalue("install").environment.site))
    return importlib.import_module("archfit_ops")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def _seed():
    import torch

    torch.manual_seed(0)
