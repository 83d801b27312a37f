"""Defines a loaded project: its root, its declarations and the settings in its pyproject.toml."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from archfit.config.declarations import Config, Extension, Flags, Source, suffix_of
from archfit.config.flag_groups import is_for_cuda, with_groups

_CUDA_LIBRARY = re.compile(
    r"(cu(da|dart|blas(Lt)?|dnn(_\w+)?|fftw?|file|pti|rand|solver(Mg)?|sparse(Lt)?)"
    r"|nvrtc|nvJitLink|nvshmem_host|nccl)(_static)?"
)


@dataclass(frozen=True)
class Project:
    root: Path
    name: str = ""
    config: Config = field(default_factory=Config)
    settings: dict[str, Any] = field(default_factory=dict)
    dynamic_dependencies: bool = False
    lists_packages: bool = False  # pyproject.toml tells setuptools where the Python code is
    tunable_files: tuple[Path, ...] = ()
    build_requires: tuple[str, ...] = ()  # what [build-system] lists
    backend_path: tuple[str, ...] = ()
    has_leftover_script: bool = False  # setup.py still declares extensions for torch's builder

    def builds_with(self, name: str) -> bool:
        """Returns whether [build-system] requires this package from an index, not from a URL."""
        asked = (re.match(r"\s*([\w.-]+)[^@]*$", text) for text in self.build_requires)
        return name in (match[1].lower() for match in asked if match)

    @property
    def hands_over_setup_py(self) -> bool:
        """Whether setup.py is the `hand-over` script, which runs only on other platforms."""
        hand_over = self.config.hand_over
        return hand_over is not None and Path(hand_over.script) == Path("setup.py")

    def with_flags(self, holds: Callable[[Flags], bool] = lambda _: True) -> "Project":
        """Returns the project with its groups of flags merged into its extensions.

        Groups for which `holds` is false are dropped.
        """
        extensions = tuple(with_groups(self.config, e, holds) for e in self.config.extensions)
        return replace(self, config=replace(self.config, flags=(), extensions=extensions))

    @property
    def uses_cuda(self) -> bool:
        return any(map(uses_cuda, self.with_flags().config.extensions)) or any(
            tunable.on_gpu for tunable in self.config.tunables.values()
        )


def is_cuda_library(name: str) -> bool:
    return bool(_CUDA_LIBRARY.fullmatch(name))


def uses_cuda(extension: Extension) -> bool:
    parts: list[Source | Extension] = [extension, *extension.sources]
    return (
        any(map(is_for_cuda, parts))
        or any(suffix_of(source.path) == ".cu" for source in extension.sources)
        or any(
            is_cuda_library(name.removeprefix("-l"))
            for name in (*extension.libraries, *extension.link_flags)
        )
        or bool(extension.cuda_macros)
    )
