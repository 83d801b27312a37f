"""Finds the installed extensions that do not fit this torch or these GPUs: `archfit check`."""

import shlex
import shutil
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.metadata import Distribution
from typing import Any

from packaging.requirements import Requirement

from archfit.adopting.binaries import device_targets, links_to_torch, missing_from_torch
from archfit.adopting.node import Node
from archfit.adopting.records import files_of, is_prebuilt, record_of, requirement_of
from archfit.gpu.compatibility import reach_of
from archfit.gpu.targets import Target, join, parse_targets, tidy
from archfit.probes.torch import describe_recorded
from archfit.support.versions import major_minor

_PARTS_OF_TORCH = ("nvidia-", "triton", "pytorch-triton")


@dataclass(frozen=True)
class Misfit:
    distribution: Distribution
    reason: str
    targets: tuple[Target, ...] = ()  # what it was built for
    settings: Mapping[str, str] = field(default_factory=dict)  # what that build was told
    needs_another_release: bool = False

    @property
    def arguments(self) -> list[str]:
        """For `archfit install`."""
        name, source = self.distribution.name, requirement_of(self.distribution)
        if not is_prebuilt(self.distribution):
            return source
        return [name] if self.needs_another_release else [f"--no-binary={name}", *source]


def unserved(
    compiled_for: Collection[Target], gpus: Iterable[Target], cuda: str | None
) -> list[Target]:
    return [gpu for gpu in gpus if not any(gpu.number in reach_of(t, cuda) for t in compiled_for)]


def _gpu_reason(
    compiled_for: Collection[Target], gpus: Iterable[Target], cuda: str | None
) -> str | None:
    if missed := unserved(compiled_for, gpus, cuda):
        return f"built for {join(tidy(compiled_for)) or 'no GPU'}, not for {join(missed)}"
    return None


def _unmet_by_stable_abi(record: Mapping[str, Any], node: Node) -> str | None:
    """The rule of `check()` in `_archfit.py`, which is not run: that would import torch."""
    stable, torch = record["stable_abi"], node.machine.torch
    if torch is None or major_minor(torch.version) < major_minor(stable["torch"]):
        return f"torch {stable['torch']} or later"
    if not torch.cuda:
        return "a CUDA build of torch" if stable["needs_cuda_torch"] else None
    cuda = major_minor(torch.cuda)[0]
    if stable["cuda_major"] not in (None, cuda):
        return f"a torch for CUDA {stable['cuda_major']}"
    own = major_minor(record["toolkit"]["version"])[0] if record["toolkit"] else 0
    driver = node.machine.driver.version if cuda < own else None
    if driver and major_minor(driver)[0] < own:
        return f"a driver for CUDA {own}, not {major_minor(driver)[0]}"
    return None


def _torch_reason(record: Mapping[str, Any], node: Node) -> str | None:
    torch = node.machine.torch
    # Earlier releases wrote no such key, though a project's own `record` table may have.
    if isinstance(stable := record.get("stable_abi"), dict) and "needs_cuda_torch" in stable:
        needed = _unmet_by_stable_abi(record, node)
        return needed and f"needs {needed}; this torch is {torch or 'none'}"
    if record["torch"] and record["torch"] != (torch and torch.as_recorded):
        return f"built for torch {describe_recorded(record['torch'])}; this is {torch or 'none'}"
    return None


def _by_record(
    distribution: Distribution, record: Mapping[str, Any], node: Node, gpus: Sequence[Target]
) -> Misfit | None:
    targets, compiled_for = (
        parse_targets(" ".join(record[key]), distribution.name)
        for key in ("targets", "compiled_for")
    )
    reason = _torch_reason(record, node)
    wants_gpus = compiled_for or (record.get("lacks_kernels") and "cuda" not in record["settings"])
    if wants_gpus and not reason:
        reason = _gpu_reason(compiled_for, gpus, (record.get("toolkit") or {}).get("version"))
    return Misfit(distribution, reason, targets, record["settings"]) if reason else None


def _by_binaries(distribution: Distribution, node: Node, gpus: Sequence[Target]) -> Misfit | None:
    """For what archfit did not build."""
    torch = node.machine.torch
    binaries = list(filter(links_to_torch, files_of(distribution, ".so")))
    if torch is None or not binaries:
        return None
    targets = tidy(target for binary in binaries for target in device_targets(binary))
    for needed in map(Requirement, distribution.requires or ()):
        applies = needed.name == "torch" and not needed.marker
        if applies and not needed.specifier.contains(torch.version, prereleases=True):
            reason = f"needs {needed}; this is {torch.version}"
            return Misfit(distribution, reason, needs_another_release=True)
    missing = (missing_from_torch(binary, torch, node.environ) for binary in binaries)
    if name := next(filter(None, missing), None):
        return Misfit(distribution, f"needs {name:.60}, which torch {torch.version} lacks")
    lacking = _gpu_reason(targets, gpus, torch.cuda) if targets else None
    return Misfit(distribution, lacking) if lacking else None


def misfits(node: Node, gpus: Sequence[Target], names: Collection[str] | None) -> list[Misfit]:
    """Among the packages with these canonical names, or among all."""
    found = []
    for name, distribution in sorted(node.interpreter.installed().items()):
        is_torchs = name == "torch" or name.startswith(_PARTS_OF_TORCH)
        if is_torchs or (names is not None and name not in names):
            continue
        if record := record_of(distribution):
            found.append(_by_record(distribution, record, node, gpus))
        else:
            found.append(_by_binaries(distribution, node, gpus))
    return list(filter(None, found))


def rebuild_command(found: Sequence[Misfit], node: Node, gpus: Sequence[Target]) -> str:
    """It keeps the targets and options that the first builds were given."""
    python = node.interpreter.executable
    script = shutil.which("archfit", path=node.environ.get("PATH"))
    words = ["archfit"] if script else [sys.executable, "-m", "archfit"]
    words += ["install", *(["--python", python] if python != sys.executable else [])]
    kept = (t for misfit in found if "archs" in misfit.settings or not gpus for t in misfit.targets)
    if targets := tidy([*gpus, *kept]):
        words += ["--archs", ",".join(map(str, targets))]
    options = {key: value for misfit in found for key, value in misfit.settings.items()}
    options.pop("archs", None)
    if not all("cuda" in misfit.settings for misfit in found):
        options.pop("cuda", None)
    words += [word for key, value in options.items() for word in ("-C", f"{key}={value}")]
    return shlex.join([*words, *(word for misfit in found for word in misfit.arguments)])
