"""Chooses the CUDA toolkit, or the NVIDIA wheels to fetch when no installed toolkit fits."""

import os

from archfit.planning.decision import Decision
from archfit.planning.inputs import Inputs
from archfit.probes.toolkit import NEW_IN_GLIBC, Toolkit
from archfit.probes.torch import Torch
from archfit.support.errors import ArchfitError
from archfit.support.versions import is_in_range, major_minor

FIRST_CUDA_WITH_WHEELS = 13
WHEELS_ONLY = "pip"  # the value of cuda-home that ignores installed toolkits
_WHEELS = "cuda-toolkit[nvcc,cccl]"
# In these releases the nvcc extra pins nvcc alone, and pip would pick incompatible newer parts.
_PINS_OF_NVCC_ALONE = ("13.0.0", "13.0.1", "13.0.2")
_ALL_PARTS = "cuda-toolkit[nvcc,cccl,crt,nvvm,cudart]"
_FIRST_CUDA_FOR_NEW_GLIBC = (13, 2)


def _is_allowed(inputs: Inputs, version: str) -> bool:
    return is_in_range(version, inputs.project.config.toolkit or "")


def release_to_fetch(inputs: Inputs, torch: Torch | None) -> str:
    """Returns the CUDA release to fetch.

    That is the lock's release, or else torch's, raised as far as glibc and the project require.
    """
    if inputs.lock and inputs.lock.toolkit:
        return inputs.lock.toolkit
    major, minor = major_minor((torch.cuda if torch else None) or "13.0")
    if major < FIRST_CUDA_WITH_WHEELS or (torch and torch.root is None):
        return f"{major}.{minor}"
    if (inputs.machine.glibc or (0, 0)) >= NEW_IN_GLIBC["rsqrt"]:
        major, minor = max((major, minor), _FIRST_CUDA_FOR_NEW_GLIBC)
    releases = [f"{major}.{later}" for later in range(minor, minor + 10)]
    return next((release for release in releases if _is_allowed(inputs, release)), releases[0])


def expected_toolkit(inputs: Inputs, torch: Torch | None, installed: Toolkit | None) -> str:
    return installed.version if installed else release_to_fetch(inputs, torch)


def toolkit_wheels(inputs: Inputs, torch: Torch | None) -> list[str]:
    """Returns the requirements that install a toolkit for this torch. CUDA 12 has none."""
    locked = inputs.lock.toolkit if inputs.lock else None
    major, minor = major_minor(locked or (torch.cuda if torch else None) or "13.0")
    if major < FIRST_CUDA_WITH_WHEELS:
        return []
    if locked:
        return [f"{_WHEELS}=={major}.{minor}.*", f"nvidia-cuda-nvcc=={locked}"]
    if torch and torch.root is None:
        return [_WHEELS]  # pip resolves it together with torch, which pins its version
    release = release_to_fetch(inputs, torch)
    if release != f"{major}.{minor}":
        return [f"{_WHEELS}=={release}.*"]
    pin = (torch.toolkit_pin if torch else None) or f"{major}.{minor}.*"
    return [f"{_ALL_PARTS if pin in _PINS_OF_NVCC_ALONE else _WHEELS}=={pin}"]


def _same_major(toolkit: Toolkit, torch: Torch | None) -> bool:
    return (
        not (torch and torch.cuda) or major_minor(toolkit.version)[0] == major_minor(torch.cuda)[0]
    )


def _same_minor(toolkit: Toolkit, torch: Torch | None) -> bool:
    return not (torch and torch.cuda) or major_minor(toolkit.version) == major_minor(torch.cuda)


def names_a_toolkit(inputs: Inputs) -> bool:
    return inputs.settings.cuda_home not in (None, WHEELS_ONLY)


def is_usable(inputs: Inputs, toolkit: Toolkit) -> bool:
    limit = toolkit.first_unusable_glibc
    fits_glibc = not (limit and (inputs.machine.glibc or (0, 0)) >= limit)
    return toolkit.is_consistent and fits_glibc and _is_allowed(inputs, toolkit.version)


def glibc_conflict(toolkit: Toolkit, glibc: tuple[int, int] | None, function: str) -> ArchfitError:
    """Returns the error for a trial compile in which glibc and CUDA both declared `function`."""
    first = NEW_IN_GLIBC.get(function.removesuffix("f").replace("sinpi", "cospi"))
    release = " {}.{}".format(*glibc) if glibc and first and glibc >= first else ""
    return ArchfitError(
        f"the C library, glibc{release}, is too new for CUDA {toolkit.version}: "
        f"their headers declare {function} differently, whatever the compiler",
        "use CUDA {}.{} or later (with a torch for CUDA 13 installed, ".format(
            *_FIRST_CUDA_FOR_NEW_GLIBC
        )
        + "-C cuda-home=pip fetches it), or set CUDAHOSTCXX to conda-forge's g++, "
        "which has an older glibc's headers",
    )


def best_installed(inputs: Inputs, torch: Torch | None) -> Toolkit | None:
    """Returns the installed toolkit that best matches the lock and torch, or None.

    Only toolkits with the same major version as torch's CUDA count.
    """
    locked = inputs.lock.toolkit if inputs.lock else None
    usable = (
        toolkit
        for toolkit in inputs.machine.toolkits
        if _same_major(toolkit, torch) and (toolkit.from_wheels or not inputs.settings.cuda_home)
    )
    return max(
        usable,
        key=lambda t: (
            t.is_consistent,
            t.version == locked,
            is_usable(inputs, t),
            _same_minor(t, torch),
        ),
        default=None,
    )


def choose_toolkit(inputs: Inputs, torch: Torch | None) -> Decision[Toolkit | None]:
    """Chooses the toolkit. The value is None if its wheels are still to be fetched."""
    notices: tuple[str, ...] = ()
    found = None if names_a_toolkit(inputs) else best_installed(inputs, torch)
    can_fetch = toolkit_wheels(inputs, torch) and _is_allowed(
        inputs, release_to_fetch(inputs, torch)
    )
    if names_a_toolkit(inputs):
        named = _named_toolkit(inputs)
        toolkit, origin, notices = named.value, named.origin, named.notices
    elif found and (_is_allowed(inputs, found.version) or not can_fetch):
        toolkit, origin = found, "NVIDIA's wheels" if found.from_wheels else "installed"
    elif toolkit_wheels(inputs, torch):
        _require_allowed(inputs, release_to_fetch(inputs, torch), "that fits this torch or lock")
        return Decision(None, "to be fetched")
    else:
        wanted = (torch.cuda if torch else None) or (inputs.lock.toolkit if inputs.lock else "")
        others = ", ".join(f"{t.version} in {t.root}" for t in inputs.machine.toolkits)
        raise ArchfitError(
            f"the build needs a CUDA {wanted} toolkit; found {others or 'none'}",
            f"install one (conda-forge has cuda-nvcc={wanted}) and set CUDA_HOME, use a torch "
            "built for CUDA 13, whose compiler pip can fetch, or build with -C cuda=off",
        )
    if conflict := toolkit_conflict(toolkit, torch):
        raise conflict
    _require_allowed(inputs, toolkit.version, f"in {toolkit.root}")
    if torch and not _same_minor(toolkit, torch):
        notices += (
            f"warning: nvcc is {toolkit.version} and torch was built with CUDA {torch.cuda}; "
            "a different minor version usually works",
        )
    return Decision(toolkit, origin, notices)


def _require_allowed(inputs: Inputs, version: str, which: str) -> None:
    if not _is_allowed(inputs, version):
        raise ArchfitError(
            f"{inputs.project.name} needs CUDA {inputs.project.config.toolkit}, "
            f"but the toolkit {which} is {version}",
            "install such a toolkit, of the same major version as torch's CUDA, and set CUDA_HOME",
        )


def toolkit_conflict(toolkit: Toolkit, torch: Torch | None) -> ArchfitError | None:
    if torch and not _same_major(toolkit, torch):
        return ArchfitError(
            f"the toolkit in {toolkit.root} is CUDA {toolkit.version}, "
            f"but torch {torch.version} needs CUDA {torch.cuda}",
            "point CUDA_HOME at a matching toolkit, or unset it and let archfit find one",
        )
    if toolkit.is_consistent:
        return None
    release = toolkit.headers_version or "{}.{}".format(*major_minor(toolkit.version))
    pin = (torch.toolkit_pin if torch else None) or f"{release}.*"
    headers = f"CUDA {toolkit.headers_version}" if toolkit.headers_version else "no"
    return ArchfitError(
        f"the toolkit in {toolkit.root} has nvcc {toolkit.version} with {headers} headers",
        f"install all its parts at one version: pip install '{_WHEELS}=={pin}', "
        f"or with conda: cuda-nvcc={release} cuda-version={release}",
    )


def _named_toolkit(inputs: Inputs) -> Decision[Toolkit]:
    literal, origin = inputs.settings.cuda_home or "", inputs.settings.origin("cuda-home")
    if toolkit := inputs.machine.toolkit_at(literal):
        return Decision(toolkit, origin)
    # People append to CUDA_HOME as if it were PATH, or point it at bin or at nvcc itself.
    parts = (part.strip("\"' ").rstrip("/") for part in literal.split(os.pathsep))
    roots = (part.removesuffix("/nvcc").removesuffix("/bin") for part in parts if part)
    found = {t.root: t for t in map(inputs.machine.toolkit_at, roots) if t}
    if len(found) != 1:
        raise ArchfitError(
            f"{origin} is {literal!r}, which does not name one toolkit (a directory with bin/nvcc)",
            "correct it, or unset it and let archfit find a toolkit",
        )
    (toolkit,) = found.values()
    notice = f"{origin} is {literal!r}; using the toolkit in {toolkit.root}"
    return Decision(toolkit, origin, (notice,))
