"""`Machine` offers every probe as a property that runs on first use."""

import os
import sys
import sysconfig
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from archfit.config.project import Project
from archfit.config.settings import Settings
from archfit.probes.compiler import (
    Compiler,
    EnvironmentFlags,
    named_for_nvcc,
    probe_compiler,
    probe_flags,
    probe_glibc,
)
from archfit.probes.cutlass import Cutlass, find_cutlass
from archfit.probes.environments import Environment, find_environment, package_directory, python_abi
from archfit.probes.gpus import Driver, probe_driver
from archfit.probes.installer import Installer, find_installer
from archfit.probes.libraries import Library, find_cuda_libraries
from archfit.probes.limits import Limits, probe_limits
from archfit.probes.toolkit import Toolkit, find_toolkits, read_toolkit
from archfit.probes.torch import Torch, read_torch
from archfit.support.errors import ArchfitError


@dataclass(frozen=True)
class BuildTools:
    python_abi: str
    python_include: Path
    pybind11_include: Path | None

    def missing_headers(self) -> ArchfitError | None:
        if not (self.python_include / "Python.h").is_file():
            problem = f"Python's headers are not in {self.python_include}"
            return ArchfitError(problem, "install them (apt install python3-dev)")
        return None


class Machine:
    def __init__(self, settings: Settings, environ: Mapping[str, str], project: Project) -> None:
        self.environ = dict(environ)
        self._settings = settings
        self._project = project

    @cached_property
    def driver(self) -> Driver:
        return probe_driver(self.environ, self._settings.driver_timeout)

    @cached_property
    def installer(self) -> Installer | None:
        return find_installer(self.environ)

    @cached_property
    def environment(self) -> Environment:
        return find_environment(self._settings.python, self.environ, self._project, self.installer)

    @cached_property
    def torch(self) -> Torch | None:
        return read_torch(self.environment.torch) if self.environment.torch else None

    @cached_property
    def _site_dirs(self) -> list[Path]:
        beside_torch = [self.environment.torch.parent] if self.environment.torch else []
        return [*(Path(entry) for entry in sys.path if entry), *beside_torch]

    @cached_property
    def toolkits(self) -> tuple[Toolkit, ...]:
        # conda's toolkit is in its Python's prefix, even if that environment is not activated.
        prefixes = [Path(self.environment.prefix)] if self.environment.prefix else []
        return find_toolkits(self.environ, self._site_dirs, prefixes)

    def toolkit_at(self, home: str) -> Toolkit | None:
        return read_toolkit(Path(os.path.expanduser(home), "bin", "nvcc").absolute(), self.environ)

    @cached_property
    def cutlass(self) -> Cutlass | None:
        return find_cutlass(self._settings.cutlass_dir, self._site_dirs)

    def cuda_libraries(
        self, project: Project, toolkit: Toolkit | None, torch: Torch | None
    ) -> dict[str, Library]:
        if toolkit is None:
            return {}
        return find_cuda_libraries(project, toolkit, torch, self.flags.link, self.environ)

    @cached_property
    def compiler(self) -> Compiler:
        return probe_compiler(self.environ)

    @cached_property
    def cuda_host_compiler(self) -> Compiler:
        named = named_for_nvcc(self.environ, self._project)
        return probe_compiler(self.environ, *named) if named else self.compiler

    @cached_property
    def glibc(self) -> tuple[int, int] | None:
        """The glibc version of nvcc's host compiler, or None if there is no such compiler.

        That is not an error, since listing the build requirements must work without a compiler.
        """
        try:
            return probe_glibc(self.cuda_host_compiler, self.environ)
        except ArchfitError:
            return None

    @cached_property
    def flags(self) -> EnvironmentFlags:
        return probe_flags(self.environ)

    @cached_property
    def limits(self) -> Limits:
        return probe_limits()

    @cached_property
    def tools(self) -> BuildTools:
        pybind11 = package_directory("pybind11")
        return BuildTools(
            python_abi(),
            Path(sysconfig.get_path("include")).resolve(),
            pybind11 / "include" if pybind11 else None,
        )

    @cached_property
    def cache_dir(self) -> Path:
        if self._settings.cache_dir:
            return self._settings.cache_dir
        for home in (self.environ.get("XDG_CACHE_HOME", ""), os.path.expanduser("~/.cache")):
            if os.path.isabs(home):
                return Path(home, "archfit")
        return _cache_without_home()


def _cache_without_home() -> Path:
    """Returns a cache folder for a user with no name and no HOME, as under `docker run -u`."""
    folder = Path(tempfile.gettempdir(), f"archfit-cache-{os.getuid()}")
    folder.mkdir(0o700, exist_ok=True)
    if folder.lstat().st_uid != os.getuid():  # its owner could plant objects for this build
        raise ArchfitError(
            f"there is no home directory for the cache, and {folder} is another user's",
            "set HOME or ARCHFIT_CACHE_DIR",
        )
    return folder
