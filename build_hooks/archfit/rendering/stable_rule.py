"""Which torches can load a build for the stable ABI. `_archfit.py` gets a copy of the function."""

import re
from collections.abc import Callable
from typing import Any


def unmet_need(
    build: dict[str, Any], torch: dict[str, Any], cuda_of_driver: Callable[[], int | None]
) -> str | None:
    """Returns what the build needs and does not get beside that torch."""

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
