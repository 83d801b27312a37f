"""Chooses the torch to build against, and whether the build uses CUDA."""

from dataclasses import replace

from archfit.config.binary_interface import torch_range
from archfit.config.conditions import ConditionContext
from archfit.config.project import uses_cuda
from archfit.planning.decision import Decision
from archfit.planning.inputs import Inputs
from archfit.planning.render_plan import choose_options
from archfit.probes.torch import Torch, expected_torch
from archfit.support.errors import ArchfitError
from archfit.support.versions import major_minor, parse_version, satisfies


def version_to_fetch(inputs: Inputs) -> str | None:
    tested = max(inputs.project.config.tested_torch, key=parse_version, default=None)
    locked = inputs.lock.torch.version if inputs.lock and inputs.lock.torch else None
    installer = inputs.machine.installer
    of_users_project = installer.locked_torch() if installer else None
    return inputs.settings.torch_version or locked or of_users_project or tested


def installed_torch(inputs: Inputs) -> Torch | None:
    """Returns the torch in the environment being installed into, or None.

    It raises if that environment is unknown, since a wheel that pins a guessed torch could make the
    installer replace the user's.
    """
    if inputs.machine.environment.is_unknown and not inputs.settings.torch_version:
        raise ArchfitError(
            "cannot tell which environment is being installed into, and so which torch to build "
            "for; a guess could replace yours",
            "set ARCHFIT_PYTHON (or -C python=) to that environment's interpreter; if it has no "
            "torch yet, set ARCHFIT_TORCH_VERSION to the release to install",
        )
    return inputs.machine.torch


def choose_torch(inputs: Inputs) -> Decision[Torch | None]:
    """Chooses the torch to build against. Its `root` is None if it is still to be fetched."""
    config = inputs.project.config
    if config.torch is None:
        return Decision(None, "the project needs none")
    supported = torch_range(config)
    torch, environment = installed_torch(inputs), inputs.machine.environment
    origin, notices = environment.origin, []
    if torch is None:
        version = version_to_fetch(inputs)
        if version is None or inputs.settings.python:
            raise ArchfitError(
                f"{inputs.project.name} needs torch{supported}, and {origin} has none",
                "install torch there, name an interpreter that has it with the python setting, "
                "or name a release to fetch with torch-version",
            )
        torch, origin = expected_torch(version), "to be fetched"
    elif environment.guessed:
        notices.append(
            f"nothing is being installed; using torch {torch.version} of {origin}. "
            "Name another with -C python=PATH"
        )
    asked = inputs.settings.torch_version
    if asked and parse_version(asked).public != torch.identity.version:
        notices.append(f"torch-version={asked} is not used: {torch.version} is installed")
    hand_over = inputs.project.config.hand_over
    if torch.hip and hand_over and "rocm" in hand_over.platforms:
        raise ArchfitError(
            f"torch {torch.version} is a ROCm build, which archfit does not build for",
            f"run pip install, and {hand_over.script} builds {inputs.project.name} by itself",
        )
    if torch.hip:
        raise ArchfitError(
            f"torch {torch.version} is a ROCm build, which archfit does not support",
            "install a CUDA build of torch; "
            "a project can name its own builder for ROCm in [tool.archfit.hand-over]",
        )
    if not satisfies(torch.version, supported):
        raise ArchfitError(
            f"found torch {torch.version} ({origin}); {inputs.project.name} needs torch{supported}",
            f"pip install 'torch{supported}'",
        )
    return Decision(torch, origin, tuple(notices))


def _without_cuda(reason: str) -> Decision[bool]:
    return Decision(False, reason, (f"CUDA sources are left out: {reason}",))


def _options_turn_cuda_off(inputs: Inputs) -> bool:
    allows = ConditionContext(choose_options(inputs).value, True, None, None).options_allow
    for_cuda = list(filter(uses_cuda, inputs.project.config.extensions))
    left = (
        replace(extension, sources=tuple(s for s in extension.sources if allows(s.when)))
        for extension in for_cuda
        if allows(extension.when)
    )
    return bool(for_cuda) and not any(map(uses_cuda, left))


def choose_cuda(inputs: Inputs, torch: Torch | None) -> Decision[bool]:
    """Decides whether CUDA sources are built."""
    settings, lock = inputs.settings, inputs.lock
    if not inputs.project.uses_cuda:
        return Decision(False, "the project has no CUDA source")
    if settings.cuda == "off":
        return _without_cuda("cuda=off")
    if lock and not lock.targets and settings.cuda == "auto":
        return _without_cuda("the lock has no targets")
    if torch is None or torch.cuda:
        return Decision(True, settings.origin("cuda"))
    if _options_turn_cuda_off(inputs):
        return _without_cuda("the options turn off all of them")
    if settings.cuda == "on":
        demand = f"{settings.origin('cuda')} asks for CUDA"
    elif settings.archs and settings.origin("archs") != "TORCH_CUDA_ARCH_LIST":
        demand = f"archs names {settings.archs}"
    elif lock:
        demand = "the lock has GPU targets"
    elif gpus := inputs.machine.driver.gpus:
        demand = f"this machine has a GPU, {gpus[0]}"
    else:
        return _without_cuda(f"torch {torch.version} is CPU-only")
    raise ArchfitError(
        f"torch {torch.version} is CPU-only, but {demand}",
        "install a CUDA build of torch, or build without CUDA: -C cuda=off",
    )


def driver_conflict(driver_version: str | None, torch: Torch | None) -> ArchfitError | None:
    if not (driver_version and torch and torch.cuda):
        return None
    if major_minor(driver_version)[0] >= major_minor(torch.cuda)[0]:
        return None
    return ArchfitError(
        f"the driver supports CUDA up to {driver_version}, "
        f"too old for torch {torch.version}, which needs CUDA {torch.cuda}",
        f"upgrade the driver, or install a torch built for CUDA {major_minor(driver_version)[0]}",
    )
