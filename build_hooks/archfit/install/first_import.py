"""Compiles during the install what a package would compile at its first import."""

import functools
from dataclasses import replace
from pathlib import Path

from packaging.utils import canonicalize_name

from archfit.check.first_import import JitUse, jit_use_of_wheel
from archfit.check.installed import distributions_in, requirements_of
from archfit.install.builders.jit import JitBuilder, unpacked
from archfit.install.builds import Builds, PackageBuildError, naming_package
from archfit.install.from_store import can_build
from archfit.install.package import Package
from archfit.install.resolved import ResolvedPackage
from archfit.install.staging import Staging
from archfit.support.activity import ACTIVITY, BUILDING, BUILT
from archfit.support.console import say
from archfit.support.errors import ArchfitError


class FirstImports:
    def __init__(self, builds: Builds, staging: Staging) -> None:
        self._builds, self._staging = builds, staging
        self._jit_use_of = functools.cache(self._inspect)
        self._with_binaries: dict[Path, Path] = {}
        # These packages seemed to compile at import, but did not when they were imported.
        self.compiled_nothing: set[str] = set()

    def _inspect(self, name: str, wheel: Path) -> JitUse:
        builds = self._builds
        if builds.as_is & {name, *builds.aliases.get(name, ())}:
            return JitUse()
        found = jit_use_of_wheel(
            wheel, {**builds.node.environ, **builds.changes_of(name).variables}
        )
        if found.at_first_call:
            say(
                f"{name} has code that compiles only when it is first called, which archfit "
                "cannot do ahead: a node that calls it needs a compiler, ninja and maybe a toolkit"
            )
        return found

    def prefers_sdist(self, package: ResolvedPackage) -> bool:
        """Returns whether to take the sdist in place of a wheel that compiles at import.

        Such an sdist often compiles ahead of time. If not, `with_binaries` handles its wheel.
        """
        if not (package.ready_wheel and package.has_sdist and self._staging.will_have("torch")):
            return False
        if modules := self._jit_use_of(package.name, Path(package.ready_wheel)).at_import:
            say(f"{package.name}: its wheel compiles as {modules[0]} is imported; taking its sdist")
        return bool(modules)

    def with_binaries(self, package: ResolvedPackage, wheel: Path) -> Path:
        """Returns a copy of the wheel with what its imports compile, or else the wheel itself."""
        if wheel in self._with_binaries:
            return self._with_binaries[wheel]
        # This ends the recursion if its dependencies depend on it in turn.
        self._with_binaries[wheel] = wheel
        name, modules = package.name, self._jit_use_of(package.name, wheel).at_import
        pip_options = self._builds.node.pip.options
        if modules and not self._staging.will_have("torch"):
            say(
                f"warning: {name} will compile at its first import; "
                "add torch to this command to compile it now"
            )
        # With --only-binary, the package's code must not run during the install.
        elif modules and {name, ":all:"} & {*pip_options.only_binary}:
            say(
                f"warning: {name} will compile at its first import, "
                "because --only-binary forbids compiling it now"
            )
        elif modules and pip_options.dry_run:
            say(f"{name}: would compile what {', '.join(modules)} asks for as it is imported")
        elif modules:
            say(f"{name}: compiling what {', '.join(modules)} asks for as it is imported")
            self._staging.stage(self._staging.with_dependencies(package.needs, name), name)
            self._with_binaries[wheel] = self._compile_or_explain(package, wheel)
        return self._with_binaries[wheel]

    def _compile_or_explain(self, package: ResolvedPackage, wheel: Path) -> Path:
        """Runs `_compile`, and retries while a missing module can be supplied.

        Modules come first from the command's other packages, and then from the wheel's declared
        dependencies, which pip does not resolve under --no-deps. If the compile still fails, that
        is an error for a package that the user named, on a node that can build. Otherwise it warns,
        and returns the wheel unchanged.
        """
        with_declared = False
        while True:
            try:
                with (
                    naming_package(package.name),
                    ACTIVITY.working_on(package.name, BUILDING, BUILT),
                ):
                    return self._compile(package.name, wheel, with_declared)
            except PackageBuildError as error:
                if self._staging.stage_missing_module(error, package.name):
                    continue
                if error.missing_module and not with_declared:
                    with_declared = True
                    continue
                if package.is_named and can_build(self._builds.node):
                    as_is = f"or --as-is {package.name} leaves the compiling to its first import"
                    raise ArchfitError(error.problem, f"{error.fix}; {as_is}") from error
                say(f"warning: {package.name} is installed UNCOMPILED, as pip would: {error}")
                return wheel  # The packages that depend on it may never import those modules.
            finally:
                self._builds.release_claim(str(wheel))

    def _compile(self, name: str, wheel: Path, with_declared: bool) -> Path:
        builds, variables = self._builds, self._builds.changes_of(name).variables
        node = builds.node.with_variables(variables) if variables else builds.node
        tree, modules = (
            unpacked(wheel, name, node.new_folder()),
            self._jit_use_of(name, wheel).at_import,
        )
        if with_declared:
            needs = (
                r for each in distributions_in(tree.root).values() for r in requirements_of(each)
            )
            declared = [str(r) for r in needs if canonicalize_name(r.name) != "torch"]
            tree.build_system = replace(tree.build_system, requires=tuple(declared))
        candidates = builds.nodes_to_try(str(wheel), node, name)
        package = Package(JitBuilder(tree, candidate, wheel, modules) for candidate in candidates)
        built, builder, pip_options = package.wheel, package.builder, node.pip.options
        assert isinstance(builder, JitBuilder), "it was given no other kind"
        if not builder.has_binaries:
            say(f"{name}: importing it compiled nothing, so no binaries are added")
            self.compiled_nothing |= (
                {name} if builder.plan.cuda or not tree.has_cuda_sources else set()
            )
        elif pip_options.target_dir:
            say(f"warning: in a --target, {name} finds its binaries only after site.addsitedir")
        return built
