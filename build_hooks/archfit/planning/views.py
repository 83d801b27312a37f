"""Builds the objects that templates and `archfit.facts()` get for targets, torch and CUDA."""

from collections.abc import Sequence
from dataclasses import asdict
from types import SimpleNamespace

from archfit.config.declarations import Config
from archfit.gpu.compatibility import reach_of_any
from archfit.gpu.hardware import hardware_of, least_shared_memory
from archfit.gpu.targets import Target
from archfit.probes.torch import Torch
from archfit.support.versions import ComparableVersion, major_minor


def target_view(config: Config, targets: Sequence[Target], target: Target) -> SimpleNamespace:
    spellings = [other for other in targets if other.plain == target.plain] or [target]
    return SimpleNamespace(
        name=f"sm{target.number}",
        capability=str(target.plain),
        number=target.number,
        family=config.family_of(target),
        least_shared_memory=least_shared_memory(reach_of_any(spellings)),
        **asdict(hardware_of(target)),
    )


def target_views(config: Config, targets: Sequence[Target]) -> list[SimpleNamespace]:
    """Returns one view for each compute capability among the targets."""
    return [target_view(config, targets, plain) for plain in sorted({t.plain for t in targets})]


def torch_view(torch: Torch) -> SimpleNamespace:
    version = ComparableVersion(torch.identity.version)
    return SimpleNamespace(version=version, cuda=torch.cuda, cxx11_abi=torch.cxx11_abi)


def toolkit_view(version: str) -> SimpleNamespace:
    major, minor = major_minor(version)
    return SimpleNamespace(version=ComparableVersion(version), major=major, minor=minor)
