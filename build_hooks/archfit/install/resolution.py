"""Judges what pip has resolved, before anything is built or installed."""

import csv
import re
import shutil
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.metadata import Distribution
from pathlib import Path
from typing import Any

from archfit.check.installed import direct_source, is_prebuilt, record_of
from archfit.check.receipts import receipt_of
from archfit.check.verdicts import Judge, is_part_of_torch
from archfit.install.builds import Builds
from archfit.install.node import Node
from archfit.support.console import say
from archfit.support.errors import ArchfitError
from archfit.support.files import digest_file
from archfit.support.secrets import without_secrets

_TO_JUDGE = re.compile(r"\.so(\.\d+)*$|\.dist-info/|(^|/)_archfit\.py$")


@dataclass(frozen=True)
class Resolved:
    name: str
    version: str
    is_named: bool  # by the user, and not as a dependency
    names_its_file: bool | None  # by a path, a URL or a hash
    is_new: bool  # else the installed one stays
    archive: str | None  # the wheel or sdist, once it is downloaded
    source: str | None  # the folder to build from


def places_to_record(node: Node) -> dict[str, list[str]]:
    places = node.pip.options.places or {}
    return {key: [without_secrets(url, node.environ) for url in places[key]] for key in places}


class Resolution:
    def __init__(self, node: Node, builds: Builds, reinstall: bool) -> None:
        self._node, self._builds, self._reinstall = node, builds, reinstall
        self._installed = node.installed()
        self._accepted: set[tuple[str, str | None]] = set()
        self.packages: list[Resolved] = []
        self.refused: dict[str, str] = {}  # why, for what pip has not yet found a replacement
        self.checksums: dict[str, str] = {}  # of the sdists

    def _why_not_keep(self, package: Resolved, judge: Judge) -> str | None:
        node, installed = self._node, self._installed[package.name]
        if self._reinstall:
            return "--reinstall is given"
        record, verdict = record_of(installed, node.user) or {}, judge.verdict_on(installed)
        left_cuda_out = "cuda" in record.get("settings", ()) and record.get("lacks_kernels", True)
        if left_cuda_out and node.asked.value and node.asked.origin != "gpus":
            return "built with cuda=off"
        is_as_is_wheel = package.name in self._builds.as_is and is_prebuilt(installed)
        if is_as_is_wheel or not (verdict and verdict.is_misfit):
            return None
        receipt, rebuild = receipt_of(installed), f"archfit install --rebuild {package.name}"
        came_from_elsewhere = direct_source(installed) or (
            receipt and receipt.places and receipt.places != places_to_record(node)
        )
        if came_from_elsewhere and not (package.names_its_file or node.pip.options.names_places):
            raise ArchfitError(
                f"{package.name} is installed, but {verdict.reason}. It did not come from pip's "
                "usual indexes, where that name may be another package's",
                f"{rebuild} builds it from its own source; --reinstall takes it from those",
            )
        for name, value in receipt.variables.items() if receipt else ():
            if node.environ.get(name) != value:
                say(f"warning: {package.name} was built with another {name}; {rebuild} keeps that")
        return verdict.reason

    def _why_not_install(self, package: Resolved, judge: Judge) -> str | None:
        """A ready wheel is judged as it will be once it is installed."""
        if package.name in self._builds.as_is or not package.archive:
            return None
        folder = self._node.new_folder()
        with zipfile.ZipFile(package.archive) as archive:
            names = list(filter(_TO_JUDGE.search, archive.namelist()))
            archive.extractall(folder, names)
        info = next(folder.glob("*.dist-info"))
        with (info / "RECORD").open("w", newline="") as listing:  # pip does not rely on the wheel's
            csv.writer(listing).writerows([name] for name in names)
        verdict = judge.verdict_on(Distribution.at(info))
        shutil.rmtree(folder)
        return verdict.reason if verdict and verdict.is_misfit else None

    def review(self, packages: list[Mapping[str, Any]]) -> list[str]:
        """Returns the names for which pip must find another file of the same release."""
        self._builds.require_seen(packages)
        self.packages, self.refused = [Resolved(**package) for package in packages], {}
        wheels = [p for p in self.packages if p.archive and not p.source]
        coming = {name for wheel in wheels for name in _libraries_in(wheel)}
        judge = Judge(self._node.machine, self._node.asked_gpus, self._installed, coming)
        for package in self.packages:
            name, key = package.name, (package.name, package.archive)
            if is_part_of_torch(name) or key in self._accepted:
                continue
            if package.is_named and not package.is_new and name in self._installed:
                if reason := self._why_not_keep(package, judge):
                    self.refused[name] = f"{name} is installed, but {reason}"
            elif package in wheels and (reason := self._why_not_install(package, judge)):
                self.refused[name] = f"{Path(str(package.archive)).name} does not fit: {reason}"
            self._accepted.add(key)
        for reason in self.refused.values():
            say(reason)
        if not self.refused:
            self._builds.require_options_used()
            sdists = (p for p in self.packages if p.source)
            self.checksums = {p.name: digest_file(Path(p.archive)) for p in sdists if p.archive}
        return list(self.refused)


def _libraries_in(wheel: Resolved) -> list[str]:
    with zipfile.ZipFile(wheel.archive or "") as archive:
        return [Path(name).name for name in archive.namelist() if ".so" in name]
