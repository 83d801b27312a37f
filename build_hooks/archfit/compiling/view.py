"""Builds the view: a copy of the project's root, made of symbolic links, in which compilers run.

A relative path means the same in the view as in the project. Everything else that differs between
checkouts and environments, such as torch or the build folder, has a fixed name under `.archfit/`.
So commands, preprocessed text and binaries contain no machine-specific path, and need no rewriting.
"""

import contextlib
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from archfit.planning.plan import Plan
from archfit.support.processes import Lifeline, remove_when_cut

OUTSIDE = ".archfit"
BUILD = f"{OUTSIDE}/build"
RENDERED = f"{BUILD}/rendered"
OBJECTS = f"{BUILD}/objects"
OWN_HEADERS = Path(__file__).resolve().parents[1] / "include"
SPARE_CUDA_HEADERS = OWN_HEADERS / "spare"  # headers that NVIDIA's wheels lack
REPAIRS = Path(__file__).resolve().parent / "repairs" / "known"
REPAIRS_IN_VIEW = f"{OUTSIDE}/repairs"
SHARED_TORCH_HEADERS = "torch-prefix"
# This prefix starts each path in a kernel's line information: see line_info.py.
LINE_INFO_ROOT = "/archfit-sources/"


def _roots(plan: Plan) -> dict[str, Path]:
    torch = plan.torch and plan.torch.root
    shared = plan.torch and plan.torch.shared_include
    roots = {
        "plugin": OWN_HEADERS,
        "repairs": REPAIRS,
        "python": plan.tools.python_include,
        "pybind11": plan.tools.pybind11_include,
        "torch": torch,
        SHARED_TORCH_HEADERS: shared if shared != Path("/usr/include") else None,
        "nvidia": torch and torch.parent / "nvidia",
        "toolkit": plan.toolkit and plan.toolkit.root,
        "cutlass": plan.cutlass and plan.cutlass.root,
    }
    return {f"{OUTSIDE}/{name}": path for name, path in roots.items() if path}


def links_of(plan: Plan, build_folder: Path) -> dict[str, Path]:
    """Returns the target of each link under `.archfit/`, by its name in the view."""
    return {**_roots(plan), BUILD: build_folder}


def in_view(plan: Plan, path: Path) -> str:
    """Returns a path's name in the view. A path under no known root is returned unchanged."""
    roots = {**_roots(plan), ".": plan.project.root}
    holders = [name for name, root in roots.items() if path.is_relative_to(root)]
    if not holders:
        return str(path)
    innermost = max(holders, key=lambda name: len(roots[name].parts))
    name = str(innermost / path.relative_to(roots[innermost]))
    return f"./{name}" if name.startswith(("-", "@")) else name


class View:
    def __init__(self, directory: Path, links: Mapping[str, Path]) -> None:
        self.directory = directory
        self._links = dict(links)

    def add(self, name: str, target: Path) -> None:
        (self.directory / name).symlink_to(target)
        self._links = {**self._links, name: target}

    def path(self, name: str) -> str:
        """Returns the path by which this process can open the file that a compiler calls `name`."""
        return os.path.join(self.directory, name)

    def reveal(self, text: str) -> str:
        """Replaces the view's fixed names in `text` with real paths, for messages and editors."""
        text = re.sub(rf"(?<![\w/.]){LINE_INFO_ROOT}", "", text)
        links = self._links
        names = "|".join(map(re.escape, links))
        return re.sub(rf"({names})(?![\w.])", lambda match: str(links[match[1]]), text)


def mirror_around(path: Path, top: Path) -> Path:
    """Makes and returns an empty folder under `top` where `../` shows what it does from `path`."""
    for folder, inner in zip(reversed(path.parents), path.parts[1:], strict=True):
        with contextlib.suppress(PermissionError):  # another user's home may not be listable
            for name in set(os.listdir(folder)) - {inner}:
                os.symlink(os.path.join(folder, name), os.path.join(top, name))
        top /= inner
        top.mkdir()
    return top


@contextlib.contextmanager
def open_view(plan: Plan, build_folder: Path) -> Iterator[View]:
    # The view lies outside the build folder, or tools that follow links would loop forever.
    top = Path(tempfile.mkdtemp(prefix="archfit-view-"))
    with Lifeline() as lifeline, remove_when_cut(top, lifeline):
        try:
            directory = mirror_around(plan.project.root / OUTSIDE, top).parent
            view = View(directory, {})
            for name, target in links_of(plan, build_folder).items():
                view.add(name, target)
            yield view
            # Keep the files that a flag asked for, such as a linker's map.
            for file in directory.iterdir():
                if file.is_file() and not file.is_symlink():
                    shutil.move(file, build_folder / file.name)
        finally:
            lifeline.cut()
