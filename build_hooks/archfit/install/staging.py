"""Lets a build import the other packages of the same command, before any of them is installed.

Those are staged: installed in a temporary environment that later builds see before the user's. A
source whose script lacks a module is deferred until pip has resolved the other packages.
"""

import os
import re
import zipfile
from collections.abc import Callable, Iterable
from pathlib import Path

from packaging.utils import canonicalize_name

from archfit.check.installed import listed_files
from archfit.install.build_environment import BuildEnvironment
from archfit.install.builds import Builds, PackageBuildError
from archfit.install.resolved import ResolvedPackage
from archfit.support.console import say


class Staging:
    def __init__(self, builds: Builds, wheel_of: Callable[[ResolvedPackage], Path]) -> None:
        self._builds, self._wheel_of = builds, wheel_of
        self._known: dict[str, ResolvedPackage] = {}
        self._staged: dict[str, ResolvedPackage] = {}
        self._tried: set[tuple[str, str | None]] = set()  # pairs of a source and a missing module
        self.deferred: list[PackageBuildError] = []  # the error of each deferred source

    def add_resolved(self, packages: Iterable[ResolvedPackage]) -> None:
        """Adds a result of pip's resolver to the packages that can be staged.

        Earlier results stay, because a wheel's dependencies may be what its sdist's script imports.
        """
        self._known |= {package.name: package for package in packages}

    def will_have(self, name: str) -> bool:
        return name in self._known or name in self._builds.node.installed()

    def _is_worth_staging(self, error: PackageBuildError) -> bool:
        return bool(error.missing_module) and (error.name, error.missing_module) not in self._tried

    def defer(self, error: PackageBuildError) -> bool:
        """Defers the failed source if staging a module may fix it, and returns whether it did."""
        self.deferred += [error] if self._is_worth_staging(error) else []
        return self._is_worth_staging(error)

    def stage_for_deferred(self) -> list[str] | None:
        """Stages what the deferred sources lack, and returns constraints for the next resolution.

        Returns None if a dry run can get no further. Raises if no package has any of the modules.
        """
        found = {
            error: self._packages_for(str(error.missing_module), error.name)
            for error in self.deferred
        }
        if not any(found.values()):
            names = {canonicalize_name(error.name) for error in found}
            raise min(
                found, key=lambda error: canonicalize_name(str(error.missing_module)) in names
            )
        ready = [
            e for e, packages in found.items() if packages and not self._exceeds_dry_run(packages)
        ]
        if not ready:
            for error in found:
                say(
                    f"would also build {error.name}, which a dry run cannot look into: "
                    f"its script imports {error.missing_module}, and that is not installed yet"
                )
            return None
        self.deferred = []
        for error in ready:
            self.stage_missing_module(error, error.name)
        # Packages will be built against the staged torch, so pip must install that version.
        return [f"torch=={self._staged['torch'].version}"] if "torch" in self._staged else []

    def stage_missing_module(self, error: PackageBuildError, importer: str) -> bool:
        """Stages the module that a build lacked, and returns whether to try the build again."""
        packages = (
            self._packages_for(str(error.missing_module), importer)
            if self._is_worth_staging(error)
            else []
        )
        self._tried.add((error.name, error.missing_module))
        self._builds.seeing_user_packages.add(error.name)
        self.stage(packages, importer)
        return bool(packages)

    def _provides(self, package: ResolvedPackage, module: str) -> bool:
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

    def _packages_for(self, module: str, importer: str) -> list[ResolvedPackage]:
        """Returns the packages that provide `module` to `importer`, with their dependencies."""
        importer = canonicalize_name(importer)
        others = (package for package in self._known.values() if package.name != importer)
        return self.with_dependencies(
            [p.name for p in others if self._provides(p, module)], importer
        )

    def with_dependencies(self, names: Iterable[str], importer: str) -> list[ResolvedPackage]:
        """Returns the named packages and all their dependencies, other than `importer`."""
        found = [name for name in names if name in self._known and name != importer]
        for name in found:
            needs = (need for need in self._known[name].needs if need in self._known)
            found += [need for need in needs if need not in (*found, importer)]
        return [self._known[name] for name in found]

    def _exceeds_dry_run(self, packages: Iterable[ResolvedPackage]) -> bool:
        """Returns whether this is a dry run, and staging would build a source or download torch."""
        new = (package for package in packages if package.is_new)
        is_dry_run = bool(self._builds.node.pip.options.dry_run)
        return is_dry_run and any(p.name == "torch" or not p.ready_wheel for p in new)

    def stage(self, packages: Iterable[ResolvedPackage], importer: str) -> None:
        new = [p for p in packages if p.is_new and p.name not in self._staged]
        if not new:
            return
        names = new[0].name + (f" and {len(new) - 1} more" if new[1:] else "")
        say(f"putting {names} in a temporary environment, for {importer} to import")
        wanted = [f"{package.name} @ {self._wheel_of(package).as_uri()}" for package in new]
        node = self._builds.node
        environment = BuildEnvironment(node.new_folder(), node.user, node.pip, True)
        environment.require(wanted, importer)
        # Each build's own environment adds the user's packages.
        (environment.site / "borrowed.pth").unlink()
        folders = filter(None, [str(environment.site), node.environ.get("PYTHONPATH")])
        self._builds.node = node.with_variables({"PYTHONPATH": os.pathsep.join(folders)})
        self._staged |= {package.name: package for package in new}
