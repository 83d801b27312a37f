"""Makes a virtual environment for one build, so that its requirements never touch the user's."""

import os
import shlex
from collections.abc import Iterable, Mapping
from importlib.metadata import Distribution
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from archfit.check.installed import distributions_in, files_of, is_met, needed_by
from archfit.install.child import pip_driver
from archfit.install.hook_process import Launch
from archfit.install.pip_runner import Pip, pip_folder
from archfit.probes.environments import Environment
from archfit.support.console import say
from archfit.support.errors import ArchfitError
from archfit.support.files import write_atomically
from archfit.support.processes import run


def parse_requirement(text: str) -> Requirement:
    try:
        return Requirement(text.partition(" #")[0])
    except InvalidRequirement as error:
        raise ArchfitError(
            f"its build requirement {text!r} is not valid", "tell its authors, or correct a copy"
        ) from error


class BuildEnvironment:
    def __init__(self, folder: Path, user: Environment, pip: Pip, sees_user_packages: bool) -> None:
        """With `sees_user_packages`, the user's packages can be imported too, after its own."""
        self.folder, self.python = folder, folder / "bin" / "python"
        self.required: set[str] = set()
        self._pip, self._user_path = pip, user.path if sees_user_packages else ()
        made = run([user.python, "-m", "venv", "--without-pip", folder], os.environ)
        if made.failure:
            raise ArchfitError(
                f"{user.python} cannot make a venv: {made.stderr.strip()}",
                "install its venv module (apt install python3-venv)",
            )
        self.site = next(folder.glob("lib/*/site-packages"))
        lines = (f"import site; site.addsitedir({entry!a})\n" for entry in self._user_path)
        (self.site / "borrowed.pth").write_text("".join(lines))
        pip_command = shlex.join([str(self.python), str(pip_folder() / pip_driver.RUNNER)])
        for name in ("pip", "pip3", "pip{}.{}".format(*user.version)):
            script = f'#!/bin/sh\nexec {pip_command} "$@"\n'
            write_atomically(self.python.with_name(name), os.fsencode(script), 0o755)

    def installed(self) -> dict[str, Distribution]:
        return distributions_in(self.site, *self._user_path)

    def require(
        self, requirements: Iterable[str], purpose: str, takes_any_wheel: bool = False
    ) -> None:
        """Installs the requirements that are not met yet. `purpose` names their user in messages.

        If the user's torch is visible, it is used whichever version is asked for. `takes_any_wheel`
        overrides pip's --no-binary.
        """
        installed = self.installed()
        has_users_torch = bool(self._user_path) and "torch" in installed
        wanted = []
        for requirement in map(parse_requirement, requirements):
            name = canonicalize_name(requirement.name)
            if name != "torch" or not has_users_torch:
                self.required.add(name)
                wanted.append(requirement)
            elif not is_met(requirement, installed):
                version = installed["torch"].version
                say(f"{purpose} asks to be built with {requirement}; using the installed {version}")
        if any(r.url or r.extras or not is_met(r, installed) for r in wanted):
            self._pip.fetch(
                self.python, map(str, wanted), purpose, has_users_torch, takes_any_wheel
            )
        installed = self.installed()
        # A requirement that the user's environment meets may have a program, as cmake does.
        for tool in self.required_closure():
            for program in files_of(installed[canonicalize_name(tool)], r"^(\.\./)+bin/[^/]+$"):
                if not os.path.lexists(link := self.python.with_name(program.name)):
                    link.symlink_to(program)

    def required_closure(self) -> list[str]:
        """Returns the required packages and their dependencies, by the names in their metadata."""
        installed = self.installed()
        names = {*self.required, "setuptools", "wheel", *distributions_in(self.site)}
        names |= {canonicalize_name(needed.name) for needed in needed_by(names, installed)}
        return sorted(installed[name].name for name in names if name in installed)

    def _variables(self, environ: Mapping[str, str]) -> dict[str, str]:
        """Returns `environ`, changed so that any pip or uv that a script runs installs here."""
        options, python = self._pip.options, str(self.python)
        own = {
            "PATH": os.pathsep.join([str(self.python.parent), environ.get("PATH", os.defpath)]),
            # Its folders are already in `_user_path`, which comes after the build requirements.
            "PYTHONPATH": "",
            "VIRTUAL_ENV": str(self.folder),
            "UV_PYTHON": python,
            "PIP_PYTHON": python,
            "PIP_USER": "0",
            "PIP_TARGET": str(self.site) if options.target_dir else "",
            "PIP_PREFIX": str(self.folder) if options.prefix_path else "",
            "PIP_ROOT": "/" if options.root_path else "",
        }
        # With a fixed seed, a script's set of flags or files has the same order in every build.
        variables = {"PYTHONHASHSEED": "0", **environ, **own}
        return {name: value for name, value in variables.items() if value or name not in own}

    def launch(
        self, source: Path, environ: Mapping[str, str], log: Path, streams_stderr: bool
    ) -> Launch:
        packages = frozenset(os.listdir(self.site))
        return Launch(self.python, source, self._variables(environ), packages, log, streams_stderr)
