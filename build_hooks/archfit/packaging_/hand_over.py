"""Hands a build on ROCm, Windows or macOS over to the project's own script, with no planning."""

import os
import site
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import setuptools
from packaging.requirements import Requirement

from archfit.config.declarations import Extension
from archfit.config.loading import read_table
from archfit.config.project import Project
from archfit.config.settings import Given
from archfit.config.setup_script import intercepted, original_setup
from archfit.packaging_.dependencies import add_requirements
from archfit.planning.inputs import gather_inputs
from archfit.planning.requirements import runtime_dependencies
from archfit.probes.environments import package_directory
from archfit.probes.platform import LINUX, platform_of, users_torch
from archfit.support.console import say
from archfit.support.errors import ArchfitError


def unsupported_platform(platform: str, fix: str) -> ArchfitError:
    problem = f"archfit builds on Linux with a torch for CUDA or the CPU, and this is {platform}"
    return ArchfitError(problem, fix)


@dataclass(frozen=True)
class OwnBuilder:
    """The project's script that builds in archfit's place on an unsupported platform."""

    project: Project
    platform: str
    script: str
    torch: Path | None  # the folder of the user's torch

    def requirements(self) -> list[str]:
        """Returns the script's build requirements, without torch if the user has one.

        The torch on an index might be for another platform, such as CUDA instead of ROCm.
        """
        hand_over = self.project.config.hand_over
        listed = hand_over.requires if hand_over else ()
        return [text for text in listed if not (self.torch and Requirement(text).name == "torch")]

    @contextmanager
    def activated(self) -> Iterator[None]:
        """Lets setuptools build without archfit in this block, and with the user's torch."""
        say(f"this is {self.platform}, so {self.script} builds {self.project.name} by itself")
        if self.torch and package_directory("torch") != self.torch.resolve():
            _expose_users_torch(self.torch.parent)
        try:
            with intercepted(self._setup):
                yield
        except ModuleNotFoundError as error:
            raise ArchfitError(
                f"{self.script} imports {error.name}, which this build cannot see",
                "install it first and pass --no-build-isolation, "
                "or list it under requires in [tool.archfit.hand-over]",
            ) from error

    def _setup(self, **arguments: Any) -> Any:
        for module in arguments.get("ext_modules") or ():
            if isinstance(module, Extension):
                raise unsupported_platform(
                    self.platform,
                    f"let {self.script} declare {module.name} for archfit only if "
                    'archfit.facts().platform == "linux"',
                )
        if not self.project.dynamic_dependencies:
            return original_setup(**arguments)
        from_table = runtime_dependencies(self.project, None)
        if (config := self.project.config).hand_over and arguments.get("install_requires"):
            # The script's list replaces the one in [tool.archfit], which is for a CUDA build:
            # no environment marker can leave a dependency out on ROCm.
            from_table = [line for line in from_table if line not in config.dependencies]
        base: Any = arguments.get("distclass", setuptools.Distribution)

        class Distribution(base):  # type: ignore[misc]
            def parse_config_files(self, *args: Any, **kwargs: Any) -> None:
                super().parse_config_files(*args, **kwargs)
                add_requirements(self, from_table)

        return original_setup(**{"install_requires": [], **arguments, "distclass": Distribution})


def _expose_users_torch(packages: Path) -> None:
    """Makes the user's torch importable, and raises if another torch would hide it.

    The user's site-packages goes last on `sys.path`, so that it hides nothing in the build
    environment.
    """
    site.addsitedir(str(packages))
    if package_directory("torch") != (packages / "torch").resolve():
        raise ArchfitError(
            f"the build environment has a torch of its own, which would hide the one in {packages}",
            "take torch out of [build-system], or pass --no-build-isolation",
        )


def own_builder(root: Path, given: Given) -> OwnBuilder | None:
    """Returns the project's script that builds on this platform, or None if archfit builds."""
    project = read_table(root)
    hand_over, script = project.config.hand_over, root / "setup.py"
    # If [tool.archfit] has no extensions and no hand-over, setup.py decides for itself. It is
    # expected to declare archfit's extensions only on platforms where archfit can build them.
    script_decides = not (hand_over or project.config.extensions) and script.is_file()
    if sys.platform == LINUX and not (hand_over or script_decides):
        return None  # if torch is a ROCm build, the planner reports that
    # Only the `python` setting matters here. The others may be meant for the project's script, and
    # may have values that archfit rejects.
    environ = {k: v for k, v in os.environ.items() if k not in ("TORCH_CUDA_ARCH_LIST", "MAX_JOBS")}
    python = {key: value for key, value in given.items() if key == "python"}
    machine = gather_inputs(project, python, environ, with_lock=False).machine
    platform = platform_of(project, machine)
    if platform == LINUX:
        return None
    if hand_over and platform in hand_over.platforms:
        for key in given.keys() - python.keys():
            say(f"warning: archfit does not pass -C {key} on to {hand_over.script}")
        return OwnBuilder(project, platform, hand_over.script, users_torch(platform, machine))
    if script_decides:
        return OwnBuilder(project, platform, script.name, users_torch(platform, machine))
    raise unsupported_platform(
        platform,
        f"{'install a CUDA build of torch' if platform == 'rocm' else 'build on Linux'}; "
        "a project can name its own builder for this platform in [tool.archfit.hand-over]",
    )
