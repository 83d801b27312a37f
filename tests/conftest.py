import gc
import os

import pytest
from hypothesis import settings

from archfit.probes.gpus import probe_driver
from support.shell import STEERING_VARIABLES

settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")
# Python's garbage collector would take a quarter of this process's time, so it runs less often.
gc.set_threshold(100_000)

# Each of these shares a build or a cluster, and so keeps to one process. The other tests are handed
# out one by one, so that the processes finish together.
SHARING = {"ops", "test_init", "test_init_fidelity", "test_other_packages", "test_ray"}
# These tests mostly sleep. They keep to one process too, because that makes them start early,
# when the long build of archfit-ops can use the core that they leave idle.
SLEEPING = {"test_tuner"}


def pytest_addoption(parser):
    parser.addoption(
        "--installed",
        action="store_true",
        help="test the archfit_ops that is installed, instead of building one",
    )
    parser.addoption("--slow", action="store_true", help="also run the tests that CI leaves out")
    parser.addoption(
        "--seeds", type=int, default=1, help="how many random sequences of changes to try"
    )


def pytest_generate_tests(metafunc):
    if "sequence" in metafunc.fixturenames:
        metafunc.parametrize("sequence", range(metafunc.config.getoption("--seeds")))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if not config.getoption("--installed"):
        for item in items:
            if group := (SHARING | SLEEPING) & {item.path.parent.name, item.path.stem}:
                item.add_marker(pytest.mark.xdist_group(*group))
    for item in items if not config.getoption("--slow") else ():
        if item.get_closest_marker("slow"):
            item.add_marker(pytest.mark.skip(reason="slow: --slow runs it"))
    marked = [item for item in items if item.get_closest_marker("gpu")]
    if marked and not probe_driver(os.environ, 60).gpus:
        for item in marked:
            item.add_marker(pytest.mark.skip(reason="no GPU"))


def pytest_collection_finish():
    gc.freeze()  # Later garbage collections skip the objects that the imports have made.


@pytest.fixture(scope="session", autouse=True)
def _own_home(tmp_path_factory):
    """The user's settings must not steer the tests, nor the tests fill the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name in STEERING_VARIABLES or name.startswith("ARCHFIT_"):
                patch.delenv(name)
        patch.setenv("ARCHFIT_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.mktemp("config")))
        yield
