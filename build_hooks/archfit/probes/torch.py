"""What an installed torch is, read from its files."""

import ast
import mmap
import re
from dataclasses import dataclass
from pathlib import Path

from archfit.config.lock import TorchIdentity
from archfit.support.errors import ArchfitError
from archfit.support.versions import expected_cuda, parse_version, satisfies

# The mangled name of a function that takes a std::string shows the C++ ABI.
_STRING_ARGUMENT = rb"_ZN3c106detail14torchCheckFailEPKcS2_jRK(NSt7__cxx11|Ss)"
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
    # Of the NVIDIA wheels that are installed beside it.
    nvidia_include_dirs: tuple[Path, ...] = ()
    nvidia_library_dirs: tuple[Path, ...] = ()

    @property
    def identity(self) -> TorchIdentity:
        return TorchIdentity(parse_version(self.version).public, self.cuda, self.cxx11_abi)


def expected_torch(version: str) -> Torch:
    return Torch(version, expected_cuda(version), satisfies(version, ">=2.7"))


def read_torch(root: Path) -> Torch:
    try:
        values = _assignments(root / "version.py")
        version = values["__version__"]
        abi = _search(root / "lib" / "libc10.so", _STRING_ARGUMENT)
        if not version or not abi:
            raise ValueError("its version or C++ ABI cannot be told")
        # Up to 2.8, pybind11 shares types only among modules built with torch's own tags.
        old = satisfies(version, "<2.9")
        tags = _search(root / "lib" / "libtorch_python.so", _PYBIND11_TAG) if old else ()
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
        tuple(sorted(root.parent.glob("nvidia/*/include"))),
        tuple(sorted(root.parent.glob("nvidia/*/lib"))),
    )


def _assignments(path: Path) -> dict[str, str | None]:
    values: dict[str, str | None] = {}
    for node in ast.parse(path.read_bytes()).body:
        if isinstance(node, ast.Assign | ast.AnnAssign) and isinstance(node.value, ast.Constant):
            name = node.targets[0] if isinstance(node, ast.Assign) else node.target
            value = node.value.value
            values[ast.unparse(name)] = value if isinstance(value, str) else None
    return values


def _search(path: Path, pattern: bytes) -> tuple[str, ...]:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        match = re.search(pattern, data)
        return tuple(group.decode() for group in match.groups()) if match else ()


def _toolkit_pin(root: Path) -> str | None:
    for metadata in root.parent.glob("torch-*.dist-info/METADATA"):
        pattern = r"^Requires-Dist: cuda-toolkit(?:\[.*?\])? *\(?==([\d.]+\*?)"
        if match := re.search(pattern, metadata.read_text(errors="replace"), re.M):
            return match[1]
    return None
