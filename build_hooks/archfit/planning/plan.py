"""The Plan holds every decision and its origin. Nothing after it reads the environment."""

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from archfit.config.lock import Measured
from archfit.config.settings import Settings
from archfit.planning.blueprint import Blueprint
from archfit.planning.standard import least_standard
from archfit.planning.units import memory_of, units_of
from archfit.probes.compiler import AmbientFlags, Compiler
from archfit.probes.cutlass import Cutlass
from archfit.probes.environments import Environment
from archfit.probes.gpus import Gpu
from archfit.probes.libraries import Library
from archfit.probes.limits import Limits
from archfit.probes.machine import BuildTools
from archfit.probes.toolkit import Toolkit
from archfit.support.errors import ArchfitError

_RESERVED_GB = 0.5  # for the installer and archfit


@dataclass(frozen=True)
class Stale:
    """One of the lock's tables that must not be built."""

    name: str
    key: str  # the capability, or "host"
    table: Measured
    reason: str
    is_gone: bool = False  # there is nothing to measure again

    def __str__(self) -> str:
        return f"{self.name} on {self.key}: {self.reason}"


@dataclass(frozen=True)
class Plan(Blueprint):
    stale: tuple[Stale, ...]  # left out of `tuning`
    settings: Settings
    origins: Mapping[str, str]  # of torch, cuda, targets and toolkit
    toolkit: Toolkit | None
    cutlass: Cutlass | None
    cuda_libraries: Mapping[str, Library]  # those that were found, by the name after -l
    compiler: Compiler
    cuda_host_compiler: Compiler
    launcher: tuple[str, ...]
    flags: AmbientFlags
    tools: BuildTools
    limits: Limits
    gpus: tuple[Gpu, ...]  # empty unless a decision needed the driver
    environment: Environment  # where tuning workers run
    environ: Mapping[str, str]  # what compilers run with
    build_dir: Path
    cache_dir: Path
    missing: tuple[str, ...]  # requirements that are not installed

    @property
    def cxx_standard(self) -> int:
        return least_standard(self.torch)

    @property
    def jobs(self) -> int:
        return self.jobs_for(memory_of(self, unit) for unit in units_of(self) if unit.is_compiled)

    def jobs_for(self, gigabytes: Iterable[float]) -> int:
        """As many as the cores allow, and as fit in memory even if the largest run together."""
        if self.settings.jobs:
            return self.settings.jobs
        largest = sorted(gigabytes, reverse=True) or [1.0]
        padded = itertools.chain(largest, itertools.repeat(largest[-1]))
        totals = itertools.accumulate(itertools.islice(padded, self.limits.cpus))
        return max(1, sum(total <= self.limits.memory / 1e9 - _RESERVED_GB for total in totals))

    def require_installed(self) -> None:
        if self.missing:
            requirements = " ".join(f"'{requirement}'" for requirement in self.missing)
            raise ArchfitError(
                f"the build needs {', '.join(self.missing)}, which this environment lacks",
                f"pip install {requirements}, or let pip fetch them by dropping "
                "--no-build-isolation",
            )
