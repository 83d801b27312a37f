"""A virtual environment for one build, so that its requirements never touch the user's."""

import math
import os
import subprocess
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib.metadata import Distribution
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from archfit.adopting.conversation import CHILD_PACKAGE, conversation, place_child_code
from archfit.adopting.interpreter import Interpreter, distributions_in, is_met, needed_by
from archfit.adopting.pip_runner import Pip
from archfit.support.console import say
from archfit.support.errors import ArchfitError
from archfit.support.processes import Lifeline, kill_group, run, watched


def parse_requirement(text: str) -> Requirement:
    try:
        return Requirement(text.partition(" #")[0])
    except InvalidRequirement as error:
        raise ArchfitError(
            f"its build requirement {text!r} is not valid", "tell its authors, or correct a copy"
        ) from error


class BuildEnvironment:
    def __init__(self, folder: Path, interpreter: Interpreter, pip: Pip, borrows: bool) -> None:
        """`borrows`: it also sees the user's packages, torch among them, behind its own."""
        self.folder, self.python = folder, folder / "bin" / "python"
        self.required: set[str] = set()
        self._pip, self._borrowed = pip, interpreter.path if borrows else ()
        made = run([interpreter.executable, "-m", "venv", "--without-pip", folder], os.environ)
        if made.failure:
            raise ArchfitError(
                f"{interpreter.executable} cannot make a venv: {made.stderr.strip()}",
                "install its venv module (apt install python3-venv)",
            )
        self.site = next(folder.glob("lib/*/site-packages"))
        lines = (f"import site; site.addsitedir({entry!a})\n" for entry in self._borrowed)
        (self.site / "borrowed.pth").write_text("".join(lines))
        place_child_code(self.site)

    def installed(self) -> dict[str, Distribution]:
        return distributions_in(self.site, *self._borrowed)

    def require(self, requirements: Iterable[str], purpose: str) -> None:
        """The user's torch stands in for whichever is asked for."""
        installed = self.installed()
        has_users_torch = bool(self._borrowed) and "torch" in installed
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
            self._pip.provide(self.python, list(map(str, wanted)), purpose, has_users_torch)

    def asked_for(self) -> list[str]:
        """The required packages and those that they need, by the names in their metadata."""
        installed = self.installed()
        names = {*self.required, "setuptools", "wheel", *distributions_in(self.site)}
        names |= {canonicalize_name(needed.name) for needed in needed_by(names, installed)}
        return sorted(installed[name].name for name in names if name in installed)

    def run_child(
        self,
        source: Path,
        environ: Mapping[str, str],
        topics: Mapping[str, Callable[..., object]],
        log: Path,
        shows_errors: bool = False,
        seconds: float = math.inf,
    ) -> int | None:
        """Runs `child/__main__.py`. Returns its exit status, or None if its time ran out."""
        path = os.pathsep.join([str(self.python.parent), environ.get("PATH", os.defpath)])
        command: Sequence[str | Path] = [self.python, "-m", CHILD_PACKAGE]
        with conversation(self.folder) as talk, Lifeline() as lifeline, log.open("ab") as output:
            child = subprocess.Popen(
                watched(command),
                stdin=lifeline.for_children,
                stdout=output,
                stderr=None if shows_errors else output,
                cwd=source,
                # With a fixed seed, a set of flags or files has the same order in every build.
                env={"PYTHONHASHSEED": "0", **environ, "PATH": path, **talk.variables},
                start_new_session=True,
            )
            try:
                return talk.serve(child, topics, seconds)
            finally:
                if child.returncode is None:
                    kill_group(child)
