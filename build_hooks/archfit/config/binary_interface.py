"""Validates the keys that set a binary's interface: py-limited-api, torch-stable-abi and dlink."""

import re
import sys
import sysconfig
from dataclasses import replace

from archfit.config.declarations import Config, Extension
from archfit.config.project import uses_cuda
from archfit.support.errors import ArchfitError
from archfit.support.versions import major_minor, parse_range

_FIRST_LIMITED_API, _FIRST_STABLE_TORCH = (3, 2), (2, 9)


def _check_release(text: str, first: tuple[int, int], where: str) -> None:
    if not re.fullmatch(rf"{first[0]}\.[1-9]\d?", text, re.ASCII) or major_minor(text) < first:
        raise ArchfitError(
            f"{where} is {text!r:.80}",
            f'name the oldest release to support, in two parts as in "{first[0]}.10"; '
            f"the first that has this interface is {first[0]}.{first[1]}",
        )


def _check_stable_torch(config: Config, oldest: str) -> None:
    _check_release(oldest, _FIRST_STABLE_TORCH, "tool.archfit.torch-stable-abi")
    if config.torch is None:
        raise ArchfitError(
            "tool.archfit.torch-stable-abi is set, but the project does not use torch",
            f'add torch = ">={oldest}" to [tool.archfit]',
        )
    if config.tested_torch and max(map(major_minor, config.tested_torch)) < major_minor(oldest):
        raise ArchfitError(
            f"no release in tool.archfit.tested-torch can build for the stable ABI of {oldest}",
            f"add {oldest} or a later one: the newest is fetched where no torch is installed",
        )


def _check_device_link(config: Config, extension: Extension) -> None:
    groups = (*config.flags, *extension.flags)
    linked = tuple(word for group in groups for word in (*group.libraries, *group.link_flags))
    if not uses_cuda(replace(extension, libraries=extension.libraries + linked)):
        raise ArchfitError(
            f"{extension.name} has dlink = true, but no CUDA source",
            'remove dlink; or if its device code is in a static library, add "cudart" to libraries',
        )


def check_interfaces(config: Config) -> None:
    if config.torch_stable_abi is not None:
        _check_stable_torch(config, config.torch_stable_abi)
    for extension in config.extensions:
        if (oldest := extension.py_limited_api) is not None:
            _check_release(oldest, _FIRST_LIMITED_API, f"py-limited-api of {extension.name}")
        if extension.dlink:
            _check_device_link(config, extension)


def require_capable_python(oldest: str) -> None:
    """Raises unless the running Python can build an abi3 module for Python `oldest`."""
    if sysconfig.get_config_var("Py_GIL_DISABLED"):
        raise ArchfitError(
            "py-limited-api is set, but a free-threaded Python cannot load an abi3 module",
            "build with a Python that has the GIL, or drop py-limited-api",
        )
    if sys.version_info[:2] < major_minor(oldest):
        raise ArchfitError(
            f"py-limited-api asks for Python {oldest} or later, but the build runs on "
            f"{sysconfig.get_python_version()}",
            f"build with Python {oldest}, or lower py-limited-api",
        )


def torch_range(config: Config) -> str:
    """Returns the range of torch releases that can build the project.

    `torch-stable-abi` raises its lower bound, since torch's headers cannot target a later release
    than their own.
    """
    declared, oldest = config.torch or "", config.torch_stable_abi
    return str(parse_range(declared) & f">={oldest}") if oldest else declared
