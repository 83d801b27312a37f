"""Checks the binaries that a package's own build system has linked."""

import re
import zipfile
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path

from archfit.check.binaries import device_targets, is_intact, links_to_torch
from archfit.check.installed import LIBRARY, importable_files
from archfit.compiling.verify.load_check import Binary, check_loading
from archfit.config.declarations import Extension
from archfit.config.project import Project
from archfit.gpu.compatibility import reach_of_any
from archfit.gpu.targets import Target, join, normalize_targets
from archfit.planning.plan import Plan
from archfit.support.console import say
from archfit.support.errors import ArchfitError
from archfit.support.files import digest_file


@dataclass(frozen=True)
class Binaries:
    """Describes a build's binaries for its record."""

    # Each binary's hash is under its file name, or its extension's name if archfit linked it.
    digests: dict[str, str] = field(default_factory=dict)
    targets: tuple[Target, ...] = ()
    use_torch: bool = False


def libraries_of(wheel: Path, folder: Path, checkout: Path | None, since: float) -> list[Path]:
    """Returns a build's shared libraries, after unpacking those of the wheel into `folder`.

    For an editable build, those that were written to `checkout` after the time `since` count too.
    """
    with zipfile.ZipFile(wheel) as archive:
        names = (name for name in archive.namelist() if re.search(LIBRARY, name))
        unpacked = [Path(archive.extract(name, folder)) for name in names]
    files = importable_files(checkout) if checkout else ()
    in_place = [file for file in files if re.search(LIBRARY, file.name)]
    made = [*unpacked, *(file for file in in_place if file.stat().st_ctime >= since)]
    return made or in_place  # If none is new, the build system may have found them up to date.


def check_binaries(
    plan: Plan, files: Collection[Path], scratch: Path, name: str, since: float
) -> Binaries:
    """Raises if the binaries have no code for any target, or if one of them does not load.

    Libraries that use neither torch nor a GPU are not loaded. The result has the hashes of only the
    files that were written after the time `since`.
    """
    files = sorted(filter(is_intact, files))
    codes = {file: device_targets(file) for file in files}
    for_torch = list(filter(links_to_torch, files))
    targets = normalize_targets(target for each in codes.values() for target in each)
    reach = reach_of_any(targets, plan.toolkit_version)
    if missed := tuple(target for target in plan.targets if target.number not in reach):
        problem = f"its kernels were compiled for {join(targets)}, not for {join(missed)}"
        if missed == plan.targets:
            raise ArchfitError(
                problem,
                "remove what an earlier build has left in its folder, or name the GPUs as its own "
                "instructions say, with --env NAME:KEY=VALUE",
            )
        say(f"{name}: warning: {problem}")
    # A package may load one of its libraries before another that needs it.
    folders = tuple({str(file.parent) for file in files})
    binaries = [
        Binary(Extension(file.name, (), library_dirs=folders, has_complete_flags=True), file)
        for file in files
        if codes[file] or file in for_torch
    ]
    loading = replace(plan, project=Project(Path("/")), torch=plan.torch if for_torch else None)
    for notice in check_loading(loading, binaries, scratch):
        say(notice)
    made = (file for file in files if file.stat().st_ctime >= since)
    return Binaries({file.name: digest_file(file) for file in made}, targets, bool(for_torch))
