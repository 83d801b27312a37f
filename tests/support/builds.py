"""Builds through the backend's own hook, as an installer would, and reads what came of it."""

import json
import re
import sys
import zipfile

from support.shell import PLUGIN, archfit, run


def build_command(**settings):
    given = {key.replace("_", "-"): str(value) for key, value in settings.items()}
    return sys.executable, "-c", f"import archfit.backend as b; b.build_wheel('dist', {given!r})"


def build(project, env=None, status=0, **settings):
    return run(
        *build_command(**settings),
        cwd=project,
        env={"PYTHONPATH": PLUGIN, **(env or {})},
        status=status,
    )


def build_in_place(project):
    command = (sys.executable, "setup.py", "build_ext", "--inplace")
    return run(*command, cwd=project, env={"PYTHONPATH": PLUGIN})


def problems_of(project, env=None):
    return json.loads(archfit("doctor", "--json", cwd=project, env=env))["problems"]


def said_by_both(problem, printed):
    """Whether a build gave the cause and the fix of one of doctor's problems."""
    cause = problem["problem"].partition("\n")[0].rpartition("cannot be loaded: ")[2]
    return cause in printed and problem["fix"] in printed


def compiled(printed):
    return sorted(re.findall(r"\] compiled (\S+)", printed))


def wheel_of(project):
    (wheel,) = (project / "dist").glob("*.whl")
    return wheel


def unpacked(project):
    with zipfile.ZipFile(wheel_of(project)) as wheel:
        wheel.extractall(project / "dist" / "unpacked")
    return project / "dist" / "unpacked"


def binary_of(project):
    (binary,) = unpacked(project).rglob("*.so")
    return binary


def evaluate(project, code):
    """Runs code beside the built wheel's contents."""
    return run(sys.executable, "-B", "-W", "ignore", "-c", code, cwd=unpacked(project)).strip()


def script(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path
