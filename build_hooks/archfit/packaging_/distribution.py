"""Attaches archfit to a setuptools distribution."""

import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import setuptools

from archfit.config.declarations import Extension
from archfit.config.loading import LEFTOVER_FIX, require_installable
from archfit.config.settings import Given
from archfit.config.setup_script import intercepted, is_intercepted, original_setup
from archfit.packaging_.build_ext import build_ext_for
from archfit.packaging_.dependencies import add_requirements
from archfit.packaging_.hand_over import own_builder, unsupported_platform
from archfit.packaging_.limited_wheel import bdist_wheel_for
from archfit.packaging_.module_files import is_build_of
from archfit.packaging_.python_packages import discover
from archfit.planning.choose_torch import choose_torch
from archfit.planning.inputs import Inputs, gather_inputs
from archfit.planning.requirements import local_label, runtime_dependencies
from archfit.probes.environments import would_install_another_torch
from archfit.rendering.record import RECORD_FILE
from archfit.support.console import say
from archfit.support.errors import ArchfitError, reporting_errors
from archfit.support.files import write_atomically
from archfit.support.versions import parse_version

_MAKING_A_WHEEL = {"bdist_wheel", "editable_wheel"}


def setup(**arguments: Any) -> Any:
    """Replaces `setuptools.setup` in a setup.py, even one run directly or by another backend."""
    if is_intercepted():
        return setuptools.setup(**arguments)
    with reporting_errors():
        builder = own_builder(Path.cwd(), {})
        if builder and builder.script != "setup.py":
            raise unsupported_platform(
                builder.platform, f"install it with pip, or run {builder.script}"
            )
        with builder.activated() if builder else archfit_attached({}, for_wheel=True):
            return setuptools.setup(**arguments)


@contextmanager
def archfit_attached(given: Given, for_wheel: bool) -> Iterator[None]:
    """In this block, `setuptools.setup` builds the current directory's project with archfit."""
    inputs = gather_inputs(Path.cwd(), given)
    require_installable(inputs.project.root)
    # Each build gets a new directory, or files from another build would end up in the wheel.
    with tempfile.TemporaryDirectory(prefix="archfit-") as own_folder:

        def setup_with_archfit(**arguments: Any) -> Any:
            arguments = _with_archfit(inputs, arguments, for_wheel)
            options = arguments["options"] = dict(arguments.get("options", {}))
            options["build"] = {"build_base": own_folder, **options.get("build", {})}
            if _MAKING_A_WHEEL.intersection(arguments.get("script_args", sys.argv)):
                _copy_file_lists(inputs.project.root, Path(own_folder))
                options["egg_info"] = {"egg_base": own_folder, **options.get("egg_info", {})}
            return original_setup(**arguments)

        with intercepted(setup_with_archfit):
            yield


def _copy_file_lists(root: Path, egg_base: Path) -> None:
    """Copies an unpacked sdist's SOURCES.txt, which tells setuptools what data files to install."""
    if (root / "PKG-INFO").is_file():
        for listing in (
            *root.glob("*.egg-info/SOURCES.txt"),
            *root.glob("*/*.egg-info/SOURCES.txt"),
        ):
            write_atomically(egg_base / listing.parent.name / listing.name, listing.read_bytes())


def _sdist_without_builds(base: Any, extensions: Sequence[Extension]) -> type:
    """Returns an `sdist` command that omits an editable install's binaries and `_archfit.py`."""

    def is_built(file: Path) -> bool:
        return file.name == RECORD_FILE or any(is_build_of(e.name, file) for e in extensions)

    class sdist(base):  # type: ignore[misc]  # noqa: N801 - setuptools reads the name
        def make_release_tree(self, base_dir: str, files: list[str]) -> None:
            super().make_release_tree(base_dir, [f for f in files if not is_built(Path(f))])

    return sdist


def _would_duplicate_torch(inputs: Inputs) -> bool:
    """Returns whether requiring torch would install a second copy, and tells the user if so."""
    environment = inputs.machine.environment
    if is_unseen := would_install_another_torch(inputs.machine.installer, environment):
        say(
            f"the installer does not see the torch in {environment.torch}, so the wheel does not "
            "require torch; the import checks it instead"
        )
    return is_unseen


def _with_archfit(inputs: Inputs, arguments: dict[str, Any], for_wheel: bool) -> dict[str, Any]:
    """Returns the arguments of `setup()`, plus archfit's commands, extensions and metadata."""
    project, label = inputs.project, inputs.settings.local_version if for_wheel else None
    torch = None
    if for_wheel and (project.dynamic_dependencies or label):
        torch = choose_torch(inputs).value
    names_torch = not (torch and project.dynamic_dependencies and _would_duplicate_torch(inputs))
    base: Any = arguments.get("distclass", setuptools.Distribution)

    class Distribution(base):  # type: ignore[misc]
        def parse_config_files(self, *args: Any, **kwargs: Any) -> None:
            super().parse_config_files(*args, **kwargs)
            self.cmdclass["build_ext"] = build_ext_for(inputs, self.get_command_class("build_ext"))
            extensions = project.config.extensions
            self.cmdclass["sdist"] = _sdist_without_builds(
                self.get_command_class("sdist"), extensions
            )
            if extensions:
                bdist_wheel = self.get_command_class("bdist_wheel")
                self.cmdclass["bdist_wheel"] = bdist_wheel_for(extensions, bdist_wheel)
            if project.dynamic_dependencies:
                add_requirements(self, runtime_dependencies(project, torch, names_torch))
            if label and (text := local_label(label, torch, project.config.torch_stable_abi)):
                separator = "." if "+" in self.metadata.version else "+"
                self.metadata.version = str(parse_version(self.metadata.version + separator + text))

    others = [m for m in arguments.get("ext_modules") or () if not isinstance(m, Extension)]
    if twice := {m.name for m in others} & {e.name for e in project.config.extensions}:
        raise ArchfitError(f"both setup.py and pyproject.toml declare {min(twice)}", LEFTOVER_FIX)
    # Placeholders tell setuptools that the wheel is binary, and where each module goes.
    ours = [setuptools.Extension(extension.name, []) for extension in project.config.extensions]
    added = {"distclass": Distribution, "ext_modules": [*others, *ours]}
    if project.dynamic_dependencies and "install_requires" not in arguments:
        added["install_requires"] = []  # tells setuptools that the dynamic field has a source
    if not {"packages", "py_modules", "package_dir"} & set(arguments):
        added |= discover(project)
    return {**arguments, **added}
