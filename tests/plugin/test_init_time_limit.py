"""Tests that `archfit init` gives each run of a setup.py the whole time limit."""

from types import SimpleNamespace

from archfit.cli import main
from archfit.install import channel
from support.projects import write_files

SCRIPT = """
    from setuptools import Extension, setup

    with open({runs!r}, "a") as runs:
        runs.write(".")
    setup(name="demo", version="1.0", ext_modules=[Extension("demo", ["demo.cpp"])])
"""


def test_runs_that_exceed_the_limit_only_together_succeed(tmp_path, monkeypatch):
    (runs := tmp_path / "runs").touch()
    files = {"setup.py": SCRIPT.format(runs=str(runs)), "demo.cpp": ""}
    project = write_files(tmp_path / "demo", files)
    # By this clock every run takes 60 seconds, however fast the machine is.
    clock = SimpleNamespace(monotonic=lambda: 60 * runs.stat().st_size)
    monkeypatch.setattr(channel, "time", clock)
    monkeypatch.setattr("signal.signal", lambda *_: None)  # A handler would outlive the test.
    main(["init", "--write", "--project", str(project), "--script-timeout", "100"])
    assert clock.monotonic() > 100 and "demo.cpp" in (project / "pyproject.toml").read_text()
