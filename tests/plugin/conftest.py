import sys

import pytest

from support.shell import PLUGIN, REPOSITORY, copy_sources, run


@pytest.fixture(scope="session")
def wheelhouse(tmp_path_factory):
    """archfit and its dependencies, so that isolated builds are quick and need no index."""
    root = tmp_path_factory.mktemp("wheelhouse")
    run(sys.executable, "-m", "pip", "wheel", "-w", root, copy_sources(PLUGIN, root / "plugin"))
    return root


@pytest.fixture
def offline(wheelhouse):
    """The variables that keep pip and uv to the wheelhouse."""
    return {
        "PIP_NO_INDEX": 1,
        "PIP_FIND_LINKS": wheelhouse,
        "UV_OFFLINE": 1,
        "UV_FIND_LINKS": wheelhouse,
    }


@pytest.fixture
def example(tmp_path):
    """Copies an example to outside the checkout."""
    return lambda name, to="project": copy_sources(REPOSITORY / "examples" / name, tmp_path / to)


@pytest.fixture(scope="session")
def fake_driver(tmp_path_factory):
    """The variables that make the stand-in the machine's CUDA driver."""
    root = tmp_path_factory.mktemp("driver")
    source = REPOSITORY / "tests" / "fixtures" / "fake_libcuda.c"
    run("gcc", "-shared", "-fPIC", source, "-o", root / "libcuda.so.1")
    return {"LD_LIBRARY_PATH": root, "CUDA_VISIBLE_DEVICES": "0,1,2"}
