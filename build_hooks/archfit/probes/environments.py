"""Which Python environment's torch to build against."""

import importlib.util
import json
import os
import re
import shutil
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from archfit.support.errors import ArchfitError
from archfit.support.processes import run

# The temporary environments of pip's venv-isolation, of `python -m build` and of uv.
_BUILD_ENVIRONMENT = re.compile(r"/(pip-build-env-|build-env-|builds-v\d+/)")
_ASK = """
import importlib.util, json, sys, sysconfig
spec = importlib.util.find_spec("torch")
print(json.dumps([sysconfig.get_config_var("SOABI"), sys.prefix, spec and spec.origin]))
"""


@dataclass(frozen=True)
class Environment:
    python: str
    variables: Mapping[str, str]  # with which that interpreter sees its packages
    origin: str
    torch: Path | None = None
    abi: str = ""
    prefix: str = ""
    guessed: bool = False


def python_abi() -> str:
    return str(sysconfig.get_config_var("SOABI"))


def package_directory(name: str) -> Path | None:
    spec = importlib.util.find_spec(name)
    return Path(spec.origin).parent.resolve() if spec and spec.origin else None


def _outside_isolation(environ: Mapping[str, str]) -> dict[str, str]:
    """pip hides the target's packages from the build with these two variables."""
    isolated = "pip-build-env-" in environ.get("PYTHONPATH", "")
    hiding = ("PYTHONPATH", "PYTHONNOUSERSITE") if isolated else ()
    return {name: value for name, value in environ.items() if name not in hiding}


def _ask(
    python: str, environ: Mapping[str, str], origin: str, guessed: bool = False
) -> Environment:
    variables = _outside_isolation(environ)
    finished = run([python, "-c", _ASK], variables)
    if finished.failure or not finished.stdout.strip().endswith("]"):
        return Environment(python, variables, origin)
    abi, prefix, init = json.loads(finished.stdout.splitlines()[-1])
    torch = Path(init).parent.resolve() if init else None
    return Environment(python, variables, origin, torch, abi, prefix, guessed)


def _hints(environ: Mapping[str, str], project_root: Path) -> Iterator[tuple[Path, str]]:
    def is_ours(directory: Path | str) -> bool:
        return Path(directory).is_relative_to(sys.prefix)

    for variable in ("VIRTUAL_ENV", "CONDA_PREFIX"):
        if environ.get(variable) and not is_ours(environ[variable]):
            yield Path(environ[variable], "bin", "python"), variable
    outside = (entry for entry in environ.get("PATH", "").split(os.pathsep) if not is_ours(entry))
    if found := shutil.which("python3", path=os.pathsep.join(outside)):
        yield Path(found).absolute(), "PATH"
    for directory in (environ.get("PWD", project_root), project_root):
        yield Path(directory, ".venv", "bin", "python"), ".venv"


def find_environment(python: str | None, environ: Mapping[str, str], root: Path) -> Environment:
    """The first environment with a torch; else the build's own, with none."""
    if python:
        return _named(python, environ)
    torch = package_directory("torch")
    own = Environment(sys.executable, environ, "the build environment", torch, python_abi())
    if torch:
        return own
    if not _BUILD_ENVIRONMENT.search(sys.prefix):
        target = _ask(sys.executable, environ, "the environment being installed into")
        return target if target.torch else own
    for interpreter, hint in _hints(environ, root):
        found = _ask(str(interpreter), environ, f"{interpreter}, found through {hint}", True)
        if found.abi != python_abi():
            continue
        if found.torch:
            return found
        if Path(found.prefix, "pyvenv.cfg").is_file():
            break  # the activated environment has no torch; another's would be a wrong guess
    return own


def _named(python: str, environ: Mapping[str, str]) -> Environment:
    path = shutil.which(os.path.expanduser(python), path=environ.get("PATH")) or python
    named = _ask(os.path.abspath(path), environ, "the python setting")
    if not named.abi:
        raise ArchfitError(f"python={python} is not a working interpreter", "give its full path")
    if named.abi != python_abi():
        raise ArchfitError(
            f"python={python} is {named.abi}, but the build runs on {python_abi()}",
            f"build with that interpreter: {python} -m pip install .",
        )
    return named
