"""Answers pip's calls to build: picks a builder for each source tree, and keeps its results."""

import contextlib
import functools
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_name

from archfit.config.settings import FIELDS
from archfit.install.builders.choice import builder_for
from archfit.install.builders.plain import Builder
from archfit.install.builders.project import ProjectBuilder
from archfit.install.from_store import AT_WORK, can_build, ways_to_build
from archfit.install.node import Node
from archfit.install.package import Package
from archfit.install.source_tree import SourceTree
from archfit.store.claim import Claim
from archfit.store.entries import PackageFolder
from archfit.support.console import say
from archfit.support.errors import ArchfitError, unknown


class _BlamedError(ArchfitError):
    """It names its package already."""


@contextlib.contextmanager
def _blaming(name: str) -> Iterator[None]:
    try:
        yield
    except _BlamedError:
        raise
    except ArchfitError as error:
        raise _BlamedError(f"cannot build {name}: {error.problem}", error.fix) from error


class Builds:
    def __init__(self, node: Node, options: Mapping[str, str], as_is: Iterable[str] = ()) -> None:
        """`options` are for the archfit projects that declare them."""
        self._node, self._options = node, options
        self.as_is = set(map(canonicalize_name, as_is))
        self.packages: dict[str, Package] = {}  # by the folder of the source
        self._at_work: dict[str, Claim] = {}
        self._preparing: list[str] = []
        node.pip.for_fetches = {
            "metadata": self.metadata,
            "resolved": self.require_seen,
            "wheel": self.wheel,
        }

    def _ways_to_build(self, tree: SourceTree, kind: type[Builder]) -> Iterator[Node]:
        node = self._node
        if not (node.settings.wheel_store and kind.fits_the_machine):
            return iter([node])
        folder = PackageFolder(node.settings.wheel_store, tree.name)
        if can_build(node) and not node.pip.options.dry_run:
            claim = self._at_work[str(tree.root)] = folder.claim(f"{uuid.uuid4().hex}{AT_WORK}")
            with contextlib.suppress(OSError):  # adding the build will fail too, and say why
                claim.try_to_take()
        return ways_to_build(node, tree.name, folder)

    def metadata(
        self, source: str, directory: str, editable: bool, config: Mapping[str, Any]
    ) -> str:
        node, settings = self._node, self._node.settings
        own = (settings.wheel_store, settings.build_dir, node.machine.cache_dir, node.scratch)
        tree = SourceTree(Path(source), list(filter(None, own)))
        if tree.name in self._preparing:
            raise ArchfitError(
                f"building {tree.name} needs {tree.name} itself, through {self._preparing[-1]}",
                "let pip use a wheel of one of them",
            )
        self._preparing.append(tree.name)
        with _blaming(tree.name):
            kind = builder_for(tree, is_as_is=canonicalize_name(tree.name) in self.as_is)
            make: Callable[..., Builder] = kind
            if kind is ProjectBuilder:
                make = functools.partial(ProjectBuilder, options=self._options)
            nodes = self._ways_to_build(tree, kind)
            package = Package(make(tree, way, editable, config) for way in nodes)
            self.packages[source], folder = package, package.metadata(Path(directory))
        self._preparing.pop()
        return folder

    def wheel(self, source: str, directory: str, **_: object) -> str:
        package = self.packages[source]
        with _blaming(package.builder.name):
            shutil.copy(package.wheel, directory)
        if source in self._at_work:
            self._at_work[source].release()
        return package.wheel.name

    def require_seen(self, packages: Iterable[Mapping[str, Any]]) -> None:
        """A pip that calls backends in another way would build each package as it always has."""
        for package in packages:
            if package["source"] and package["source"] not in self.packages:
                raise ArchfitError(
                    f"this pip prepared {package['name']} without asking archfit",
                    "upgrade archfit, or install pip 23 to 26 beside it",
                )

    def require_options_used(self) -> None:
        """setuptools drops the keys that it does not know. Another backend may know any."""
        taken: set[str] = set()
        for builder in (package.builder for package in self.packages.values()):
            if isinstance(builder, ProjectBuilder):
                taken.update(builder.options)
            elif not builder.original.build_system.build_backend.startswith("setuptools."):
                taken.update(builder.config)
        for key in sorted(self._options.keys() - taken):
            if self.packages:
                raise unknown("setting", key, FIELDS)
            say(f"warning: -C {key} had no effect: nothing that was built has that option")

    def close(self) -> None:
        for claim in self._at_work.values():
            claim.release()
