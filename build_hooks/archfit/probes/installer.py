"""Identifies the installer that called the build backend, and its target environment.

An installer tells a backend nothing about the environment that it installs into, and most hide it.
But /proc shows the parent process's command line, directory, open files and initial variables.
"""

import contextlib
import itertools
import os
import re
import shutil
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_name

from archfit.support.errors import ArchfitError
from archfit.support.files import read_toml
from archfit.support.processes import run

# Installers change these to isolate a build. No other variable is taken from their process.
_CHANGED_VARIABLES = ("PATH", "PYTHONPATH", "PYTHONNOUSERSITE", "VIRTUAL_ENV")
_BUILD_ENV_MARKER = "-build-env-"  # in the path of pip's and PDM's build environments
_UV_BUILDS = "/builds-v"
_COMMANDS = {
    "pip": {"install", "wheel", "download", "lock"},
    "uv": {"pip", "sync", "add", "remove", "run", "lock", "export", "tree", "build", "tool"},
    "poetry": {"add", "install", "sync", "update", "remove", "lock", "build"},
}
_PROGRAMS = {"poetry": "poetry", "build": "build", "pyproject-build": "build"}
_LOCK_FILES = {"uv": "uv.lock", "poetry": "poetry.lock"}
_TORCH_PIN = re.compile(r"\s*torch\s*\(?\s*==\s*([\d.]+\d)\s*\)?\s*")


@dataclass(frozen=True)
class Installer:
    name: str  # pip, uv, poetry or build; empty for any other, or if /proc cannot be read
    is_isolated: bool = True
    words: tuple[str, ...] = ()
    directory: Path = Path("/")
    variables: Mapping[str, str] = field(default_factory=dict)  # as the user had them
    open_files: tuple[Path, ...] = ()

    @property
    def command(self) -> str:
        """The installer's subcommand, such as `install`, or "" if it is not a known one."""
        return next((word for word in self.words[1:] if word in _COMMANDS.get(self.name, ())), "")

    @property
    def installs(self) -> bool:
        """Whether the command changes an environment, unlike one that only makes a wheel."""
        if self.name == "uv":
            return any(self._locked_by_uv()) or bool({"install", "sync"} & set(self.words))
        return self.name != "build" and self.command not in ("wheel", "download", "build")

    def option(self, *spellings: str) -> str | None:
        for word, following in zip(self.words, (*self.words[1:], ""), strict=False):
            name, has_value, value = word.partition("=")
            if name in spellings:
                return value if has_value else following
        return None

    def python(self) -> str | None:
        """Returns the interpreter that the installer works on, or None if that is unknown."""
        if self.name == "uv":
            return self._python_of_uv()
        if self.name == "poetry":
            return self._python_of_poetry()
        if self.name == "pip" and _BUILD_ENV_MARKER not in sys.prefix:
            return sys.executable  # pip builds with that interpreter, and only hides its packages
        return self._program() if self.name else None

    def _program(self) -> str | None:
        name = self.words[0]
        path = str(self.directory / name) if "/" in name else name
        found = shutil.which(path, path=self.variables.get("PATH"))
        return found and str(self.directory / found)

    def _ask_for_path(self, *arguments: str) -> str | None:
        """Runs the installer's program with these arguments, and returns the path it prints."""
        done = run([self._program() or "", *arguments], self.variables, cwd=self.directory)
        lines = done.stdout.splitlines()
        return str(self.directory / lines[-1]) if lines and not done.failure else None

    def _locked_by_uv(self) -> Iterator[str]:
        """Yields the interpreter of each environment whose lock file uv holds open.

        uv locks the environment that it changes, however the user chose that environment.
        """
        for file in (file for file in self.open_files if _UV_BUILDS not in str(file)):
            if file.name == ".lock" and file.with_name("pyvenv.cfg").is_file():
                yield str(file.parent / "bin" / "python")
            elif self.command == "pip" and re.fullmatch(r"uv-[0-9a-f]+\.lock", file.name):
                # The target is no venv, so it is the base of the build environment.
                yield os.path.realpath(sys.executable)

    def _python_of_uv(self) -> str | None:
        if locked := next(self._locked_by_uv(), None):
            return locked
        if self.command == "tool":
            return sys.executable  # a tool gets a new environment, as empty as the build's
        if self.installs and not self.option("--target", "-t", "--prefix"):
            return None  # this uv release, or this file system, leaves no lock file open
        request = filter(None, [self.option("--python", "-p")])
        return self._ask_for_path("python", "find", "--offline", *request)

    def _python_of_poetry(self) -> str | None:
        start = _program_index(self.words)
        # --directory is not passed on, since Poetry has already changed to that directory.
        project = [f"--project={path}"] if (path := self.option("--project", "-P")) else []
        return self._ask_for_path(
            *self.words[1 : start + 1], *project, "env", "info", "--executable"
        )

    def _read_from_users_project(self, name: str) -> dict[str, Any]:
        start = self.directory / (self.option("--project", "-P") or "")
        files = (folder / name for folder in (start, *start.parents))
        # The installer itself reports a malformed file.
        with contextlib.suppress(ArchfitError, StopIteration):
            return read_toml(next(filter(Path.is_file, files)))
        return {}

    def locked_torch(self) -> str | None:
        """Returns the torch version that the user's project locks or pins, if there is just one."""
        if self.name not in _LOCK_FILES or self.command in ("pip", "tool", "build"):
            return None
        packages = self._read_from_users_project(_LOCK_FILES[self.name]).get("package", ())
        versions = {p.get("version") for p in packages if p.get("name") == "torch"}
        if not versions:
            project = self._read_from_users_project("pyproject.toml").get("project", {})
            pins = (_TORCH_PIN.fullmatch(text) for text in project.get("dependencies", ()))
            versions = {pin[1] for pin in pins if pin}
        return versions.pop() if len(versions) == 1 else None

    def adds_torch_to_build_of(self, package: str) -> bool:
        """Returns whether uv's extra-build-dependencies add torch to this package's build."""
        tools = self._read_from_users_project("pyproject.toml").get("tool", {})
        extras = tools.get("uv", {}).get("extra-build-dependencies", {})
        texts = (
            entry if isinstance(entry, str) else entry.get("requirement", "")
            for name, entries in extras.items()
            if canonicalize_name(name) == canonicalize_name(package)
            for entry in entries
        )
        return self.name == "uv" and any(re.match(r"torch(?![\w.-])", text) for text in texts)


def _program_index(words: tuple[str, ...]) -> int:
    """Returns the index of the script or module in a Python command line."""
    for index, (before, word) in enumerate(itertools.pairwise(words), 1):
        is_option = word.startswith("-") and not re.match(r"-m\w", word)
        if not is_option and before not in ("-X", "-W"):  # these two options take a value
            return index
    return 0


def _name_of(words: tuple[str, ...], environ: Mapping[str, str]) -> str:
    if Path(words[0]).name in ("uv", "uvx") or words[0] == environ.get("UV"):
        return "uv"
    program = Path(words[_program_index(words)].removeprefix("-m")).name
    # The `build` package may be called as a library, so the command line need not name it.
    if Path(sys.prefix).name.startswith("build-env-"):
        return "build"
    # pip runs under many names, but always sets PIP_BUILD_TRACKER.
    return _PROGRAMS.get(program) or ("pip" if "PIP_BUILD_TRACKER" in environ else "")


def _users_variables(process: Path, directory: Path, environ: Mapping[str, str]) -> dict[str, str]:
    """Returns `environ` with the installer's changes for build isolation undone."""
    entries = os.fsdecode((process / "environ").read_bytes()).split("\0")
    pairs = (entry.partition("=") for entry in entries)
    first = {name: value for name, _, value in pairs if name in _CHANGED_VARIABLES}
    folders = first.pop("PYTHONPATH", "").split(os.pathsep)
    # The installer may itself be running inside another isolated build.
    if any(_BUILD_ENV_MARKER in folder for folder in folders):
        first.pop("PYTHONNOUSERSITE", None)
    elif any(folders):
        first["PYTHONPATH"] = os.pathsep.join(str(directory / folder) for folder in folders)
    return {k: v for k, v in environ.items() if k not in _CHANGED_VARIABLES} | first


def _open_files(process: Path) -> Iterator[Path]:
    for descriptor in (process / "fd").iterdir():
        with contextlib.suppress(FileNotFoundError):  # closed since it was listed
            yield descriptor.readlink()


def _with_target_on_path(installer: Installer) -> Installer:
    """Adds a --target folder to PYTHONPATH, as the user will, so that a torch in it is found."""
    if not (target := installer.option("--target", "-t")):
        return installer
    folders = filter(None, (installer.variables.get("PYTHONPATH"), installer.directory / target))
    path = os.pathsep.join(map(str, folders))
    return replace(installer, variables={**installer.variables, "PYTHONPATH": path})


def find_installer(environ: Mapping[str, str]) -> Installer | None:
    """Returns the installer that runs this process as a build backend, or None if none does."""
    script = getattr(sys.modules["__main__"], "__file__", None)
    by_uv = script is None and ("UV_INTERNAL__BUILD_DIR" in environ or _UV_BUILDS in sys.prefix)
    if not (by_uv or Path(script or "").name == "_in_process.py"):  # pyproject-hooks' script
        return None
    is_hidden = any(
        _BUILD_ENV_MARKER in text for text in (sys.prefix, environ.get("PYTHONPATH", ""))
    )
    is_hidden |= bool(re.search(r"/(build-env-|builds-v\d+/)", sys.prefix))
    process = Path("/proc", str(os.getppid()))
    try:
        words = tuple(os.fsdecode((process / "cmdline").read_bytes()).rstrip("\0").split("\0"))
        directory = (process / "cwd").readlink()
        variables = _users_variables(process, directory, environ)
        files = tuple(_open_files(process))
    except OSError:
        hiding = ("PYTHONPATH", "PYTHONNOUSERSITE") if is_hidden else ()
        return Installer("", variables={k: v for k, v in environ.items() if k not in hiding})
    name = _name_of(words, environ)
    is_isolated = is_hidden or name in ("poetry", "")
    return _with_target_on_path(Installer(name, is_isolated, words, directory, variables, files))
