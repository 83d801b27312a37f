"""Judges what pip has resolved, and what was built of it, before anything is installed."""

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
    """pip's configuration will supply the logins that it supplies now."""
    pip_options, invented = node.pip.options, dict[str, str]()
    return {
        key: [
            without_secrets(url, node.environ, url in pip_options.configured, invented)
            for url in urls
        ]
        for key, urls in _places_of(node, package).items()
    }


def places_digest(node: Node, package: ResolvedPackage) -> str:
    """The same whoever logs in."""
    places = package.own_places or node.pip.options.places or {}
    urls = (url for each in places.values() for url in each)
    return digest_bytes(ascii(sorted({re.sub(r"//[^/]*@", "//", url) for url in urls})).encode())


class Resolution:
    def __init__(self, node: Node, builds: Builds, reinstall: bool) -> None:
        self._node, self._builds, self._reinstall = node, builds, reinstall
        self._installed = node.installed()
        self._reviewed: set[tuple[str, str | None]] = set()
        self.packages: list[ResolvedPackage] = []
        self.unfit_wheels: dict[str, str] = {}  # why, until pip has found a replacement
        self.checksums: dict[str, str] = {}  # of the sdists
        self.staging = Staging(builds, self._wheel_of)
        self.first_imports = FirstImports(builds, self.staging)

    def _why_not_keep(self, package: ResolvedPackage) -> str | None:
        node, installed = self._node, self._installed[package.name]
        record, verdict = record_of(installed, node.user) or {}, self._checker.verdict_on(installed)
        left_cuda_out = "cuda" in record.get("settings", ()) and record.get("lacks_kernels", True)
        if left_cuda_out and node.asked_targets.value and node.asked_targets.origin != "gpus":
            return "built with cuda=off"
        is_ready = is_prebuilt(installed) or bool(verdict and verdict.is_uncompiled)
        is_as_is_wheel = package.name in self._builds.as_is and is_ready
        return verdict.reason if verdict and verdict.is_misfit and not is_as_is_wheel else None

    def _require_same_origin(self, package: ResolvedPackage, reason: str) -> None:
        """pip would keep what is installed, so archfit must not swap it for a stranger's."""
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
                f"{own}--reinstall takes it from them",
            )
        if receipt:
            others = [
                f"another {n}" for n, v in receipt.variables.items() if node.environ.get(n) != v
            ]
            others += [n for n in receipt.secret_variables if n not in node.environ]
            others += [f"-C {key}" for key in (*receipt.config, *receipt.secret_config)]
            for other in others:
                say(f"warning: {name} was built with {other}; {rebuild} keeps that")

    def _why_not_install(self, name: str, wheel: str | Path, is_ready: bool) -> str | None:
        """A wheel is judged as it will be once it is installed."""
        if name in self._builds.as_is or self._checker.is_part_of_torch(name):
            return None
        folder = self._node.new_folder()
        with zipfile.ZipFile(wheel) as archive:
            names = list(filter(_FILES_TO_CHECK.search, archive.namelist()))
            archive.extractall(folder, names)
        info = next(folder.glob("*.dist-info"))
        with (info / "RECORD").open("w", newline="") as listing:  # pip does not rely on the wheel's
            csv.writer(listing).writerows([name] for name in names)
        unpacked = Distribution.at(info)
        # What archfit has just compiled was judged as it was built.
        is_checked = not is_ready and record_of(unpacked, self._node.user)
        verdict = None if is_checked else self._checker.verdict_on(unpacked)
        shutil.rmtree(folder)
        is_misfit = verdict and verdict.is_misfit
        return (
            f"{Path(wheel).name} does not fit: {verdict.reason}" if verdict and is_misfit else None
        )

    def _lacks_changes(self, package: ResolvedPackage) -> bool:
        """Only a build from the source can take a patch or a variable."""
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
        """Returns the names for which pip must find another file of the same release."""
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
        """pip has its result. Returns the wheels to install in place of those that it fetched."""
        builds, new = self._builds, [package for package in self.packages if package.is_new]
        builds.require_nothing_missing()
        wanted = {builds.packages[package.source].builder.name for package in new if package.source}
        # pip may have read sources that it then did without.
        ACTIVITY.packages = {
            n: s for n, s in ACTIVITY.packages.items() if n in wanted or s == BUILT
        }
        if not self.staging.deferred:  # a dry run has not seen those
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
        wheel = self._built_or_ready(package)
        is_of_torch = self._checker.is_part_of_torch(package.name)
        return wheel if is_of_torch else self.first_imports.with_binaries(package, wheel)

    def _built_or_ready(self, package: ResolvedPackage) -> Path:
        """A script may import a module only once it builds."""
        while package.source:
            try:
                return self._builds.wheel_of(package.source)
            except PackageBuildError as error:
                if not self.staging.stage_missing_module(error, package.name):
                    raise
            self._builds.start_again(package.source)
        return Path(str(package.archive))

    def build(self, source: str, directory: str, **_: object) -> str:
        """A source may hold ready binaries too."""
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
