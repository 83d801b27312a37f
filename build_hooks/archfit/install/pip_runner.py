"""Runs pip, which reads the requirements and finds, resolves, fetches and installs everything."""

import contextlib
import copy
import os
import re
import signal
import subprocess
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.machinery import PathFinder
from pathlib import Path
from typing import IO, Any

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from archfit.check.installed import distributions_in, is_built_by_archfit, is_met, needed_by
from archfit.config.settings import FIELDS
from archfit.install.channel import Channel, Topics
from archfit.install.conda_file import pip_lines_of
from archfit.probes.environments import Environment
from archfit.support.activity import phase
from archfit.support.console import display
from archfit.support.errors import ArchfitError, missing_extra, unknown
from archfit.support.secrets import masked
from archfit.support.versions import parse_version

_OLDEST_PIP = 23
_OWN_FLAGS = tuple(
    f"--{key}" for key in ("reinstall", "rebuild", "as-is", "patch", "env", "no-sources", *FIELDS)
)
_FOR_ANOTHER_PYTHON = "archfit builds for the interpreter that --python names, on this machine"
_AS_CONFIG_SETTING = "write it as --config-settings=--build-option=OPTION"
# These options are refused. Each key is pip's name for one, and each value is its flag and the fix.
_REFUSED = {
    "platforms": ("--platform", _FOR_ANOTHER_PYTHON),
    "python_version": ("--python-version", _FOR_ANOTHER_PYTHON),
    "implementation": ("--implementation", _FOR_ANOTHER_PYTHON),
    "abis": ("--abi", _FOR_ANOTHER_PYTHON),
    "global_options": ("--global-option", _AS_CONFIG_SETTING),
    "build_options": ("--build-option", _AS_CONFIG_SETTING),
    "install_options": ("--install-option", _AS_CONFIG_SETTING),
    "legacy_resolver": ("--use-deprecated=legacy-resolver", "leave it out"),
}


@dataclass(frozen=True)
class PipOptions:
    """Holds pip's options, from its configuration, variables, arguments and requirements files."""

    pickled: str | None = None  # all the options, for the pip that fetches build requirements
    places: Mapping[str, list[str]] | None = None  # the URLs of the "indexes" and the "links"
    configured: Sequence[str] = ()  # the URLs that come from pip's configuration
    is_isolated: bool = True
    only_binary: Sequence[str] = ()
    markers: Mapping[str, str] = field(default_factory=dict)  # the values of environment markers
    dry_run: bool | None = None
    wheel_dir: str | None = None  # only `pip wheel` has one
    target_dir: str | None = None
    prefix_path: str | None = None
    root_path: str | None = None
    trusted_hosts: list[str] | None = None
    build_constraints: list[str] | None = None


def pip_folder() -> Path:
    """Returns the folder that holds archfit's own pip, which can run in any interpreter."""
    # An ordinary search would make setuptools think that it runs in pip, and drop its distutils.
    spec = PathFinder.find_spec("pip")
    folder = Path(spec.origin).parents[1] if spec and spec.origin else None
    pip = distributions_in(str(folder)).get("pip") if folder else None
    if folder is None or (pip and parse_version(pip.version).major < _OLDEST_PIP):
        raise missing_extra("this command", f"pip>={_OLDEST_PIP}", "cli")
    return folder


def _inherited_descriptors() -> Iterator[int]:
    """Yields the open descriptors to pass on to pip. A shell gives `-r <(...)` as one of them."""
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            yield from [descriptor] if os.get_inheritable(descriptor) else []


def _raise_usage_error(text: str, flags: list[str]) -> None:
    """Raises archfit's version of pip's usage error `text`. `flags` are those that pip knows."""
    flag = re.match(r"no such option: (\S+)", text)
    for name, fix in _REFUSED.values():
        if flag and flag[1] == name:
            raise ArchfitError(f"cannot use {name}", fix)
    if flag:
        raise unknown("argument", flag[1], {*flags, *_OWN_FLAGS} - {flag[1]})
    raise ArchfitError(f"pip refuses the arguments: {text}", "see pip install --help")


class Pip:
    def __init__(self, environment: Environment, is_named: bool, scratch: Path) -> None:
        """`is_named` means that the user chose the environment, which overrides pip's `python`."""
        self._environment, self._is_named, self._scratch = environment, is_named, scratch
        self.options = PipOptions()  # the options of the user's command, once pip has read them
        self.fetch_topics: Topics = {}  # the handlers that build requirements with no wheel
        # A package that is named here may come only from the index that is given for it.
        self.own_places: dict[str, Mapping[str, list[str]]] = {}

    def for_environment(self, environment: Environment) -> "Pip":
        other = copy.copy(self)
        other._environment = environment
        return other

    def _refuse_flags(self, given: list[str]) -> None:
        for flag, fix in (_REFUSED[name] for name in given if name in _REFUSED):
            raise ArchfitError(f"cannot use {flag}", fix)
        if "python" in given and not self._is_named:
            raise ArchfitError(
                "pip's configuration or PIP_PYTHON names an interpreter", "name it with --python"
            )

    def _torch_pins(self) -> dict[str, str]:
        """Returns version pins for the installed torch, and for the packages that it pins."""
        installed = distributions_in(*self._environment.path)

        def is_pin(needed: Requirement) -> bool:
            return str(needed.specifier).startswith(("==", "~=")) and is_met(needed, installed)

        pins = {
            str(canonicalize_name(r.name)): str(r.specifier)
            for r in needed_by(["torch"], installed, is_pin)
        }
        return {"torch": f"=={installed['torch'].version}", **pins} if "torch" in installed else {}

    def _run(
        self,
        python: str | Path,
        environ: Mapping[str, str],
        task: Mapping[str, Any],
        topics: Topics,
        output: IO[bytes] | None = None,
    ) -> int | None:
        task = {"pip": pip_folder(), "own_places": self.own_places, **task}
        own: Topics = {"task": lambda: task, "parsed": self._refuse_flags}
        topics = {**own, "conda_file": pip_lines_of, **topics}
        environ = {**environ, "TMPDIR": tempfile.mkdtemp(dir=self._scratch)}
        with (
            Channel() as channel,
            subprocess.Popen(
                channel.command(python, "pip_driver"),
                env=environ,
                stdout=output,
                stderr=output,
                pass_fds=[channel.descriptor, *_inherited_descriptors()],
            ) as pip,
        ):
            try:
                return channel.serve(pip, {**topics, "usage_error": _raise_usage_error})
            except KeyboardInterrupt:
                pip.send_signal(signal.SIGINT)  # pip may be installing, and must roll back.
                raise
            except BaseException:
                # pip is waiting for an answer, and its own traceback would hide the cause.
                pip.kill()
                raise

    def run(
        self,
        command: str,
        arguments: Sequence[str],
        places: Mapping[str, list[str]] | None,
        topics: Topics,
    ) -> bool:
        """Runs the user's pip command, and returns whether it succeeded.

        `places`, if given, replace the configured indexes and --find-links.
        """
        pins, installed = self._torch_pins(), distributions_in(*self._environment.path)
        task = {
            "command": command,
            "arguments": arguments,
            "places": places,
            "fetch": None,
            "pins": [name + specifier for name, specifier in pins.items()],
            "kept": list(pins),
            "built_here": [name for name in installed if is_built_by_archfit(installed[name])],
        }

        def keep_options(**options: Any) -> None:
            self.options = PipOptions(**options)

        environment = self._environment
        topics = {**topics, "options": keep_options, "own_places": lambda: self.own_places}
        # pip has the terminal, for its own bars and prompts, except while it waits for a build.
        with phase("in pip"), display(False):
            return not self._run(environment.python, environment.variables, task, topics)

    @phase("fetching build tools")
    def fetch(
        self,
        python: Path,
        requirements: Iterable[str],
        purpose: str,
        keeps_torch: bool,
        takes_any_wheel: bool,
    ) -> None:
        """Installs into a build environment, with the indexes and options of the user's command."""
        requirements, pins = list(requirements), self._torch_pins() if keeps_torch else {}
        task = {
            "command": "install",
            "arguments": ["--", *requirements],
            "places": None,
            "fetch": {"pickled": self.options.pickled, "takes_any_wheel": takes_any_wheel},
            "pins": [name + specifier for name, specifier in pins.items()],
            "kept": [],
            "built_here": [],
        }
        environ = {k: v for k, v in self._environment.variables.items() if k != "PYTHONPATH"}
        topics = {**self.fetch_topics, "options": lambda **_: None}
        may_ask_for_a_password = any("git+" in requirement for requirement in requirements)
        with (
            display(not may_ask_for_a_password),
            tempfile.TemporaryFile(dir=self._scratch) as output,
        ):
            if self._run(python, environ, task, topics, output):
                output.seek(0)
                printed = output.read().decode(errors="replace")
                causes = masked(printed[max(printed.find("ERROR"), 0) :].strip())[-2000:]
                raise ArchfitError(
                    f"pip cannot fetch what {purpose} needs ({', '.join(requirements)}):\n{causes}",
                    "make those available to pip, through its index or --find-links",
                )
