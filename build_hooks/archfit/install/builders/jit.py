"""Compiles what a wheel's modules pass to torch's JIT, and adds it to a copy of the wheel."""

import re
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from archfit.install.builders.script import ScriptBuilder
from archfit.install.node import Node
from archfit.install.source_tree import BuildSystem, SourceTree
from archfit.packaging_.wheel_file import record_line


def unpacked(wheel: Path, name: str, folder: Path) -> SourceTree:
    """Unpacks a wheel under `folder`, and returns it as a source tree with no setup.py."""
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder / name)
    tree = SourceTree(folder / name, ())
    tree.name, tree.uses_torch, tree.build_system, tree.setup_script = (
        name,
        True,
        BuildSystem(),
        b"",
    )
    return tree


class JitBuilder(ScriptBuilder):
    backend = "_archfit_child.jit_imports"

    def __init__(self, tree: SourceTree, node: Node, wheel: Path, modules: Sequence[str]) -> None:
        """`tree` is the unpacked wheel, and `modules` are those that compile at import."""
        super().__init__(tree, node, False, {})
        self._wheel, self._modules = wheel, modules
        self._hook = "_archfit_jit_" + re.sub(r"\W", "_", self.name)
        self.has_binaries = False

    def prepare(self) -> None:
        """Does nothing, because a wheel has no build requirements."""

    def call(self, hook: str, *arguments: Any) -> str:
        """Acts as a backend's `build_wheel`, the only hook that is called on this builder."""
        failures = super().call("import_modules", self._modules, self._hook)
        for module, error in failures.items():
            self.say_once(
                f"warning: importing {module} failed, so some of its extensions "
                f"may not be compiled: {error}"
            )
        root = self.tree.root
        files = sorted(filter(Path.is_file, (root / self._hook).rglob("*")))
        added = {str(file.relative_to(root)): file.read_bytes() for file in files}
        self.has_binaries = bool(added)
        if added:
            added[f"{self._hook}.pth"] = f"import {self._hook}; {self._hook}.install()\n".encode()
        return _with_files(self._wheel, added, self._tag(), arguments[0]).name

    def _tag(self) -> str:
        _, python, processor, *_ = self.node.user.abi.split("-")
        return f"cp{python.rstrip('td')}-cp{python}-linux_{processor}"


def _with_files(wheel: Path, added: dict[str, bytes], tag: str, directory: Path) -> Path:
    """Writes a copy of the wheel with the `added` files into `directory`, and returns its path.

    If any are added, the copy gets `tag`, since binaries tie it to one Python and platform.
    """
    path = directory / (f"{wheel.name.rsplit('-', 3)[0]}-{tag}.whl" if added else wheel.name)
    listing, lines = "", b""
    with zipfile.ZipFile(wheel) as old, zipfile.ZipFile(path, "w") as new:
        for member in (member for member in old.infolist() if not member.is_dir()):
            data, name = old.read(member), member.filename
            if re.fullmatch(r"[^/]+\.dist-info/RECORD", name):
                listing = name
                continue
            if added and re.fullmatch(r"[^/]+\.dist-info/WHEEL", name):
                kept = re.sub(rb"(?m)^Tag:.*\n?", b"", data).rstrip()
                data = kept + f"\nTag: {tag}\n".encode()
            new.writestr(member, data)
            lines += record_line(name, data)
        for name, data in added.items():
            new.writestr(name, data)
            lines += record_line(name, data)
        new.writestr(listing, lines + f"{listing},,\n".encode())
    return path
