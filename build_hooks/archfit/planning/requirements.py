"""Works out a project's build requirements, and its wheel's dependencies and local version."""

import re

from archfit.config.binary_interface import torch_range
from archfit.config.project import Project
from archfit.planning.choose_toolkit import (
    best_installed,
    is_usable,
    names_a_toolkit,
    toolkit_wheels,
)
from archfit.planning.choose_torch import installed_torch, version_to_fetch
from archfit.planning.inputs import Inputs
from archfit.probes.torch import Torch, expected_torch
from archfit.support.errors import ArchfitError
from archfit.support.files import read_text
from archfit.support.versions import parse_version

STABLE_ABI_LIST = "abi3info"  # a small package with CPython's list of its stable ABI


def _may_use_limited_api(project: Project) -> bool:
    """Returns whether the project may build for Python's limited API.

    This only searches the text of the files that can set bdist_wheel's option, since evaluating
    them would take a build.
    """
    own = [extension for extension in project.config.extensions if extension.sources]
    files = (project.root / name for name in ("pyproject.toml", "setup.cfg", "setup.py"))
    texts = (read_text(file) for file in files if own and file.is_file())
    return any(extension.py_limited_api for extension in own) or any(
        re.search(r"^[^#\n]*(py[-_]limited[-_]api|abi3)", text, re.M) for text in texts
    )


def build_requirements(inputs: Inputs, everything: bool = False) -> list[str]:
    """Returns the requirements to install for a build. It needs neither a GPU nor nvcc.

    With `everything`, it also lists the torch and toolkit that are already installed.
    """
    config, settings, lock = inputs.project.config, inputs.settings, inputs.lock
    needed = [STABLE_ABI_LIST] if _may_use_limited_api(inputs.project) else []
    torch = installed_torch(inputs) if config.torch is not None else None
    if config.torch is not None and torch is None and not settings.python:
        version = version_to_fetch(inputs)
        needed.append(f"torch=={version}" if version else f"torch{torch_range(config)}")
        torch = expected_torch(version) if version else Torch("0", "13.0")
    elif torch and everything:
        needed.append(f"torch=={torch.identity.version}")
    if not inputs.project.uses_cuda or settings.cuda == "off" or (torch and not torch.cuda):
        return needed
    if not names_a_toolkit(inputs):
        installed = None if everything else best_installed(inputs, torch)
        wrong = installed and lock and lock.toolkit not in (None, installed.version)
        if installed is None or wrong or not is_usable(inputs, installed):
            needed += toolkit_wheels(inputs, torch)
    if config.cutlass is not None and settings.cutlass_dir is None:
        needed.append(cutlass_wheel(inputs))
    return needed


def index_requirement_warning(project: Project) -> str | None:
    """Returns a warning if the project requires archfit from an index: anyone could supply it."""
    if not project.builds_with("archfit"):
        return None
    return (
        "warning: [build-system] asks an index for archfit, which is not published on any, so "
        'anyone could supply it; write "archfit @ URL", or build with --no-index'
    )


def cutlass_wheel(inputs: Inputs) -> str:
    locked = inputs.lock.cutlass if inputs.lock else None
    return "nvidia-cutlass" + (f"=={locked}.*" if locked else inputs.project.config.cutlass or "")


def runtime_dependencies(
    project: Project, torch: Torch | None, names_torch: bool = True
) -> list[str]:
    """Returns the dependencies of a wheel or, if `torch` is None, of an sdist.

    A wheel pins its torch, or with the stable ABI sets a minimum. An sdist keeps the project's
    range. Without `names_torch`, torch is left out.
    """
    config = project.config
    if config.torch is None or not names_torch:
        return list(config.dependencies)
    if torch is None:
        return [*config.dependencies, f"torch{torch_range(config)}"]
    listed = parse_version(torch.listed_version or torch.version)
    if oldest := config.torch_stable_abi:
        # A nightly sorts below its release, so the installer would otherwise replace the nightly.
        oldest = min(oldest, listed.public, key=parse_version)
        return [*config.dependencies, f"torch>={oldest}"]
    return [*config.dependencies, f"torch=={listed if torch.build else listed.public}"]


def require_label_to_fit_sdist(inputs: Inputs) -> None:
    """Raises if `local-version` is set while `uv build` makes a wheel from an sdist.

    uv requires a wheel to have its sdist's version, as PEP 643 says, and an sdist has no label.
    """
    installer, label = inputs.machine.installer, inputs.settings.local_version
    is_uv_build = installer and (installer.name, installer.command) == ("uv", "build")
    if label and is_uv_build and (inputs.project.root / "PKG-INFO").is_file():
        raise ArchfitError(
            f"local-version={label} would give the wheel another version than its sdist has",
            "build the wheel straight from the sources: uv build --wheel",
        )


def local_label(setting: str, torch: Torch | None, stable_abi: str | None = None) -> str:
    """Returns the wheel's +local label: the setting's text or, for `auto`, one that names torch."""
    if setting != "auto":
        return setting
    if torch is None:
        return ""
    variant = "cu" + torch.cuda.replace(".", "") if torch.cuda else "cpu"
    if stable_abi:
        return f"{variant}.stable{stable_abi}"
    parts = (variant, f"torch{torch.identity.version}", torch.build, not torch.cxx11_abi and "abi0")
    return ".".join(part for part in parts if part)
