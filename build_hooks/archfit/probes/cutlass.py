"""Finds CUTLASS's headers, in a checkout or in NVIDIA's wheel."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from archfit.support.errors import ArchfitError


@dataclass(frozen=True)
class Cutlass:
    root: Path
    version: str
    include_dirs: tuple[Path, ...] = ()


def _read(root: Path) -> Cutlass | None:
    header = root / "include" / "cutlass" / "version.h"
    if not header.is_file():
        return None
    numbers = re.findall(r"#define CUTLASS_(?:MAJOR|MINOR|PATCH) +(\d+)", header.read_text())
    root = root.resolve()
    include_dirs = filter(Path.is_dir, (root / "include", root / "tools/util/include"))
    return Cutlass(root, ".".join(numbers), tuple(include_dirs)) if numbers else None


def find_cutlass(named: Path | None, site_dirs: Iterable[Path]) -> Cutlass | None:
    if named is None:
        return next(filter(None, (_read(d / "cutlass_library/source") for d in site_dirs)), None)
    found = _read(named) or (_read(named.parent) if named.name == "include" else None)
    if found is None:
        raise ArchfitError(
            f"the CUTLASS directory {named} has no include/cutlass/version.h",
            "point cutlass-dir (or CUTLASS_DIR) at a CUTLASS checkout, "
            "or unset it to use the nvidia-cutlass wheel",
        )
    return found
