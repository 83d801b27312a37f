"""Gathers a toolkit in the layout of NVIDIA's installer, for builds that look into it themselves.

NVIDIA's wheels spread it over several folders, some of which came with torch, and have neither
`libcublas.so` nor a stub of the driver. CMake finds nothing in that.
"""

import contextlib
import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from archfit.compiling.driver_stub import make_driver_stub
from archfit.compiling.view import SPARE_CUDA_HEADERS
from archfit.planning.plan import Plan
from archfit.probes.toolkit import Toolkit

# conda keeps them beside every other program of the environment.
_PROGRAM = re.compile(
    r"(__)?nv\w+(\.profile)?|cu(dafe\+\+|objdump|\+\+filt)|ptxas|fatbinary|bin2c|crt"
)
_SIGNS_OF_A_WHOLE_ONE = ("libcudart.so", "libcublas.so", "stubs/libcuda.so")


def _link_all(files: Iterable[Path], folder: Path) -> None:
    """The first of a name wins. Each library also gets the name that linkers look for."""
    folder.mkdir(parents=True, exist_ok=True)
    for file in files:
        for name in (file.name, re.sub(r"\.so(\.\d+)+$", ".so", file.name)):
            with contextlib.suppress(FileExistsError):
                (folder / name).symlink_to(file)


def _files_in(folders: Iterable[Path]) -> list[Path]:
    return [file for folder in folders for file in sorted(folder.iterdir()) if file.name != "stubs"]


def whole_toolkit(plan: Plan, root: Path) -> Toolkit | None:
    """Returns the plan's own if that is whole. Otherwise it makes one of links, in `root`."""
    toolkit, torch = plan.toolkit, plan.torch
    if not (toolkit and toolkit.include_dirs) or all(
        any((folder / name).exists() for folder in toolkit.library_dirs)
        for name in _SIGNS_OF_A_WHOLE_ONE
    ):
        return toolkit
    programs = _files_in([toolkit.nvcc.parent])
    _link_all((file for file in programs if _PROGRAM.fullmatch(file.name)), root / "bin")
    _link_all(toolkit.root.glob("nvvm"), root)
    headers = [toolkit.include_dirs[0], *(torch.nvidia_include_dirs if torch else ())]
    _link_all(_files_in([*headers, SPARE_CUDA_HEADERS]), root / "include")
    # torch's come first, as they are the ones that it loads.
    libraries = [*(torch.nvidia_library_dirs if torch else ()), *toolkit.library_dirs]
    _link_all(_files_in(libraries), root / "lib64")
    (root / "lib").symlink_to("lib64")
    make_driver_stub(plan, root / "lib64" / "stubs")
    include = root / "include"
    return replace(
        toolkit,
        root=root,
        include=include,
        include_dirs=tuple(filter(Path.is_dir, (include, include / "cccl"))),
        library_dirs=(root / "lib64",),
    )
