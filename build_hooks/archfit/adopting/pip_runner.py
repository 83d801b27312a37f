"""Runs pip, which finds, resolves, fetches and installs everything."""

import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, cached_property
from importlib.machinery import PathFinder
from pathlib import Path

from packaging.requirements import Requirement

from archfit.adopting.conversation import conversation, place_child_code
from archfit.adopting.interpreter import Interpreter, is_met, needed_by
from archfit.support.errors import ArchfitError
from archfit.support.processes import run

# They are about what the user installs, not about what a build needs.
_NOT_FOR_BUILDS = ("PIP_TARGET", "PIP_PREFIX", "PIP_ROOT", "PIP_REQUIRE_HASHES", "PIP_NO_DEPS")


@cache
def _launcher() -> Path:
    """The script behind `pip --python`: it runs archfit's pip in any interpreter."""
    # An ordinary search would make setuptools think that it runs in pip, and drop its distutils.
    spec = PathFinder.find_spec("pip")
    if not (spec and spec.origin):
        raise ArchfitError(f"{sys.executable} has no pip", "install pip beside archfit")
    root = Path(spec.origin).parent
    # A pip that sitecustomize.py cannot reach would build each package in the old way.
    known = (b"PEP517_BUILD_BACKEND", b"_PYPROJECT_HOOKS_BUILD_BACKEND")
    callers = [file.read_bytes() for file in root.glob("_vendor/*/*/_in_process.py")]
    is_reachable = not callers or any(name in text for name in known for text in callers)
    if not (is_reachable and (root / "__pip-runner__.py").is_file()):
        raise ArchfitError(
            f"archfit cannot drive the pip in {root}", "upgrade archfit, or install pip 23 to 26"
        )
    return root / "__pip-runner__.py"


def _pip(python: str | Path) -> list[str]:
    return [str(python), str(_launcher()), "--disable-pip-version-check"]


class Pip:
    def __init__(
        self,
        interpreter: Interpreter,
        environ: Mapping[str, str],
        index_options: Sequence[str],
        scratch: Path,
    ) -> None:
        self._interpreter, self._environ = interpreter, environ
        self._index_options, self._scratch = index_options, scratch

    def _torch_pins(self) -> Iterator[str]:
        """torch, and the libraries that it needs at one release, directly or through others."""
        installed = self._interpreter.installed()

        def is_pin(needed: Requirement) -> bool:
            return str(needed.specifier).startswith(("==", "~=")) and is_met(needed, installed)

        if torch := installed.get("torch"):
            yield f"torch=={torch.version}"
            yield from sorted(
                {f"{r.name}{r.specifier}" for r in needed_by(["torch"], installed, is_pin)}
            )

    @cached_property
    def _keep_torch(self) -> str:
        path = self._scratch / "keep-the-installed-torch.txt"
        path.write_text("".join(f"{pin}\n" for pin in self._torch_pins()))
        return f"--constraint={path}"

    @cached_property
    def _cache_without_wheels(self) -> str:
        """pip reuses a wheel that it once built, whatever torch or GPU that was for."""
        private = self._scratch / "pip-cache"
        private.mkdir()
        if usual := run(
            [*_pip(self._interpreter.executable), "cache", "dir"], self._environ
        ).stdout.strip():
            for downloads in Path(usual).glob("http*"):
                (private / downloads.name).symlink_to(downloads)
        return f"--cache-dir={private}"

    @cached_property
    def _variables_for_backend(self) -> dict[str, str]:
        folder, temporary = self._scratch / "pip-path", self._scratch / "pip"
        place_child_code(folder)
        shutil.copy(next(folder.glob("*/sitecustomize.py")), folder)
        temporary.mkdir()
        path = os.pathsep.join(filter(None, [str(folder), self._environ.get("PYTHONPATH")]))
        return {"PYTHONPATH": path, "TMPDIR": str(temporary)}

    def run_with_backend(
        self, command: str, arguments: Sequence[str], hooks: Mapping[str, Callable[..., object]]
    ) -> None:
        """`hooks` build whatever has no wheel. pip installs nothing until they all have."""
        words = [*_pip(self._interpreter.executable), command, "--use-pep517"]
        words += [
            "--no-build-isolation",
            *self._index_options,
            self._keep_torch,
            self._cache_without_wheels,
            *arguments,
        ]
        with conversation(self._scratch) as talk:
            environ = {**self._environ, **self._variables_for_backend, **talk.variables}
            with subprocess.Popen(words, env=environ) as pip:
                try:
                    status = talk.serve(pip, hooks)
                except KeyboardInterrupt:
                    pip.send_signal(signal.SIGINT)  # it may be installing, and must roll back
                    raise
                except BaseException:
                    pip.kill()  # it is waiting for a hook, and would bury the cause
                    raise
        if status:
            raise ArchfitError(
                f"pip {command} failed, as it says above",
                "correct what it names. If that is a conflict with the installed torch or its "
                "libraries, which always stay, pick another release or pass --no-deps",
            )

    def provide(self, python: Path, requirements: Sequence[str], purpose: str, torch: bool) -> None:
        """Installs into a build's own environment. `torch`: that one sees the user's torch."""
        words = [*_pip(python), "install", "--no-user", "--no-compile"]
        words += [*self._index_options, *([self._keep_torch] if torch else [])]
        environ = {k: v for k, v in self._environ.items() if k not in _NOT_FOR_BUILDS}
        environ["PIP_CONSTRAINT"] = environ.get("PIP_BUILD_CONSTRAINT", "")
        done = run([*words, "--", *requirements], environ, None, Path.cwd())
        if done.failure:
            causes = done.stderr[max(done.stderr.find("ERROR"), 0) :].strip()[-2000:]
            raise ArchfitError(
                f"pip cannot fetch what {purpose} needs ({', '.join(requirements)}):\n{causes}",
                "make those available to pip, through its index or --find-links",
            )
