"""Checks the packages that pip resolved and the wheels built for them, before any is installed."""

import csv
import re
import shutil
import zipfile
from collections.abc import Mapping
from importlib.metadata import Distribution
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_name

from archfit.check.installed import LIBRARY, came_from_an_index, is_prebuilt, record_of
from archfit.check.receipts import OWN_PREFIX, Receipt, receipt_of
from archfit.check.report import source_arguments
from archfit.check.verdicts import FitChecker
from archfit.install.builds import Builds, PackageBuildError
from archfit.install.changes import recorded_changes, require_known
from archfit.install.first_import import FirstImports
from archfit.install.node import Node
from archfit.install.resolved import ResolvedPackage
from archfit.install.staging import Staging
from archfit.support.activity import ACTIVITY, BUILT
from archfit.support.console import say
from archfit.support.errors import ArchfitError
from archfit.support.files import digest_bytes, digest_file
from archfit.support.secrets import without_secrets

_FILES_TO_CHECK = re.compile(rf"{LIBRARY}|\.dist-info/|(^|/)_archfit\.py$")


def _places_of(node: Node, package: ResolvedPackage) -> dict[str, list[str]]:
    own = {f"{OWN_PREFIX}{key}": urls for key, urls in (package.own_places or {}).items()}
    return {**(node.pip.options.places or {}), **own}


def places_to_record(node: Node, package: ResolvedPackage) -> dict[str, list[str]]:
    """Returns the package's indexes and links, with variables in place of their secrets.

    A login from pip's configuration is dropped, since a rebuild gets it from there again.
    """
    pip_options, invented = node.pip.options, dict[str, str]()
    return {
        key: [
            without_secrets(url, node.environ, url in pip_options.configured, invented)
            for url in urls
        ]
        for key, urls in _places_of(node, package).items()
    }


def places_digest(node: Node, package: ResolvedPackage) -> str:
    """Returns a hash of the package's indexes and links that ignores their logins."""
    places = package.own_places or node.pip.options.places or {}
    urls = (url for each in places.values() for url in each)
    return digest_bytes(ascii(sorted({re.sub(r"//[^/]*@", "//", url) for url in urls})).encode())


class Resolution:
    def __init__(self, node: Node, builds: Builds, reinstall: bool) -> None:
        self._node, self._builds, self._reinstall = node, builds, reinstall
        self._installed = node.installed()
        self._reviewed: set[tuple[str, str | None]] = set()
        self.packages: list[ResolvedPackage] = []
        self.unfit_wheels: dict[str, str] = {}  # why each was refused, until pip finds another
        self.checksums: dict[str, str] = {}  # the hashes of the sdists
        self.staging = Staging(builds, self._wheel_of)
        self.first_imports = FirstImports(builds, self.staging)

    def _why_not_keep(self, package: ResolvedPackage) -> str | None:
        """Returns why the installed copy of a package must be replaced, or None if it can stay."""
        node, installed = self._node, self._installed[package.name]
        record, verdict = record_of(installed, node.user) or {}, self._checker.verdict_on(installed)
        left_cuda_out = "cuda" in record.get("settings", ()) and record.get("lacks_kernels", True)
        if left_cuda_out and node.asked_targets.value and node.asked_targets.origin != "gpus":
            return "built with cuda=off"
        is_ready = is_prebuilt(installed) or bool(verdict and verdict.is_uncompiled)
        is_as_is_wheel = package.name in self._builds.as_is and is_ready
        return verdict.reason if verdict and verdict.is_misfit and not is_as_is_wheel else None

    def _require_same_origin(self, package: ResolvedPackage, reason: str) -> None:
        """Raises unless the replacement of an installed package is known to be the same package.

        Plain pip would keep the installed one, and on another index its name may be someone else's.
        Also warns of recorded variables and -C keys that the new build may lack.
        """
        name, installed, node = package.name, self._installed[package.name], self._node
        receipt, rebuild = receipt_of(installed), f"archfit install --rebuild {name}"
        is_from_these = (
            receipt
            and came_from_an_index(installed)
            and receipt.places_digest == places_digest(node, package)
        )
        if not (package.names_its_file or is_from_these):
            own = f"{rebuild} builds it from its own source; " * bool(
                source_arguments(installed, False)
            )
            raise ArchfitError(
                f"{name} is installed, but {reason}. Nothing shows that it came from this "
                "command's indexes, where that name may be another package's",
                f"{own}--reinstall takes it from these indexes",
            )
        if receipt:
            others = [
                f"another value of {n}"
                for n, v in receipt.variables.items()
                if node.environ.get(n) != v
            ]
            others += [n for n in receipt.secret_variables if n not in node.environ]
            others += [f"-C {key}" for key in (*receipt.config, *receipt.secret_config)]
            for other in others:
                say(f"warning: {name} was built with {other}; {rebuild} keeps that")

    def _why_not_install(self, name: str, wheel: str | Path, is_ready: bool) -> str | None:
        """Returns why a wheel would not fit once installed, or None if it would.

        `is_ready` is true for a prebuilt wheel, and false for one that was just built.
        """
        if name in self._builds.as_is or self._checker.is_part_of_torch(name):
            return None
        folder = self._node.new_folder()
        with zipfile.ZipFile(wheel) as archive:
            names = list(filter(_FILES_TO_CHECK.search, archive.namelist()))
            archive.extractall(folder, names)
        info = next(folder.glob("*.dist-info"))
        # The wheel's own RECORD may be wrong, as pip does not rely on it.
        with (info / "RECORD").open("w", newline="") as listing:
            csv.writer(listing).writerows([name] for name in names)
        unpacked = Distribution.at(info)
        # What archfit has just compiled was checked during its build.
        is_checked = not is_ready and record_of(unpacked, self._node.user)
        verdict = None if is_checked else self._checker.verdict_on(unpacked)
        shutil.rmtree(folder)
        is_misfit = verdict and verdict.is_misfit
        return (
            f"{Path(wheel).name} does not fit: {verdict.reason}" if verdict and is_misfit else None
        )

    def _lacks_changes(self, package: ResolvedPackage) -> bool:
        """Returns whether the package must be built from source to get its --patch or --env."""
        name, changes = package.name, self._builds.changes_of(package.name)
        if not changes or package.source:
            return False
        if self._checker.is_part_of_torch(name):
            raise ArchfitError(
                f"{name} is never built, so it cannot take {changes}", "leave it out"
            )
        if package.is_new:
            self.unfit_wheels[name] = f"the wheel of {name} {package.version} cannot take {changes}"
            return True
        if changes.are_those_of(receipt_of(self._installed[name]) or Receipt()):
            return False
        reason = f"was not built with the same {changes}"
        if not self._reinstall:
            self._require_same_origin(package, reason)
        say(f"{name} is installed, but {reason}")
        return True

    def _warn_of_lost_changes(self, name: str) -> None:
        receipt = receipt_of(self._installed[name]) if name in self._installed else None
        before, now = recorded_changes(receipt or Receipt(), {}), self._builds.changes_of(name)
        if lost := before.without(now):
            say(
                f"warning: the installed {name} was built with {lost}, and this one is not; "
                f"archfit install --rebuild {name} keeps that"
            )

    def _must_replace(self, package: ResolvedPackage) -> bool:
        """Returns whether pip must find another file than the one that it chose or kept."""
        name = package.name
        if package.is_named and not package.is_new and name in self._installed:
            if self._reinstall:
                return not self._checker.is_part_of_torch(name)
            if reason := self._why_not_keep(package):
                self._require_same_origin(package, reason)
                say(f"{name} is installed, but {reason}")
            return bool(reason)
        if package.ready_wheel and (
            reason := self._why_not_install(name, package.ready_wheel, True)
        ):
            say(reason)
            self.unfit_wheels[name] = reason
        if name in self.unfit_wheels or self._checker.is_part_of_torch(name):
            return name in self.unfit_wheels
        return self.first_imports.prefers_sdist(package)

    def review(self, packages: list[Mapping[str, Any]]) -> list[str]:
        """Checks a result of pip's resolver.

        Returns the names for which pip must find another file of the same release.
        """
        self._builds.require_seen(packages)
        self.packages, self.unfit_wheels = [ResolvedPackage(**package) for package in packages], {}
        wheels = (package.ready_wheel for package in self.packages if package.ready_wheel)
        pending = {name for wheel in wheels for name in _libraries_in(wheel)}
        self._checker = FitChecker(
            self._node.machine, self._node.asked_gpus, self._installed, pending
        )
        self._node.pending_wheels |= {
            p.name: Path(p.ready_wheel) for p in self.packages if p.ready_wheel
        }
        self.staging.add_resolved(self.packages)
        if refused := [package.name for package in self.packages if self._lacks_changes(package)]:
            return refused
        new = [p for p in self.packages if (p.name, p.archive) not in self._reviewed]
        self._reviewed.update((package.name, package.archive) for package in new)
        return [package.name for package in new if self._must_replace(package)]

    def accept(self) -> dict[str, Path]:
        """Checks pip's final result. Returns the wheels to install in place of those it fetched."""
        builds, new = self._builds, [package for package in self.packages if package.is_new]
        builds.require_nothing_missing()
        wanted = {builds.packages[package.source].builder.name for package in new if package.source}
        # Drop from the display the sources that pip read and then did not choose.
        ACTIVITY.packages = {
            n: s for n, s in ACTIVITY.packages.items() if n in wanted or s == BUILT
        }
        # A dry run has not read the deferred sources, which may take the options and changes.
        if not self.staging.deferred:
            builds.require_options_used()
            names = (builds.aliases.get(p.name, [p.name]) for p in self.packages)
            require_known(builds.changes, (name for each in names for name in each))
        self.checksums = {
            p.name: digest_file(Path(p.archive)) for p in new if p.source and p.archive
        }
        for package in new:
            self._warn_of_lost_changes(package.name)
        ready = (p for p in new if p.ready_wheel and not self._checker.is_part_of_torch(p.name))
        wheels = {package.name: (self._wheel_of(package), package.archive) for package in ready}
        return {name: wheel for name, (wheel, own) in wheels.items() if str(wheel) != own}

    def _wheel_of(self, package: ResolvedPackage) -> Path:
        """Returns the package's final wheel, including anything that its imports would compile."""
        wheel = self._built_or_ready(package)
        is_of_torch = self._checker.is_part_of_torch(package.name)
        return wheel if is_of_torch else self.first_imports.with_binaries(package, wheel)

    def _built_or_ready(self, package: ResolvedPackage) -> Path:
        """Returns the package's prebuilt wheel, or builds one.

        A script may import a module only when it builds. If so, the module is staged for a retry.
        """
        while package.source:
            try:
                return self._builds.wheel_of(package.source)
            except PackageBuildError as error:
                if not self.staging.stage_missing_module(error, package.name):
                    raise
            self._builds.start_again(package.source)
        return Path(str(package.archive))

    def build(self, source: str, directory: str, **_: object) -> str:
        """Answers pip's build hook: puts the wheel into `directory`, and returns its name.

        The wheel is checked like a prebuilt one, because a source may ship prebuilt binaries.
        """
        package = next(package for package in self.packages if package.source == source)
        name, wheel = package.name, Path(shutil.copy(self._wheel_of(package), directory)).name
        is_as_is = (
            canonicalize_name(self._builds.packages[source].builder.name) in self._builds.as_is
        )
        if not is_as_is and (reason := self._why_not_install(name, Path(directory, wheel), False)):
            raise ArchfitError(
                f"{reason}, although it was just built from the source",
                f"see how its makers build its binaries; --as-is {name} installs it all the same",
            )
        return wheel


def _libraries_in(wheel: str) -> list[str]:
    with zipfile.ZipFile(wheel) as archive:
        return [Path(name).name for name in archive.namelist() if ".so" in name]
