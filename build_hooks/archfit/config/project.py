"""A loaded project: its root, its declarations and its own values for settings."""

import glob
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from archfit.config.declarations import Config, Extension, Source, suffix_of
from archfit.support.errors import ArchfitError

_CUDA_LIBRARY = re.compile(
    r"(cu(da|dart|blas(Lt)?|dnn|fft|rand|solver|sparse(Lt)?)|nvrtc|nvJitLink|nccl)(_static)?"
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

    @property
    def uses_cuda(self) -> bool:
        return any(map(uses_cuda, self.config.extensions)) or any(
            tunable.on_gpu for tunable in self.config.tunables.values()
        )

    def files_of(self, source: Source) -> list[str]:
        """The files that a source's path or glob names, relative to the root if inside it."""
        path = self.root / source.path
        if path.is_file():
            found = [path]
        else:
            matches = glob.glob(source.path, root_dir=self.root, recursive=True)
            found = sorted(filter(Path.is_file, (self.root / match for match in matches)))
        if not found:
            raise ArchfitError(
                f"the source {source.path!r} matches no file under {self.root}",
                "correct the path in the extension's sources",
            )
        return [str(p.relative_to(self.root) if p.is_relative_to(self.root) else p) for p in found]


def is_cuda_library(name: str) -> bool:
    return bool(_CUDA_LIBRARY.fullmatch(name))


def uses_cuda(extension: Extension) -> bool:
    parts: list[Source | Extension] = [extension, *extension.sources]
    return (
        any(part.when.get("cuda") or part.archs for part in parts)
        or any(suffix_of(source.path) == ".cu" for source in extension.sources)
        or any(
            is_cuda_library(name.removeprefix("-l"))
            for name in (*extension.libraries, *extension.link_flags)
        )
        or bool(extension.cuda_macros)
    )
