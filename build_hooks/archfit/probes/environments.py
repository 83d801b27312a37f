"""Finds the Python environment that will import the extension, and its torch."""

import importlib.util
import json
import os
import shutil
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from archfit.config.project import Project
from archfit.probes.installer import Installer
from archfit.support.errors import ArchfitError
from archfit.support.processes import run

_INSPECT_SCRIPT = """
import importlib.util, json, sys, sysconfig
sys.path[:] = filter(None, sys.path)
spec = importlib.util.find_spec("torch")
print(json.dumps([
    sysconfig.get_config_var("SOABI"), sys.prefix, sysconfig.get_paths(), spec and spec.origin,
    sys.path, sys.version_info[:2],
]))
"""


@dataclass(frozen=True)
class Environment:
    python: str
    variables: Mapping[str, str]  # the environment variables to run that interpreter with
    origin: str
    torch: Path | None = None
    abi: str = ""  # empty if the interpreter does not work
    prefix: str = ""
    sites: tuple[Path, ...] = ()  # where its packages are installed
    include: Path = Path()  # Python's headers
    path: tuple[str, ...] = ()  # its sys.path
    version: tuple[int, ...] = ()
    guessed: bool = False  # found from hints, since the wheel is not being installed
    is_unknown: bool = False  # an installer is running, but its target cannot be found


def python_abi() -> str:
    return str(sysconfig.get_config_var("SOABI"))


def package_directory(name: str) -> Path | None:
    spec = importlib.util.find_spec(name)
    return Path(spec.origin).parent.resolve() if spec and spec.origin else None


def _inspect(python: str, variables: Mapping[str, str], origin: str) -> Environment:
    """Runs an interpreter to describe its environment. If that fails, `abi` is empty."""
    finished = run([python, "-c", _INSPECT_SCRIPT], variables)
    if finished.failure or not finished.stdout.strip().endswith("]"):
        return Environment(python, variables, origin)
    abi, prefix, paths, init, path, version = json.loads(finished.stdout.splitlines()[-1])
    return Environment(
        python,
        variables,
        origin,
        Path(init).parent.resolve() if init else None,
        abi,
        prefix,
        (Path(paths["purelib"]), Path(paths["platlib"])),
        Path(paths["include"]).resolve(),
        tuple(path),
        tuple(version),
    )


def _build_environment(environ: Mapping[str, str]) -> Environment:
    sites = tuple(Path(sysconfig.get_path(name)) for name in ("purelib", "platlib"))
    torch, origin = package_directory("torch"), "the build environment"
    return Environment(sys.executable, environ, origin, torch, python_abi(), sys.prefix, sites)


def find_environment(
    python: str | None, environ: Mapping[str, str], project: Project, installer: Installer | None
) -> Environment:
    """Returns the user's environment if it has torch, or else the build environment.

    torch can be installed into the build environment as a build requirement.
    """
    if python:
        return named_environment(python, installer.variables if installer else environ)
    own = _build_environment(environ)
    if installer is None or not installer.is_isolated:
        return own
    # A torch that the project's own build requirements fetched says nothing about the user's.
    is_users_choice = own.torch and (
        not project.builds_with("torch") or installer.adds_torch_to_build_of(project.name or "")
    )
    if is_users_choice and installer.name in ("uv", ""):
        # uv's extra-build-dependencies supplied the torch that it is about to install.
        return own
    interpreter = installer.python()
    origin = "the environment being installed into" if installer.installs else str(interpreter)
    target = _inspect(interpreter, installer.variables, origin) if interpreter else None
    if target and target.torch and (installer.installs or target.abi == python_abi()):
        return target
    if installer.installs:
        return own if target and target.abi else replace(own, is_unknown=True)
    if own.torch or installer.option("--python", "-p"):  # never guess past a named interpreter
        return own
    return _guess(installer, project.root) or own


def _hints(installer: Installer, project_root: Path) -> Iterator[tuple[Path, str]]:
    """Yields the interpreters that the user may have meant, each with where it was found."""
    variables = installer.variables
    for name in ("VIRTUAL_ENV", "CONDA_PREFIX"):
        if variables.get(name):
            yield installer.directory / variables[name] / "bin" / "python", name
    if found := shutil.which("python3", path=variables.get("PATH", "")):
        yield installer.directory / found, "PATH"
    for directory in (installer.directory, project_root):
        yield directory / ".venv" / "bin" / "python", ".venv"


def _guess(installer: Installer, project_root: Path) -> Environment | None:
    for interpreter, hint in _hints(installer, project_root):
        found = _inspect(
            str(interpreter), installer.variables, f"{interpreter}, found through {hint}"
        )
        if found.abi != python_abi():
            continue
        if found.torch:
            return replace(found, guessed=True)
        if Path(found.prefix, "pyvenv.cfg").is_file():
            break  # the activated environment has no torch; another's would be a wrong guess
    return None


def named_environment(python: str, variables: Mapping[str, str]) -> Environment:
    """Returns the environment of `python`: a command, a path or a virtual environment's folder."""
    path = os.path.expanduser(python)
    path = os.path.join(path, "bin", "python") if os.path.isdir(path) else path
    path = shutil.which(path, path=variables.get("PATH")) or path
    named = _inspect(os.path.abspath(path), variables, "the python setting")
    if not named.abi:
        raise ArchfitError(f"python={python} is not a working interpreter", "give its full path")
    return named


def would_install_another_torch(installer: Installer | None, environment: Environment) -> bool:
    """Returns whether the installer cannot see this torch, so a pin would install a second one."""
    torch = environment.torch
    if not (installer and installer.installs and torch):
        return False
    if not any(torch.parent.glob("torch-*-info")):
        return True
    if installer.name == "pip" and not installer.option("--target", "-t"):
        return False  # pip sees all that the interpreter sees
    is_in_site = any((site / "torch").resolve() == torch for site in environment.sites)
    return not is_in_site
