"""Finds how many CPUs and how much memory this process may use, within any container's limits."""

import math
import os
import platform
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Limits:
    cpus: int
    memory: int  # bytes
    cpu_model: str = ""


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _cgroups(root: Path) -> Iterator[Path]:
    """Yields this process's cgroups, v1 or v2, and their ancestors: any may set the limit."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        own = Path(path.lstrip("/"))
        for level in (own, *own.parents):
            yield root / "sys/fs/cgroup" / controllers / level


def probe_limits(root: Path = Path("/")) -> Limits:
    cpus = len(os.sched_getaffinity(0))
    available = re.search(r"MemAvailable:\s+(\d+)", _read(root / "proc/meminfo"))
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    memory = int(available[1]) * 1024 if available else physical
    for group in _cgroups(root):
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            if (limit := _read(group / name)).isdigit():
                memory = min(memory, int(limit))
        quota = _read(group / "cpu.max").split() or [
            _read(group / "cpu.cfs_quota_us"),
            _read(group / "cpu.cfs_period_us"),
        ]
        if all(map(str.isdigit, quota)):
            cpus = min(cpus, math.ceil(int(quota[0]) / int(quota[1])))
    model = re.search(r"model name\s*: (.+)", _read(root / "proc/cpuinfo"))
    return Limits(max(cpus, 1), memory, model[1] if model else platform.machine())
