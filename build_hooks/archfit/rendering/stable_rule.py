"""Decides whether a torch can load a stable-ABI build.

The function's source is copied into the `_archfit.py` of such a build, so it may use only what that
file imports.
"""

import re
from collections.abc import Callable
from typing import Any


def unmet_need(
    build: dict[str, Any], torch: dict[str, Any], cuda_of_driver: Callable[[], int | None]
) -> str | None:
    """Returns what the build needs and this torch or the driver lacks, or None."""

    def numbers(version: str) -> list[int]:
        return [int(number) for number in re.findall(r"\d+", version)[:2]]

    stable, cuda = build["stable_abi"], torch["cuda"] and numbers(torch["cuda"])[0]
    if numbers(torch["version"]) < numbers(stable["torch"]):
        return f"torch {stable['torch']} or later"
    if not cuda:
        return "a CUDA build of torch" if stable["needs_cuda_torch"] else None
    if stable["cuda_major"] not in (None, cuda):
        return f"a torch for CUDA {stable['cuda_major']}"
    own = numbers(build["toolkit"]["version"])[0] if build["toolkit"] else 0
    if cuda < own and (driver := cuda_of_driver()) and driver < own:
        return f"a driver for CUDA {own}, not {driver}"
    return None
