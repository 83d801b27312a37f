"""The PEP 517 and PEP 660 build backend. It wraps setuptools' backend and reads `-C` settings.

Windows and macOS import this module too, so Linux-only code is imported only once a build starts.
"""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from setuptools import build_meta

from archfit.config.loading import LEFTOVER_FIX, read_table
from archfit.packaging_.distribution import archfit_attached
from archfit.packaging_.hand_over import OwnBuilder, own_builder
from archfit.packaging_.wheel_file import normalize_wheel
from archfit.planning.inputs import active_settings, gather_inputs
from archfit.planning.requirements import build_requirements, require_label_to_fit_sdist
from archfit.planning.submodules import require_submodules
from archfit.support.errors import ArchfitError, reporting_errors
from archfit.support.setuptools_internals import backend_running

ConfigSettings = Mapping[str, Any] | None

_SETUPTOOLS_KEYS = (
    "--global-option",
    "--build-option",
    "editable-mode",
    "editable_mode",
    "verbose",
    "quiet",
)
# When the script is missing, setuptools calls `setup()` itself. This name makes it skip setup.py.
_NO_SCRIPT = "no-such-setup.py"


def _archfit_settings(config_settings: ConfigSettings) -> dict[str, Any]:
    return {k: v for k, v in (config_settings or {}).items() if k not in _SETUPTOOLS_KEYS}


def _own_builder(config_settings: ConfigSettings) -> OwnBuilder | None:
    return own_builder(Path.cwd(), _archfit_settings(config_settings))


def _with_archfit(hook: str, directory: str, config_settings: ConfigSettings) -> str:
    """Runs one of setuptools' hooks, with archfit building the extensions."""
    given, skips_script = (
        _archfit_settings(config_settings),
        read_table(Path.cwd()).hands_over_setup_py,
    )
    backend = backend_running(_NO_SCRIPT) if skips_script else build_meta
    with (
        active_settings(given, os.environ),
        archfit_attached(given, for_wheel=hook != "build_sdist"),
    ):
        try:
            return str(getattr(backend, hook)(directory, config_settings))
        except ModuleNotFoundError as error:
            if error.name != "torch":
                raise
            problem = "setup.py imports torch, which archfit keeps out of the build environment"
            raise ArchfitError(problem, LEFTOVER_FIX) from error


def _call(hook: str, directory: str, config_settings: ConfigSettings) -> str:
    """Runs a hook with archfit, or with the project's own script on an unsupported platform."""
    with reporting_errors():
        if builder := _own_builder(config_settings):
            with (
                active_settings(_archfit_settings(config_settings), os.environ),
                builder.activated(),
            ):
                backend = backend_running(builder.script)
                return str(getattr(backend, hook)(directory, config_settings))
        name = _with_archfit(hook, directory, config_settings)
        if hook == "build_wheel":
            normalize_wheel(Path(directory, name))
        return name


def get_requires_for_build_wheel(config_settings: ConfigSettings = None) -> list[str]:
    with reporting_errors():
        if builder := _own_builder(config_settings):
            return builder.requirements()
        inputs = gather_inputs(Path.cwd(), _archfit_settings(config_settings))
        require_label_to_fit_sdist(inputs)
        return build_requirements(inputs)


get_requires_for_build_editable = get_requires_for_build_wheel


def get_requires_for_build_sdist(config_settings: ConfigSettings = None) -> list[str]:
    return []


def prepare_metadata_for_build_wheel(
    metadata_directory: str, config_settings: ConfigSettings = None
) -> str:
    return _call("prepare_metadata_for_build_wheel", metadata_directory, config_settings)


prepare_metadata_for_build_editable = prepare_metadata_for_build_wheel


def build_wheel(
    wheel_directory: str,
    config_settings: ConfigSettings = None,
    metadata_directory: str | None = None,
) -> str:
    return _call("build_wheel", wheel_directory, config_settings)


def build_editable(
    wheel_directory: str,
    config_settings: ConfigSettings = None,
    metadata_directory: str | None = None,
) -> str:
    return _call("build_editable", wheel_directory, config_settings)


def build_sdist(sdist_directory: str, config_settings: ConfigSettings = None) -> str:
    """Builds the sdist, always with archfit, since one sdist serves every platform."""
    with reporting_errors():
        require_submodules(read_table(Path.cwd()))
        return _with_archfit("build_sdist", sdist_directory, config_settings)
