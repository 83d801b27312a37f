"""Inspects a package's source without running it, and copies it for a build."""

import fnmatch
import os
import re
import shutil
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_name

from archfit.compiling.view import mirror_around
from archfit.config.from_table import convert
from archfit.support.files import read_toml

_LEFTOVERS = ("__pycache__", "_archfit.py")
_LARGEST_TO_COPY = 16 << 20
_BUILD_OUTPUTS = ("archfit", "lib.*", "temp.*", "bdist.*")
_PACKING_BACKENDS = ("flit_core", "uv_build", "hatchling", "pdm", "poetry")
_SCRIPT = re.compile(r".*\.(py|sh|mk)|Makefile|configure|CMakeLists\.txt")
_IMPORTS_TORCH = re.compile(rb"^\s*(import|from)\s+torch\b|^\s*import .*, *torch\b", re.M)
_FINDS_CUDA = re.compile(rb"(?i:project|enable_language|find_package)\s*\([^)]*\bCUDA")
_FINDS_TORCH = re.compile(rb"^\s*find_package\s*\(\s*Torch\b", re.M | re.I)
_USES_TORCH_BUILDER = re.compile(rb"\b(CUDA|Cpp)Extension\b")


@dataclass(frozen=True)
class BuildSystem:
    requires: tuple[str, ...] = ("setuptools>=70.1",)
    build_backend: str = "setuptools.build_meta:__legacy__"
    backend_path: tuple[str, ...] = ()


def _copy_or_link(source: str, destination: str) -> None:
    """Copies a file, or links to it if it is large, since builds hardly ever write to those."""
    if os.path.getsize(source) > _LARGEST_TO_COPY:
        os.symlink(source, destination)
    else:
        shutil.copy2(source, destination)


class SourceTree:
    def __init__(self, root: Path, skipped: Collection[Path]) -> None:
        """`skipped` are archfit's own folders, such as its cache, which may lie inside `root`."""
        self.root, self._skipped = root, skipped

    @cached_property
    def pyproject(self) -> dict[str, Any]:
        path = self.root / "pyproject.toml"
        return read_toml(path) if path.is_file() else {}

    @cached_property
    def build_system(self) -> BuildSystem:
        table = self.pyproject.get("build-system", {})
        known = {k: table[k] for k in ("requires", "build-backend", "backend-path") if k in table}
        return convert(BuildSystem, known, f"the build-system of {self.name}")

    @cached_property
    def name(self) -> str:
        """Returns the package's name as its files give it, or else the name of its folder."""
        info = self.root / "PKG-INFO"
        listed = re.search(rb"^Name: (\S+)", info.read_bytes(), re.M) if info.is_file() else None
        declared = self.pyproject.get("project", {}).get("name")
        folder = re.sub(r"_[0-9a-f]{32}$", "", self.root.name)  # pip adds this suffix to a checkout
        listed = listed or re.search(
            rb"setup\(\s*name\s*=\s*['\"]([\w.-]+)['\"]", self.setup_script
        )
        folder = "checkout" if folder.startswith("pip-req-build-") else folder
        return str(declared or (listed[1].decode(errors="replace") if listed else folder))

    def may_be_named(self, name: str) -> bool:
        """Returns whether this canonical name occurs anywhere in the package's build files."""
        files = (self.root / file for file in ("setup.py", "setup.cfg", "pyproject.toml"))
        texts = (file.read_text("latin-1") for file in files if file.is_file())
        words = (word for text in texts for word in re.findall(r"\w[\w.-]*", text))
        return any(canonicalize_name(word) == name for word in words)

    @property
    def modules(self) -> set[str]:
        """Returns the top-level modules that the tree seems to hold."""
        patterns = ("*.py", "*/__init__.py")
        tops = (self.root, self.root / "src", self.root / "python")
        files = (f.relative_to(top) for top in tops for each in patterns for f in top.glob(each))
        return {file.parts[0].removesuffix(".py") for file in files}

    @cached_property
    def setup_script(self) -> bytes:
        path = self.root / "setup.py"
        return path.read_bytes() if path.is_file() else b""

    @property
    def has_cuda_sources(self) -> bool:
        return any(file.suffix in (".cu", ".cuh") for file in self._files)

    @property
    def may_compile(self) -> bool:
        """Returns False if the backend only packs files, and no build script extends it."""
        backend = self.build_system.build_backend.partition(".")[0]
        return backend not in _PACKING_BACKENDS or any(self.root.glob("*build*.py"))

    @property
    def script_uses_torch(self) -> bool:
        if not self.setup_script or _IMPORTS_TORCH.search(self.setup_script):
            return bool(self.setup_script)
        modules = (file for file in self._files if file.suffix == ".py" and file.is_file())
        return any(_USES_TORCH_BUILDER.search(module.read_bytes()) for module in modules)

    def words_in_scripts(self) -> set[str]:
        """Returns every word in the top-level build scripts, which includes their variables."""
        files = (f for f in self._files if f.parent == self.root and _SCRIPT.fullmatch(f.name))
        texts = (file.read_text("latin-1") for file in files if file.is_file())
        return {word for text in texts for word in re.findall(r"\w+", text)}

    @cached_property
    def _cmake_text(self) -> bytes:
        """Returns the text of the topmost CMakeLists.txt files. Deeper ones are often vendored."""
        lists = [file for file in self._files if file.name == "CMakeLists.txt" and file.is_file()]
        depth = min((len(file.parts) for file in lists), default=0)
        return b"\n".join(file.read_bytes() for file in lists if len(file.parts) == depth)

    @property
    def has_cmake_files(self) -> bool:
        return bool(self._cmake_text)

    @property
    def script_runs_cmake(self) -> bool:
        script = self.setup_script
        mentions_it = b"cmake" in script.lower() or b"skbuild" in script
        return mentions_it and self.has_cmake_files and not _USES_TORCH_BUILDER.search(script)

    @property
    def _builds_with_cmake(self) -> bool:
        return self.script_runs_cmake or "setuptools" not in self.build_system.build_backend

    @cached_property
    def uses_torch(self) -> bool:
        """Returns whether the package needs torch to build."""
        requires_it = any(
            re.match(r"\s*torch(?![\w.-])", r, re.I) for r in self.build_system.requires
        )
        finds_it = (
            self._builds_with_cmake and self.may_compile and _FINDS_TORCH.search(self._cmake_text)
        )
        return requires_it or self.script_uses_torch or bool(finds_it)

    @property
    def may_use_cuda(self) -> bool:
        """Returns whether the build may compile CUDA code.

        A setup.py must mention nvcc to count, since it may ship its CUDA sources only as data.
        """
        if self._builds_with_cmake:
            return self.has_cuda_sources or bool(_FINDS_CUDA.search(self._cmake_text))
        return self.has_kernel_sources and b"nvcc" in self.setup_script

    @property
    def has_kernel_sources(self) -> bool:
        return any(file.suffix == ".cu" for file in self._files)

    def _left_out(self, folder: str, names: list[str]) -> set[str]:
        patterns = list(_LEFTOVERS)
        if Path(folder) == self.root / "build":
            patterns += _BUILD_OUTPUTS
        # An sdist's egg-info stays, because it lists the data files to install.
        if not (self.root / "PKG-INFO").exists():
            patterns.append("*.egg-info")
        left_out = {name for pattern in patterns for name in fnmatch.filter(names, pattern)}
        return left_out | {name for name in names if self._is_not_source(Path(folder, name))}

    def _is_not_source(self, path: Path) -> bool:
        if path.is_dir():
            marks = (path / "pyvenv.cfg", path / "conda-meta")
            return path in self._skipped or any(map(os.path.exists, marks))
        return not (path.is_file() or path.is_symlink())

    def _walk(self) -> Iterator[Path]:
        for folder, folders, files in os.walk(self.root):
            left_out = {".git", *self._left_out(folder, [*folders, *files])}
            folders[:] = [name for name in folders if name not in left_out]
            yield from (Path(folder, name) for name in files if name not in left_out)
            yield from filter(Path.is_symlink, (Path(folder, name) for name in folders))

    @cached_property
    def _files(self) -> list[Path]:
        return sorted(self._walk())

    def copy_under(self, top: Path) -> "SourceTree":
        """Copies the tree to a new folder under `top`, because scripts write into their own.

        Links are placed around the copy, so that `../` still leads to the same files.
        """
        top.mkdir()
        root = mirror_around(self.root, top)
        # CMake refuses a build folder that has moved.
        of_cmake = {"CMakeCache.txt", "CMakeFiles"} if self._builds_with_cmake else set()
        shutil.copytree(
            self.root,
            root,
            symlinks=True,
            ignore=lambda folder, names: self._left_out(folder, names) | of_cmake,
            copy_function=_copy_or_link,
            dirs_exist_ok=True,
        )
        for folder, _, _ in os.walk(root):  # the original may be read-only
            os.chmod(folder, 0o755)
        return SourceTree(root, ())
