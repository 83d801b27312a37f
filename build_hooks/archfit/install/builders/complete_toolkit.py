"""Assembles a toolkit in the layout of NVIDIA's installer, for builds that search it themselves.

NVIDIA's wheels spread the toolkit over several folders, some of which came with torch, and have
neither `libcublas.so` nor a stub of the driver. CMake cannot use that layout.
"""

import contextlib
import re
import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from archfit.compiling.driver_stub import make_driver_stub
from archfit.compiling.view import SPARE_CUDA_HEADERS
from archfit.planning.plan import Plan
from archfit.probes.toolkit import Toolkit
from archfit.support.files import digest_of

# These are the toolkit's programs. conda keeps them in one folder with every other program.
_PROGRAM = re.compile(
    r"(__)?nv\w+(\.profile)?|cu(dafe\+\+|objdump|\+\+filt)|ptxas|fatbinary|bin2c|crt"
)
_FILES_OF_A_COMPLETE_TOOLKIT = ("libcudart.so", "libcublas.so", "stubs/libcuda.so")


def _link_all(files: Iterable[Path], folder: Path) -> None:
    """Makes a link in `folder` to each file. If several have one name, the first wins.

    A library such as `libcublas.so.13` also gets a link without its version, for the linker.
    """
    folder.mkdir(parents=True, exist_ok=True)
    for file in files:
        for name in (file.name, re.sub(r"\.so(\.\d+)+$", ".so", file.name)):
            with contextlib.suppress(FileExistsError):
                (folder / name).symlink_to(file)


def _files_in(folders: Iterable[Path]) -> list[Path]:
    return [file for folder in folders for file in sorted(folder.iterdir()) if file.name != "stubs"]


def _gather(plan: Plan, parts: Mapping[str, list[Path]], root: Path) -> None:
    """Creates the toolkit at `root` atomically, since another build may be creating it too."""
    root.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=root.parent) as scratch:
        new = Path(scratch, "toolkit")
        for name, files in parts.items():
            _link_all(files, new / name)
        (new / "lib").symlink_to("lib64")
        make_driver_stub(plan, new / "lib64" / "stubs")
        with contextlib.suppress(OSError):
            new.rename(root)


def complete_toolkit(plan: Plan, scratch: Path) -> Toolkit | None:
    """Returns the plan's toolkit if it is complete, and otherwise one made of symbolic links.

    The links go in the cache if possible, because a build folder that is kept remembers their path.
    """
    toolkit, torch = plan.toolkit, plan.torch
    if not (toolkit and toolkit.include_dirs) or all(
        any((folder / name).exists() for folder in toolkit.library_dirs)
        for name in _FILES_OF_A_COMPLETE_TOOLKIT
    ):
        return toolkit
    headers = [toolkit.include_dirs[0], *(torch.nvidia_include_dirs if torch else ())]
    # torch's libraries come first, because they are the ones that it loads at run time.
    libraries = [*(torch.nvidia_library_dirs if torch else ()), *toolkit.library_dirs]
    parts = {
        ".": list(toolkit.root.glob("nvvm")),
        "bin": [file for file in _files_in([toolkit.nvcc.parent]) if _PROGRAM.fullmatch(file.name)],
        "include": _files_in([*headers, SPARE_CUDA_HEADERS]),
        "lib64": _files_in(libraries),
    }
    name = f"toolkits/{digest_of(toolkit.version, repr(parts))[:16]}"
    is_lasting = not any(folder.is_relative_to(scratch) for folder in libraries)
    for root in (*([plan.cache_dir / name] if is_lasting else ()), scratch / name):
        with contextlib.suppress(OSError):
            if not root.exists():
                _gather(plan, parts, root)
        if root.exists():
            break
    include = root / "include"
    return replace(
        toolkit,
        root=root,
        include=include,
        include_dirs=tuple(filter(Path.is_dir, (include, include / "cccl"))),
        library_dirs=(root / "lib64",),
    )
