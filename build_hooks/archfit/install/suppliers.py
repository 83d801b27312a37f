"""Lets a build import the other packages of the same command, before any of them is installed.

They go into a temporary environment that later builds see in front of the user's.
"""

import os
import re
import zipfile
from collections.abc import Callable, Iterable
from pathlib import Path

from packaging.utils import canonicalize_name

from archfit.check.installed import listed_files
from archfit.install.build_environment import BuildEnvironment
from archfit.install.builds import BlamedError, Builds
from archfit.install.resolved import Resolved
from archfit.support.console import say


class Suppliers:
    def __init__(self, builds: Builds, wheel_of: Callable[[Resolved], Path]) -> None:
        self._builds, self._wheel_of = builds, wheel_of
        self._known: dict[str, Resolved] = {}
        self._staged: dict[str, Resolved] = {}
        self._supplied: set[tuple[str, str | None]] = set()  # a source's name, and a module
        self.waiting: list[BlamedError] = []  # why each source was put off

    def note(self, packages: Iterable[Resolved]) -> None:
        """Earlier results stay: a wheel's dependencies may be what its sdist's script imports."""
        self._known |= {package.name: package for package in packages}

    def will_have(self, name: str) -> bool:
        return name in self._known or name in self._builds.node.installed()

    def _may_cure(self, error: BlamedError) -> bool:
        return bool(error.missing) and (error.name, error.missing) not in self._supplied

    def put_off(self, error: BlamedError) -> bool:
        """Returns whether the source can wait until pip has resolved the rest."""
        self.waiting += [error] if self._may_cure(error) else []
        return self._may_cure(error)

    def supply_waiting(self) -> list[str] | None:
        """Returns constraints to resolve again with, or None if a dry run can get no further."""
        found = {error: self._of(str(error.missing), error.name) for error in self.waiting}
        if not any(found.values()):
            names = {canonicalize_name(error.name) for error in found}
            raise min(found, key=lambda error: canonicalize_name(str(error.missing)) in names)
        ready = [e for e, packages in found.items() if packages and not self._is_too_much(packages)]
        if not ready:
            for error in found:
                say(
                    f"would also build {error.name}, which a dry run cannot look into: "
                    f"its script imports {error.missing}, and that is not installed yet"
                )
            return None
        self.waiting = []
        for error in ready:
            self.supply_now(error, error.name)
        # What is built against a torch holds the install to that one.
        return [f"torch=={self._staged['torch'].version}"] if "torch" in self._staged else []

    def supply_now(self, error: BlamedError, needing: str) -> bool:
        """Returns whether the build is worth another try."""
        packages = self._of(str(error.missing), needing) if self._may_cure(error) else []
        self._supplied.add((error.name, error.missing))
        self._builds.borrowers.add(error.name)
        self.stage(packages, needing)
        return bool(packages)

    def _provides(self, package: Resolved, module: str) -> bool:
        pattern = rf"^([^/]+\.data/\w+lib/)?{re.escape(module)}(/|\.py$|\.([^/]+\.)?so$)"
        if package.name == canonicalize_name(module):
            return True
        if package.source:
            source = self._builds.packages[package.source]
            return module in (source.modules or source.builder.original.modules)
        if package.archive:
            with zipfile.ZipFile(package.archive) as wheel:
                return any(map(re.compile(pattern).match, wheel.namelist()))
        installed = None if package.is_new else self._builds.node.installed().get(package.name)
        return bool(installed and listed_files(installed, pattern))

    def _of(self, module: str, needing: str) -> list[Resolved]:
        """Returns what must be there for `needing` to import the module, or nothing."""
        needing = canonicalize_name(needing)
        others = (package for package in self._known.values() if package.name != needing)
        return self.with_dependencies(
            [p.name for p in others if self._provides(p, module)], needing
        )

    def with_dependencies(self, names: Iterable[str], needing: str) -> list[Resolved]:
        found = [name for name in names if name in self._known and name != needing]
        for name in found:
            needs = (need for need in self._known[name].needs if need in self._known)
            found += [need for need in needs if need not in (*found, needing)]
        return [self._known[name] for name in found]

    def _is_too_much(self, packages: Iterable[Resolved]) -> bool:
        """A dry run builds no source, and does not download torch."""
        new = (package for package in packages if package.is_new)
        is_dry_run = bool(self._builds.node.pip.options.dry_run)
        return is_dry_run and any(p.name == "torch" or not p.ready_wheel for p in new)

    def stage(self, packages: Iterable[Resolved], needing: str) -> None:
        new = [p for p in packages if p.is_new and p.name not in self._staged]
        if not new:
            return
        names = new[0].name + (f" and {len(new) - 1} more" if new[1:] else "")
        say(f"putting {names} in a temporary environment, for {needing} to import")
        wanted = [f"{package.name} @ {self._wheel_of(package).as_uri()}" for package in new]
        node = self._builds.node
        environment = BuildEnvironment(node.new_folder(), node.user, node.pip, True)
        environment.require(wanted, needing)
        (environment.site / "borrowed.pth").unlink()  # the builds borrow for themselves
        folders = filter(None, [str(environment.site), node.environ.get("PYTHONPATH")])
        self._builds.node = node.with_variables({"PYTHONPATH": os.pathsep.join(folders)})
        self._staged |= {package.name: package for package in new}
