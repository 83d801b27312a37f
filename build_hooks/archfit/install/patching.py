"""Reads a user's patch, and lets `git apply` or `patch` apply it to a copy of the source."""

import codecs
import os
import re
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from archfit.support.errors import ArchfitError
from archfit.support.processes import run

_HEADER = re.compile(r"^(?:---|\+\+\+) \"?(?!/dev/null)([^\t\n\"]+)", re.M)


@dataclass(frozen=True)
class Patch:
    name: str  # the name of the patch file
    text: str


def read_patch(path: Path) -> Patch:
    """Reads a patch from a file or a pipe. Bytes that are not UTF-8 are kept, to match sources."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise ArchfitError(f"cannot read {path}: {error.strerror}", "check the path") from error
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        data = data.decode("utf-16", errors="replace").encode()
    text = data.decode("utf-8-sig", errors="surrogateescape").replace("\r\n", "\n")
    if not re.search(r"^(@@ -\d|diff --git )", text, re.M):
        raise ArchfitError(f"{path} holds no patch", "make it with git diff or diff -u")
    return Patch(path.name, text if text.endswith("\n") else f"{text}\n")


def _folders_to_strip(paths: list[Path], root: Path) -> int:
    """Returns the `-p` level at which the most of a patch's paths exist under `root`.

    A patch may have been made at the top of a repository, for a package in one of its folders.
    """

    def count_found(level: int) -> int:
        return sum(root.joinpath(*path.parts[level:]).is_file() for path in paths)

    def leads_to_root(level: int) -> bool:
        return all(path.parts[1:level] == root.parts[1 - level :] for path in paths)

    deeper = filter(leads_to_root, range(2, len(root.parts) if paths else 0))
    levels = [*deeper, 1, 0]
    return max(levels, key=count_found)


def _command(patch_file: Path, level: int, environ: Mapping[str, str]) -> list[str | Path]:
    if git := shutil.which("git", path=environ.get("PATH")):
        # Inside a repository, git would silently skip the paths that lie outside this folder.
        alone = f"--git-dir={os.devnull}"
        return [git, alone, "apply", "--whitespace=nowarn", f"-p{level}", patch_file]
    if patch := shutil.which("patch", path=environ.get("PATH")):
        exactly = ("--batch", "--forward", "--fuzz=0", "--no-backup-if-mismatch")
        return [patch, *exactly, f"-p{level}", "-i", patch_file]
    raise ArchfitError("--patch needs git or patch, and PATH has neither", "install one of them")


def apply_patch(patch: Patch, root: Path, scratch: Path, environ: Mapping[str, str]) -> None:
    """Applies a patch to `root`, which is a copy of the source.

    Links in the copy may lead to the user's own files, but neither git nor patch follows them.
    """
    paths = [Path(path) for path in _HEADER.findall(patch.text)]
    level = _folders_to_strip(paths, root)
    for file in {root.joinpath(*path.parts[level:]) for path in paths}:
        if file.is_file() and file.resolve() == file and file.is_relative_to(root):
            file.chmod(file.stat().st_mode | 0o200)
            file.write_bytes(file.read_bytes().replace(b"\r\n", b"\n"))
    patch_file = scratch / "patch"
    patch_file.write_bytes(patch.text.encode(errors="surrogateescape"))
    done = run(_command(patch_file, level, environ), environ, cwd=root)
    if done.failure:
        printed = (done.stdout + done.stderr).strip().splitlines()
        raise ArchfitError(
            "\n  ".join([f"the patch {patch.name} does not apply:", *printed[-8:]]),
            "make it again from this release of the source, with git diff or diff -u",
        )
