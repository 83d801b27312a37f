"""The Plan holds every decision and its origin. Nothing after it reads the environment."""

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from archfit.config.flags import compilers_in_one_nvcc
from archfit.config.lock import TuningTable
from archfit.config.settings import Settings
from archfit.planning.render_plan import RenderPlan
from archfit.planning.standard import least_standard
from archfit.planning.units import WITH_TORCH_AND_CUDA_GB, Unit, memory_of, units_of
from archfit.probes.compiler import Compiler, EnvironmentFlags
from archfit.probes.cutlass import Cutlass
from archfit.probes.environments import Environment
from archfit.probes.gpus import Gpu
from archfit.probes.libraries import Library
from archfit.probes.limits import Limits
from archfit.probes.machine import BuildTools
from archfit.probes.toolkit import Toolkit
from archfit.support.errors import ArchfitError

_RESERVED_GB = 0.5  # memory left for the installer and archfit itself
_MOST_JOBS = 4096


def _how_many_fit(sizes: Iterable[float], room: float, most: int) -> int:
    """Returns how many jobs fit in `room`, from 1 to `most`, if the largest run together."""
    largest = sorted(sizes, reverse=True)
    padded = itertools.chain(largest, itertools.repeat(largest[-1]))
    totals = itertools.accumulate(itertools.islice(padded, min(most, _MOST_JOBS)))
    return max(1, sum(total <= room for total in totals))


@dataclass(frozen=True)
class StaleTable:
    """A tuning table in the lock that does not match the project, and so must not be built."""

    name: str
    key: str  # the capability, or "host"
    table: TuningTable
    reason: str
    is_gone: bool = False  # the project does not tune it, so it cannot be measured again

    def __str__(self) -> str:
        return f"{self.name} on {self.key}: {self.reason}"


@dataclass(frozen=True)
class Plan(RenderPlan):
    stale: tuple[StaleTable, ...]  # the lock's tables that were left out of `tuning`
    settings: Settings
    origins: Mapping[str, str]  # what decided each of torch, cuda, targets and toolkit
    toolkit: Toolkit | None
    cutlass: Cutlass | None
    cuda_libraries: Mapping[str, Library]  # those that were found, by the name after -l
    compiler: Compiler
    cuda_host_compiler: Compiler
    glibc: tuple[int, int] | None  # as nvcc's host compiler sees it
    launcher: tuple[str, ...]
    flags: EnvironmentFlags
    tools: BuildTools
    limits: Limits
    gpus: tuple[Gpu, ...]  # empty unless a decision needed the driver
    environment: Environment  # where tuning workers and the load check run
    environ: Mapping[str, str]  # the compilers' environment variables
    build_dir: Path
    cache_dir: Path
    missing: tuple[str, ...]  # requirements that are not installed
    dependency_files: tuple[Path, ...] = ()  # shared libraries or wheels of its dependencies

    @property
    def cxx_standard(self) -> int:
        return least_standard(self.torch)

    @property
    def toolkit_version(self) -> str | None:
        return self.toolkit.version if self.toolkit else None

    def threads_of(self, unit: Unit) -> int:
        """Returns how many compilers run at once to compile this unit."""
        if unit.suffix != ".cu":
            return 1
        flags = [*self.flags.nvcc_first, *unit.extension.nvcc_flags, *self.flags.nvcc_last]
        return compilers_in_one_nvcc(flags, len(unit.targets), self.limits.cpus)

    def memory_of(self, unit: Unit) -> float:
        """Returns the GB that compiling this unit takes, with lean headers if they apply.

        A compile that falls back on the full headers needs more, and is retried if it runs out.
        """
        return memory_of(self, unit, self.has_lean_headers(is_cuda=unit.suffix == ".cu"))

    def has_lean_headers(self, is_cuda: bool) -> bool:
        """Returns whether CUDA (or C++) sources may be compiled with lean headers.

        They never are with a launcher such as ccache, whose own cache needs the usual command.
        """
        host = self.cuda_host_compiler if is_cuda else self.compiler
        # Before gcc 12, preprocessing as a step of its own moves a macro's `_Pragma`, which can
        # change a layout. nvcc always takes that step, so its sources come out the same.
        is_faithful = host.kind == "gcc" and (is_cuda or (host.major or 0) >= 12)
        return self.settings.lean_headers and not self.launcher and is_faithful

    @property
    def jobs(self) -> int:
        units = (unit for unit in units_of(self) if unit.is_compiled)
        return self.jobs_for((self.memory_of(unit), self.threads_of(unit)) for unit in units)

    @property
    def jobs_for_unknown_sources(self) -> int:
        return self.jobs_for([(WITH_TORCH_AND_CUDA_GB, 1)])

    def jobs_for(self, demands: Iterable[tuple[float, int]]) -> int:
        """Returns how many steps fit the cores and the memory, even if the largest run together.

        Each demand is the GB of one compiler, and how many compilers the step runs.
        """
        demands = list(demands) or [(1.0, 1)]
        most = self.settings.jobs or self.limits.cpus
        jobs = _how_many_fit([threads for _, threads in demands], most, most)
        if self.settings.jobs:
            return jobs
        gigabytes = [memory * threads for memory, threads in demands]
        return _how_many_fit(gigabytes, self.limits.memory / 1e9 - _RESERVED_GB, jobs)

    def require_installed(self) -> None:
        if self.missing:
            requirements = " ".join(f"'{requirement}'" for requirement in self.missing)
            raise ArchfitError(
                f"the build needs {', '.join(self.missing)}, which this environment lacks",
                f"pip install {requirements}, or let pip fetch them by dropping "
                "--no-build-isolation",
            )
