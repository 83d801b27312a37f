"""What a build asks its installer for, and what the wheel then requires."""

from archfit.config.project import Project
from archfit.planning.choose_toolkit import best_installed, names_a_toolkit, toolkit_wheels
from archfit.planning.choose_torch import version_to_fetch
from archfit.planning.inputs import Inputs
from archfit.probes.torch import Torch, expected_torch


def build_requirements(inputs: Inputs, everything: bool = False) -> list[str]:
    """Never needs a GPU or nvcc. `everything` also lists what this machine has installed."""
    config, settings, lock = inputs.project.config, inputs.settings, inputs.lock
    needed: list[str] = []
    torch = inputs.machine.torch if config.torch is not None else None
    if config.torch is not None and torch is None and not settings.python:
        version = version_to_fetch(inputs)
        needed.append(f"torch=={version}" if version else f"torch{config.torch}")
        torch = expected_torch(version) if version else Torch("0", "13.0")
    elif torch and everything:
        needed.append(f"torch=={torch.identity.version}")
    if not inputs.project.uses_cuda or settings.cuda == "off" or (torch and not torch.cuda):
        return needed
    if not names_a_toolkit(inputs):
        installed = None if everything else best_installed(inputs, torch)
        wrong = installed and lock and lock.toolkit not in (None, installed.version)
        if installed is None or wrong or not installed.is_consistent:
            needed += toolkit_wheels(inputs, torch)
    if config.cutlass is not None and settings.cutlass_dir is None:
        needed.append(cutlass_wheel(inputs))
    return needed


def cutlass_wheel(inputs: Inputs) -> str:
    locked = inputs.lock.cutlass if inputs.lock else None
    return "nvidia-cutlass" + (f"=={locked}.*" if locked else inputs.project.config.cutlass or "")


def runtime_dependencies(project: Project, torch: Torch | None) -> list[str]:
    """A wheel is tied to its torch; an sdist, for which `torch` is None, keeps the range."""
    config = project.config
    if config.torch is None:
        return list(config.dependencies)
    return [
        *config.dependencies,
        f"torch=={torch.identity.version}" if torch else f"torch{config.torch}",
    ]


def local_label(setting: str, torch: Torch | None) -> str:
    if setting != "auto":
        return setting
    if torch is None:
        return ""
    variant = "cu" + torch.cuda.replace(".", "") if torch.cuda else "cpu"
    return f"{variant}.torch{torch.identity.version}{'' if torch.cxx11_abi else '.abi0'}"
