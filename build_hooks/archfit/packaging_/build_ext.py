"""The `build_ext` command. archfit builds its own extensions, and the base class any others."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from archfit.packaging_.limited_wheel import matching_wheel_tag
from archfit.packaging_.module_files import (
    custom_suffix,
    remove_builds_of,
    remove_conflicting_builds,
)
from archfit.packaging_.python_packages import LIST_PACKAGES_FIX
from archfit.planning.inputs import Inputs
from archfit.planning.source_files import source_files
from archfit.rendering.record import RECORD_FILE
from archfit.support.errors import ArchfitError, reporting_errors
from archfit.support.files import write_atomically


def _refuse_to_overwrite(records: Iterable[str]) -> None:
    for path in map(Path, records):
        if path.exists() and b"Written by archfit" not in path.read_bytes():
            raise ArchfitError(
                f"{path} was not written by archfit, which needs that name", "rename that file"
            )


def build_ext_for(inputs: Inputs, base: Any) -> type:
    """Returns a subclass of the `build_ext` class `base` that builds archfit's extensions too."""
    config = inputs.project.config
    ours = {extension.name: extension for extension in config.extensions}

    class build_ext(base):  # type: ignore[misc]  # noqa: N801 - setuptools reads the name
        def run(self) -> None:
            from archfit.build import build

            with reporting_errors():
                if config.package and config.package not in (self.distribution.packages or ()):
                    raise ArchfitError(
                        f"the package {config.package} is not among those that setuptools found",
                        f"correct tool.archfit.package, or {LIST_PACKAGES_FIX}",
                    )
                if self.inplace:
                    _refuse_to_overwrite(self._record_mapping().values())
                tagged = matching_wheel_tag(config.extensions, self) if ours else ()
                ours.update({extension.name: extension for extension in tagged})
                named = replace(
                    inputs.project,
                    name=self.distribution.get_name(),
                    config=replace(config, extensions=tagged),
                )
                built = build(replace(inputs, project=named))
            self._binaries = built.binaries
            left_out = set(ours) - set(built.binaries)
            for name in ours if self.inplace else ():
                remove_conflicting_builds(ours[name], file := Path(self.get_ext_fullpath(name)))
                if name in left_out:
                    file.unlink(missing_ok=True)
            for name in ours:  # MANIFEST.in may have copied an editable install's binaries
                remove_builds_of(name, Path(self.build_lib))
            self.extensions[:] = [e for e in self.extensions if e.name not in left_out]
            super().run()
            for paths in self._record_mapping().items():
                for path in paths if self.inplace else paths[:1]:
                    write_atomically(Path(path), built.record.encode())

        def build_extension(self, extension: Any) -> None:
            if extension.name in ours:
                path = Path(self.get_ext_fullpath(extension.name))
                remove_conflicting_builds(ours[extension.name], path)
                write_atomically(path, self._binaries[extension.name], 0o755)
            else:
                super().build_extension(extension)

        def get_ext_filename(self, fullname: str) -> str:
            if fullname in ours and (suffix := custom_suffix(ours[fullname])):
                return str(Path(*fullname.split("."))) + suffix
            return str(super().get_ext_filename(fullname))

        def get_ext_fullpath(self, ext_name: str) -> str:
            """Returns the path of an extension's file, with the suffix chosen for its full name.

            setuptools chooses by the last part of the name, which two extensions may share.
            """
            path = Path(super().get_ext_fullpath(ext_name))
            return str(path.with_name(Path(self.get_ext_filename(ext_name)).name))

        def _record_mapping(self) -> dict[str, str]:
            """Maps the path of `_archfit.py` in the wheel to its path beside the sources."""
            if config.package is None:
                return {}
            sources = self.get_finalized_command("build_py").get_package_dir(config.package)
            in_wheel = Path(self.build_lib, *config.package.split("."), RECORD_FILE)
            return {str(in_wheel): str(Path(sources, RECORD_FILE))}

        def get_outputs(self) -> list[str]:
            return sorted({*super().get_outputs(), *self._record_mapping()})

        def get_output_mapping(self) -> dict[str, str]:
            return {
                **super().get_output_mapping(),
                **(self._record_mapping() if self.inplace else {}),
            }

        def get_source_files(self) -> list[str]:
            return [*super().get_source_files(), *source_files(inputs.project)]

    return build_ext
