"""Answers pip's calls to build backends: picks a builder for each source, and keeps the results."""

import contextlib
import functools
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_name

from archfit.config.settings import FIELDS
from archfit.install.builders.choice import builder_for
from archfit.install.builders.plain import Builder
from archfit.install.builders.project import ProjectBuilder
from archfit.install.changes import Changes, changes_for
from archfit.install.from_store import CLAIM_SUFFIX, can_build, nodes_to_try
from archfit.install.node import MissingModuleError, Node
from archfit.install.origins import Origins
from archfit.install.package import Package
from archfit.install.patching import apply_patch
from archfit.install.source_tree import SourceTree
from archfit.install.uv_sources import Checkout, UvProject
from archfit.store.claim import Claim
from archfit.store.entries import PackageFolder
from archfit.support.activity import ACTIVITY, BUILDING, BUILT, QUEUED, READING
from archfit.support.console import say
from archfit.support.errors import ArchfitError, unknown


class PackageBuildError(ArchfitError):
    """Wraps an error with the name of the package whose build raised it."""

    def __init__(self, name: str, cause: ArchfitError) -> None:
        super().__init__(f"cannot build {name}: {cause.problem}", cause.fix)
        self.name = name
        self.missing_module = cause.module if isinstance(cause, MissingModuleError) else None


@contextlib.contextmanager
def naming_package(name: str) -> Iterator[None]:
    """Adds the package's name to any error that does not have one yet."""
    try:
        yield
    except PackageBuildError:
        raise
    except ArchfitError as error:
        raise PackageBuildError(name, error) from error


@dataclass(frozen=True)
class _MetadataCall:
    """Holds the arguments with which pip asked for a source's metadata."""

    tree: SourceTree
    editable: bool
    config: Mapping[str, Any]


class Builds:
    def __init__(
        self,
        node: Node,
        options: Mapping[str, str],
        as_is: Iterable[str] = (),
        changes: Mapping[str, Changes] | None = None,
        uses_sources: bool = True,
    ) -> None:
        """`options` go to the archfit projects that declare them."""
        # `Staging` replaces `node` with one that sees the staged packages.
        self.node, self._options = node, options
        self.as_is, self.changes = set(map(canonicalize_name, as_is)), changes or {}
        self.packages: dict[str, Package] = {}  # by the folder of the source
        self.aliases: dict[str, set[str]] = {}  # all the names of a source, by its metadata's name
        # The builds of these packages see the user's packages, whatever their builder.
        self.seeing_user_packages: set[str] = set()
        self._origins = Origins(node.pip, uses_sources)
        self._calls: dict[str, _MetadataCall] = {}
        self._claims: dict[str, Claim] = {}
        self._preparing: list[str] = []
        node.pip.fetch_topics = {
            "metadata": self.metadata,
            "resolved": self.require_seen,
            "wheel": self.wheel,
        }

    def changes_of(self, name: str) -> Changes:
        return changes_for([name, *self.aliases.get(name, ())], self.changes)

    def nodes_to_try(self, key: str, node: Node, name: str) -> Iterator[Node]:
        """Returns the variants of `node` to try a build on, which `from_store.py` chooses.

        A node that can compile also claims the package in the store, so that those that cannot will
        wait for it. `release_claim(key)` ends that claim.
        """
        if not node.settings.wheel_store:
            return iter([node])
        folder = PackageFolder(node.settings.wheel_store, name)
        if can_build(node) and not node.pip.options.dry_run:
            self.release_claim(key)
            claim = self._claims[key] = folder.claim(f"{uuid.uuid4().hex}{CLAIM_SUFFIX}")
            # If the store cannot be written, adding the build will fail too, and report why.
            with contextlib.suppress(OSError):
                claim.try_to_take()
        return nodes_to_try(node, name, folder)

    def release_claim(self, key: str) -> None:
        if claim := self._claims.pop(key, None):
            claim.release()

    def _patched(self, call: _MetadataCall, changes: Changes) -> SourceTree:
        if not changes.patches:
            return call.tree
        if call.editable:
            raise ArchfitError(
                "--patch works on a copy, and -e builds in your own folder",
                "install it without -e, or apply the patch there yourself with git apply",
            )
        folder = self.node.new_folder()
        root = call.tree.copy_under(folder / "source").root
        for patch in changes.patches:
            apply_patch(patch, root, folder, self.node.environ)
        return SourceTree(root, ())

    def _package(self, source: str, changes: Changes) -> Package:
        call, name = self._calls[source], self._calls[source].tree.name
        if changes:
            say(f"{name}: building with {changes}")
        tree = self._patched(call, changes)
        node = self.node.with_variables(changes.variables) if changes.variables else self.node
        # The paths in an sdist's [tool.uv.sources] would lead nowhere.
        if not (tree.root / "PKG-INFO").exists():
            project, system = UvProject(call.tree.root, tree.pyproject), tree.build_system
            requires = self._origins.for_building(name, project, system.requires)
            tree.build_system = replace(system, requires=tuple(requires))
        kind = builder_for(tree, node, is_as_is=canonicalize_name(name) in self.as_is)
        make: Callable[..., Builder] = kind
        if kind is ProjectBuilder:
            make = functools.partial(ProjectBuilder, options=self._options)

        def builder_on(candidate: Node) -> Builder:
            builder = make(tree, candidate, call.editable, call.config)
            builder.sees_torch |= name in self.seeing_user_packages
            return builder

        nodes = self.nodes_to_try(source, node, name) if kind.is_machine_specific else [node]
        return Package(map(builder_on, nodes))

    def _describe(self, source: str, changes: Changes) -> tuple[Package, Path]:
        """Prepares a source's metadata. Returns the package and its .dist-info folder."""
        package, directory = self._package(source, changes), self.node.new_folder()
        return package, directory / package.metadata(directory)

    def _describe_by_guess(self, source: str, names: set[str]) -> tuple[Package, Path] | None:
        """Retries `_describe` with the changes for each name that the source's build files contain.

        A script may need its --patch or --env before it can run far enough to tell its name.
        Returns None if no guess turns out to be the package's name.
        """
        taken = names.union(*self.aliases.values())
        for guess in filter(self._calls[source].tree.may_be_named, self.changes.keys() - taken):
            try:
                package, info = self._describe(source, changes_for({*names, guess}, self.changes))
            except MissingModuleError:
                raise
            except ArchfitError as error:
                say(f"it also fails with the --patch and --env of {guess}: {error.problem}")
            else:
                if canonicalize_name(package.name) == guess:
                    return package, info
        return None

    def _describe_with_changes(self, source: str, names: set[str]) -> tuple[Package, Path]:
        """Runs `_describe`, and repeats it if the package's real name selects other changes."""
        applied = changes_for(names, self.changes)
        try:
            package, info = self._describe(source, applied)
        except ArchfitError as error:
            if guessed := self._describe_by_guess(source, names):
                return guessed
            if self.changes and not applied and not isinstance(error, MissingModuleError):
                name = self._calls[source].tree.name
                say(f"no --patch or --env was applied to {name}; to apply one, name it {name}")
            raise
        wanted = changes_for({*names, package.name}, self.changes)
        return (package, info) if wanted == applied else self._describe(source, wanted)

    def metadata(
        self,
        source: str,
        directory: str,
        editable: bool,
        config: Mapping[str, Any],
        known_as: str | None = None,
    ) -> str:
        """Answers pip's metadata hook: writes a .dist-info into `directory`, and returns its name.

        In a rebuild, `known_as` is the name that the package is installed under.
        """
        node, settings = self.node, self.node.settings
        own = (settings.wheel_store, settings.build_dir, node.machine.cache_dir, node.scratch)
        tree = SourceTree(Path(source), list(filter(None, own)))
        if tree.name in self._preparing:
            raise ArchfitError(
                f"building {tree.name} needs {tree.name} itself, through {self._preparing[-1]}",
                "let pip use a wheel of one of them",
            )
        self._calls[source] = _MetadataCall(tree, editable, config)
        names = {str(canonicalize_name(n)) for n in (tree.name, tree.root.name, known_as) if n}
        self._preparing.append(tree.name)
        try:
            with (
                naming_package(tree.name),
                ACTIVITY.working_on(tree.name, READING, QUEUED),
            ):
                package, info = self._describe_with_changes(source, names)
        except PackageBuildError:
            self.release_claim(source)
            raise
        finally:
            self._preparing.pop()
        self.packages[source], name = package, canonicalize_name(package.name)
        self.aliases[name] = {*names, name}
        shutil.copytree(info, Path(directory, info.name), dirs_exist_ok=True)
        return info.name

    def start_again(self, source: str) -> None:
        """Gives the source a new builder, which sees the packages that were staged since."""
        self.seeing_user_packages.add(name := self._calls[source].tree.name)
        with naming_package(name):
            changes = self.changes_of(canonicalize_name(self.packages[source].name))
            self.packages[source] = self._describe(source, changes)[0]

    def sources(
        self, source: str, clone: list[str] | None, needs: list[str], extras: list[str]
    ) -> dict[str, tuple[str, bool]]:
        """Looks up a project's dependencies in its `[tool.uv.sources]`.

        Returns the URL of each that has one, and whether it is editable.
        """
        self.require_seen([{"name": source, "source": source}])
        package = self.packages[source]
        checkout = Checkout(Path(clone[0]).resolve(), clone[1]) if clone else None
        project = UvProject(Path(source), package.builder.original.pyproject, checkout)
        found = {name: self._origins.find(package.name, project, name, extras) for name in needs}
        return {name: (o.url, o.editable) for name, o in found.items() if o and o.url}

    def wheel_of(self, source: str) -> Path:
        package = self.packages[source]
        name = package.builder.name
        with naming_package(name), ACTIVITY.working_on(name, BUILDING, BUILT):
            wheel = package.wheel
        self.release_claim(source)
        return wheel

    def wheel(self, source: str, directory: str, **_: object) -> str:
        return Path(shutil.copy(self.wheel_of(source), directory)).name

    def require_seen(self, packages: Iterable[Mapping[str, Any]]) -> None:
        """Raises if pip has prepared any of these sources without asking archfit.

        That means that this pip calls backends in an unknown way, and would build without archfit.
        """
        for package in packages:
            if package["source"] and package["source"] not in self.packages:
                raise ArchfitError(
                    f"this pip prepared {package['name']} without asking archfit",
                    "upgrade archfit, or install pip 23 to 26 beside it",
                )

    def require_nothing_missing(self) -> None:
        """Raises one error that lists all that a dry run found missing, in every package."""
        lines = dict.fromkeys(
            f"{package.builder.name}: {need.problem}" + (f" ({need.fix})" if need.fix else "")
            for package in self.packages.values()
            for need in package.builder.missing
        )
        if lines:
            raise ArchfitError(
                "\n  ".join(["the builds would fail:", *lines]), "supply what is missing"
            )

    def require_options_used(self) -> None:
        """Raises for a -C key that no package took, or only warns if nothing was built.

        setuptools silently drops unknown keys. Any other backend is assumed to know all its keys.
        """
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
        for claim in self._claims.values():
            claim.release()
