"""Finds CUDA's libraries, which are outside the linker's default search path."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from archfit.config.project import Project, is_cuda_library
from archfit.probes.toolkit import Toolkit
from archfit.probes.torch import Torch

DRIVER = "cuda"
_RUNTIMES = ("cudart", "cudart_static")


@dataclass(frozen=True)
class Library:
    directory: Path
    flag: str  # -lcublas, or -l:libcublas.so.13


def _find(name: str, directories: Iterable[Path]) -> Library | None:
    """Returns the first copy of a library. NVIDIA's wheels have only names like libcublas.so.13."""
    for directory in directories:
        if (directory / f"lib{name}.so").exists() or (directory / f"lib{name}.a").exists():
            return Library(directory, f"-l{name}")
        if versioned := sorted(directory.glob(f"lib{name}.so.[0-9]*")):
            return Library(directory, f"-l:{versioned[0].name}")
    return None


def _driver_places(project: Project, toolkit: Toolkit, environ: Mapping[str, str]) -> list[Path]:
    places = [*(directory / "stubs" for directory in toolkit.library_dirs), *toolkit.library_dirs]
    places += [project.root / d for e in project.config.extensions for d in e.library_dirs]
    for variable in ("LIBRARY_PATH", "LD_LIBRARY_PATH"):
        places += map(Path, filter(None, environ.get(variable, "").split(":")))
    system = [Path("/usr/lib64"), Path("/usr/lib/wsl/lib"), *Path("/usr/lib").glob("*-linux-gnu")]
    return [*places, *system]


def find_cuda_libraries(
    project: Project,
    toolkit: Toolkit,
    torch: Torch | None,
    link_flags: Iterable[str],
    environ: Mapping[str, str],
) -> dict[str, Library]:
    """Finds the CUDA runtime, and the CUDA libraries that the project or `link_flags` name.

    Libraries that are not found are left out of the result.
    """
    named = [word for e in project.config.extensions for word in (*e.libraries, *e.link_flags)]
    names = {word.removeprefix("-l") for word in (*_RUNTIMES, *named, *link_flags)}
    usual = [*toolkit.library_dirs, *(torch.nvidia_library_dirs if torch else ())]
    found = {
        name: _find(name, _driver_places(project, toolkit, environ) if name == DRIVER else usual)
        for name in sorted(filter(is_cuda_library, names))
    }
    return {name: library for name, library in found.items() if library}
