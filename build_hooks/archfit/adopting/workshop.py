"""Answers pip's calls to build: picks a builder for each source tree, and keeps its results."""

import shutil
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from importlib.metadata import Distribution
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_name

from archfit.adopting.build_environment import parse_requirement
from archfit.adopting.builder import AsIsBuilder, Builder
from archfit.adopting.fitting_builder import FittingBuilder
from archfit.adopting.node import Node
from archfit.adopting.package import Package, SharedPackage
from archfit.adopting.project_builder import ProjectBuilder
from archfit.adopting.review import cannot_take_over
from archfit.adopting.script_builder import ScriptBuilder
from archfit.adopting.source_tree import SourceTree
from archfit.config.loading import is_project
from archfit.config.settings import FIELDS
from archfit.support.errors import ArchfitError, unknown
from archfit.support.files import digest_of


class _BlamedError(ArchfitError):
    """It names its package already."""


@contextmanager
def _blaming(name: str) -> Iterator[None]:
    try:
        yield
    except _BlamedError:
        raise
    except ArchfitError as error:
        raise _BlamedError(f"cannot build {name}: {error.problem}", error.fix) from error


class Workshop:
    def __init__(
        self,
        node: Node,
        options: Mapping[str, str],
        as_is: Iterable[str],
        output: Path | None,
        dry_run: bool,
    ) -> None:
        """`options` are for the archfit projects that declare them."""
        self._node, self._options, self._dry_run = node, options, dry_run
        self._as_is = set(map(canonicalize_name, as_is))
        settings = node.settings
        own = (
            settings.wheel_store,
            settings.build_dir,
            node.machine.cache_dir,
            node.scratch,
            output,
        )
        self._own_folders = list(filter(None, own))
        self._by_source: dict[str, Package] = {}
        self._by_content: dict[str, Package] = {}  # a second run of pip unpacks to a new place
        self.hooks = {"metadata": self._metadata, "wheel": self._wheel}
        self.seen: set[str] = set()  # the canonical names of what was to fit this machine

    def _builder_for(self, tree: SourceTree, editable: bool, config: Mapping[str, Any]) -> Builder:
        job = (tree, self._node, editable, config)
        if canonicalize_name(tree.name) in self._as_is:
            return AsIsBuilder(*job)
        if is_project(tree.root):
            return ProjectBuilder(*job, self._options)
        system = tree.build_system
        required = {canonicalize_name(parse_requirement(text).name) for text in system.requires}
        is_setuptools = system.build_backend.startswith("setuptools.") or bool(
            system.backend_path and tree.setup_script  # such a backend wraps setuptools' own
        )
        uses_torch = "torch" in required or tree.script_uses_torch
        if is_setuptools and "scikit-build" not in required:
            if uses_torch or (tree.setup_script and tree.cmake_uses_torch_or_cuda):
                return ScriptBuilder(*job)
        elif tree.may_compile and (
            uses_torch or tree.has_cuda_sources or tree.cmake_uses_torch_or_cuda
        ):
            tool = "CMake, through scikit-build" if is_setuptools else system.build_backend
            raise cannot_take_over(f"it is built by {tool}, not by torch's builder")
        return AsIsBuilder(*job) if uses_torch else Builder(*job)

    def _package_for(self, builder: Builder) -> Package:
        if builder.editable or not isinstance(builder, FittingBuilder):
            return Package(builder)
        digest, store = builder.original.digest(self._node.environ), self._node.settings.wheel_store
        key = digest_of(digest, builder.config)
        if key not in self._by_content:
            package = SharedPackage(builder, store, digest) if store else Package(builder)
            self._by_content[key] = package
            if isinstance(package, SharedPackage) and self._dry_run:
                package.take_from_store()
            elif isinstance(package, SharedPackage):
                package.find_or_claim(before_waiting=self._build_claimed)
        return self._by_content[key]

    def _claimed(self) -> list[SharedPackage]:
        shared = (p for p in self._by_content.values() if isinstance(p, SharedPackage))
        return [package for package in shared if package.claim.is_held]

    def _build_claimed(self) -> None:
        """Two nodes that each held what the other waits for would wait for ever."""
        for package in self._claimed():
            self._built(package)

    def release_claims(self) -> None:
        for package in self._claimed():
            package.claim.release()

    def _built(self, package: Package) -> Path:
        with _blaming(package.builder.name):
            return package.wheel()

    def _metadata(
        self, source: str, directory: str, editable: bool, config: Mapping[str, Any]
    ) -> str:
        _end_pips_line()
        tree = SourceTree(Path(source), self._own_folders)
        with _blaming(tree.name):
            package = self._package_for(self._builder_for(tree, editable, config))
            self._by_source[source], folder = package, package.metadata(Path(directory))
        if package.builder.sees_torch:
            self.seen.add(canonicalize_name(Distribution.at(Path(directory, folder)).name))
        return folder

    def _wheel(self, source: str, directory: str, editable: bool, config: Mapping[str, Any]) -> str:
        _end_pips_line()
        for key in self.unused_options():
            raise unknown("setting", key, FIELDS)
        wheel = self._built(self._by_source[source])
        shutil.copy(wheel, directory)
        return wheel.name

    def unused_options(self) -> list[str]:
        builders = (package.builder for package in self._by_source.values())
        taken = {key for b in builders if isinstance(b, ProjectBuilder) for key in b.options}
        return sorted(self._options.keys() - taken)


def _end_pips_line() -> None:
    """In a terminal, pip's spinner leaves it open."""
    if sys.stdout.isatty():
        print(flush=True)
