"""Gives torch's JIT the binaries that archfit compiled when it installed a package.

A copy of this file is among that package's files, and a .pth file calls `install` whenever Python
starts. So it imports next to nothing until torch's builder is imported.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

BUILDER, MANIFEST = "torch.utils.cpp_extension", "built.json"
_FLAGS = ("extra_cflags", "extra_cuda_cflags", "extra_ldflags")
_SEARCH = r"(-I|-L|-isystem=?|-Wl,-rpath[,=])?(.*)"
_GPUS = r"(?<!\S)(-gencode|--generate-code|-arch|--gpu-architecture|-code|--gpu-code)[ =]\S+"


def digest_of(path: str) -> str:
    import hashlib

    with open(path, "rb") as file:
        return hashlib.sha256(file.read()).hexdigest()


def key_of(call: "dict[str, Any]", root: str, tops: list[str]) -> str:
    """Returns the folder name for the binary of a JIT call, from a hash of its sources and flags.

    `root` is where the package is installed, and `tops` are its top-level entries there. GPU
    architectures and other software's folders are left out, since they differ between machines.
    """
    import hashlib
    import re

    def portable(word: str) -> str:
        flag, path = re.findall(_SEARCH, word)[0]
        inner = os.path.relpath(os.path.realpath(path), os.path.realpath(root))
        if os.path.isabs(path) and inner.split(os.sep)[0] in tops:
            return f"{flag}{inner}"
        return "" if flag else str(word)

    flags = [re.sub(_GPUS, "", " ".join(call[kind] or ())) for kind in _FLAGS]
    words = [re.sub(r"(?<!\S)(-I|-L|-isystem) +", r"\1", text).split() for text in flags]
    words.append([f"-I{os.fspath(folder)}" for folder in call["extra_include_paths"] or ()])
    parts = (
        call["name"],
        sorted((os.path.basename(source), digest_of(source)) for source in call["sources"]),
        [[word for word in map(portable, each) if word] for each in words],
        bool(call["is_python_module"]),
    )
    return "k" + hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]


def _prebuilt_folder(call: "dict[str, Any]") -> str | None:
    """Returns the folder of the binary that matches a JIT call, or None to let torch compile."""
    import json
    import warnings

    here = os.path.dirname(__file__)
    root = os.path.dirname(here)
    with open(os.path.join(here, MANIFEST)) as file:
        built = json.load(file)
    if call["name"] not in built["names"]:
        return None
    try:
        folder = os.path.join(here, key_of(call, root, built["tops"]))
        headers = {name: digest_of(os.path.join(root, name)) for name in built["headers"]}
        other = "" if os.path.isdir(folder) and headers == built["headers"] else "sources or flags"
    except OSError:
        other = "sources"
    if sys.modules["torch"].__version__ != built["torch"]:
        other = "releases of torch"
    if not other:
        return folder
    warnings.warn(
        f"archfit built {call['name']} with other {other}, so torch compiles it", stacklevel=2
    )
    return None


def _offer_binaries(builder: object) -> None:
    from .torch_internals import intercept_jit

    intercept_jit(builder, _prebuilt_folder)


class _Finder:
    """Hooks the import of `torch.utils.cpp_extension`, to patch that module once it has loaded."""

    is_finding = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> "Any":
        if name != BUILDER or self.is_finding:
            return None
        import importlib.util

        self.is_finding = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self.is_finding = False
        if spec and spec.loader:
            load = spec.loader.exec_module

            def exec_module(module: "Any") -> None:
                load(module)
                _offer_binaries(module)

            spec.loader.exec_module = exec_module
        return spec


def install() -> None:
    """Patches torch's JIT now if it is already imported, and otherwise when it is."""
    if BUILDER in sys.modules:
        _offer_binaries(sys.modules[BUILDER])
    elif not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())
