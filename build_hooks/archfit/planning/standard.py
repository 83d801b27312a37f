"""Chooses the C++ standard of each source."""

import re
from collections.abc import Iterable

from archfit.config.flags import parse
from archfit.probes.torch import Torch
from archfit.support.versions import cxx_standard_for

# This does not follow torch, so cached objects of torch-free sources survive a torch upgrade.
TORCH_FREE_STANDARD = 17
_OPTION = "(?:-Xcompiler=|--compiler-options=)?--?std"
_DRAFT_NAMES = {"98": 3, "0x": 11, "1y": 14, "1z": 17, "2a": 20, "2b": 23, "2c": 26}


def least_standard(torch: Torch | None) -> int:
    return cxx_standard_for(torch.version) if torch else TORCH_FREE_STANDARD


def split_standard(flags: Iterable[str]) -> tuple[str, int, list[str]]:
    """Returns the dialect and year that the flags ask for (0 if none), and the other flags."""
    dialect, year = "c", 0
    others: list[str] = []
    for flag in parse(flags, _OPTION):
        if match := re.fullmatch(r"(c|gnu)\+\+(\w+)", flag.value):
            if others[-1:] in (["-Xcompiler"], ["--compiler-options"]):
                others.pop()  # nvcc passes its own -std on to the host compiler
            dialect = match[1]
            year = _DRAFT_NAMES.get(match[2], int(match[2]) if match[2].isdigit() else 0)
        else:
            others += flag.words
    return dialect, year, others


def with_standard(flags: Iterable[str], least: int) -> list[str]:
    dialect, year, others = split_standard(flags)
    return [f"-std={dialect}++{max(year, least)}", *others]
