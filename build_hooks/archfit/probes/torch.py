"""Describes an installed torch by reading its files, without importing it."""

import ast
import mmap
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from archfit.config.lock import TorchIdentity
from archfit.support.errors import ArchfitError
from archfit.support.versions import expected_cuda, parse_version, satisfies

# The mangled name of a function that takes a std::string shows the C++ ABI.
_STRING_ARGUMENT = rb"_ZN3c106detail14torchCheckFailEPKcS2_jRK(NSt7__cxx11|Ss)"
# The +local labels of PyTorch's official builds, which only repeat the CUDA version and the ABI.
RELEASE_LABEL = r"(cpu|cu\d+)([._-]cxx11[._-]abi|[._-]with[._-]pypi[._-]cudnn)?"
_PYBIND11_TAG = rb"__pybind11_internals_v\d+(_[a-z]+)(_lib[a-z]+)(_cxxabi\d+)__"


@dataclass(frozen=True)
class Torch:
    version: str  # with its +local part
    cuda: str | None
    cxx11_abi: bool = True
    root: Path | None = None  # None: not installed yet
    hip: str | None = None
    toolkit_pin: str | None = None  # the release of NVIDIA's cuda-toolkit wheels that it requires
    pybind11_macros: tuple[str, ...] = ()
    # The folders of NVIDIA's wheels or conda packages that are installed beside torch.
    nvidia_include_dirs: tuple[Path, ...] = ()
    nvidia_library_dirs: tuple[Path, ...] = ()
    # conda and Debian put torch's headers, and sometimes its libraries, in the prefix's folders.
    shared_include: Path | None = None
    shared_lib: Path | None = None
    runtime: Path | None = None  # the libcudart that it loads, where it brings one
    listed_version: str | None = None  # the version in its package metadata, which installers go by

    @property
    def include_dirs(self) -> list[Path]:
        """torch's include folders, in the order that torch.utils.cpp_extension uses."""
        folders = filter(None, (self.shared_include, self.root and self.root / "include"))
        found = [d for folder in folders for d in (folder, folder / "torch/csrc/api/include")]
        return [folder for folder in found if folder != Path("/usr/include")]

    @property
    def library_dirs(self) -> list[Path]:
        return list(filter(None, (self.root and self.root / "lib", self.shared_lib)))

    @property
    def build(self) -> str | None:
        return build_label(self.version)

    @property
    def identity(self) -> TorchIdentity:
        return TorchIdentity(parse_version(self.version).public, self.cuda, self.cxx11_abi)

    @property
    def as_recorded(self) -> dict[str, Any]:
        """The facts that a build records, all of which must match for its binary to load."""
        return {**asdict(self.identity), **({"build": self.build} if self.build else {})}

    def __str__(self) -> str:
        return describe_recorded(self.as_recorded)


def describe_recorded(torch: Mapping[str, Any]) -> str:
    version = "+".join(filter(None, (torch["version"], torch.get("build"))))
    return str(TorchIdentity(version, torch["cuda"], torch["cxx11_abi"]))


def build_label(version: str) -> str | None:
    """Returns the +local label of a vendor's or a source build, such as NGC's, or else None."""
    label = version.partition("+")[2]
    return label if label and not re.fullmatch(RELEASE_LABEL, label) else None


def expected_torch(version: str) -> Torch:
    """Returns what a torch release is expected to be like, before it is installed."""
    return Torch(version, expected_cuda(version), satisfies(version, ">=2.7"))


def read_torch(root: Path) -> Torch:
    shared_include = _shared_folder(root, "include", "ATen")
    shared_lib = _shared_folder(root, "lib", "libc10.so")
    libraries = shared_lib or root / "lib"
    try:
        values = _assignments(root / "version.py")
        version = values["__version__"]
        abi = _search(libraries / "libc10.so", _STRING_ARGUMENT)
        if not version or not abi:
            raise ValueError("its version or C++ ABI cannot be determined")
        # Up to 2.8, pybind11 shares types only among modules built with torch's own tags.
        old = satisfies(version, "<2.9")
        bindings = (folder / "libtorch_python.so" for folder in (root / "lib", libraries))
        tags = _search(max(bindings, key=Path.exists), _PYBIND11_TAG) if old else ()
    except (OSError, SyntaxError, ValueError, KeyError) as error:
        raise ArchfitError(
            f"the torch in {root} is broken: {error}",
            "install it again: pip install --force-reinstall torch",
        ) from error
    names = ("COMPILER_TYPE", "STDLIB", "BUILD_ABI")
    return Torch(
        version,
        values.get("cuda"),
        abi[0] != "Ss",
        root,
        values.get("hip"),
        _toolkit_pin(root),
        tuple(f'PYBIND11_{name}="{tag}"' for name, tag in zip(names, tags, strict=False)),
        _nvidia_folders(root, shared_include, "include"),
        _nvidia_folders(root, shared_include, "lib"),
        shared_include,
        shared_lib,
        _runtime(root, libraries, values.get("cuda")),
        _listed_version(root),
    )


def _shared_folder(root: Path, name: str, member: str) -> Path | None:
    """Returns the prefix's `include` or `lib` if `member` is there and not in torch's own."""
    folders = (folder / name for folder in (root, *root.parents))
    found = next((folder for folder in folders if (folder / member).exists()), None)
    return None if found == root / name else found


def _nvidia_folders(root: Path, shared_include: Path | None, name: str) -> tuple[Path, ...]:
    of_conda = shared_include.parent.glob(f"targets/*/{name}") if shared_include else ()
    return (*sorted(root.parent.glob(f"nvidia/*/{name}")), *sorted(of_conda))


def _runtime(root: Path, libraries: Path, cuda: str | None) -> Path | None:
    """Finds torch's libcudart: in its wheel, in NVIDIA's wheels, or beside its libraries."""
    pattern = f"libcudart*.so.{(cuda or '').partition('.')[0]}"
    beside = (libraries / "libc10.so").resolve().parent
    folders = (root / "lib", *sorted(root.parent.glob("nvidia/*/lib")), beside)
    return next((file for folder in folders for file in sorted(folder.glob(pattern))), None)


def _listed_version(root: Path) -> str | None:
    listed = [path.stem.split("-")[1] for path in root.parent.glob("torch-*-info")]
    return listed[0] if len(listed) == 1 else None


def _assignments(path: Path) -> dict[str, str | None]:
    """Returns the constants that a Python file assigns; None for those that are no strings."""
    values: dict[str, str | None] = {}
    for node in ast.parse(path.read_bytes()).body:
        if isinstance(node, ast.Assign | ast.AnnAssign) and isinstance(node.value, ast.Constant):
            name = node.targets[0] if isinstance(node, ast.Assign) else node.target
            value = node.value.value
            values[ast.unparse(name)] = value if isinstance(value, str) else None
    return values


def _search(path: Path, pattern: bytes) -> tuple[str, ...]:
    """Returns the groups of the pattern's first match in a binary file."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        match = re.search(pattern, data)
        return tuple(group.decode() for group in match.groups()) if match else ()


def _toolkit_pin(root: Path) -> str | None:
    for metadata in root.parent.glob("torch-*.dist-info/METADATA"):
        pattern = r"^Requires-Dist: cuda-toolkit(?:\[.*?\])? *\(?==([\d.]+\*?)"
        if match := re.search(pattern, metadata.read_text(errors="replace"), re.M):
            return match[1]
    return None
