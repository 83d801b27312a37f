import functools

import pytest

from support.projects import edit_project, extension, write_project

TABLE = """
package = "demo"
torch = ">=2.4"
tested-torch = ["2.9.1", "2.14.1", "2.11.0"]
min-arch = "7.5"
fallback-archs = ["7.5", "9.0+PTX"]
cutlass = ">=4.2"
options = { layers = { default = ["a", "b"], choices = ["a", "b", "c"] }, title = "", fast = true }
"""
SOURCES = """
  "binding.cpp",
  { path = "any.cu", torch = false, when = { layers = "a" } },
  { path = "ampere.cu", torch = false, archs = [">=8.0"] },
  { path = "hopper.cu", torch = false, archs = ["9.0a"] },
"""


@pytest.fixture
def project(tmp_path):
    files = dict.fromkeys(["binding.cpp", "any.cu", "ampere.cu", "hopper.cu"], "")
    return write_project(tmp_path / "demo", TABLE + extension(SOURCES), files)


@pytest.fixture
def edit(project):
    return functools.partial(edit_project, project)
