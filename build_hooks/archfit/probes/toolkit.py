"""Finds CUDA toolkits in their three layouts: NVIDIA's installer, conda and pip."""

import os
import platform
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from archfit.probes.compiler import NVCC_VARIABLES
from archfit.support.processes import run
from archfit.support.versions import cuda_release

SYSTEM_TOOLKITS = ("usr/local/cuda", "usr/local/cuda-*", "opt/cuda")
# From these releases on, glibc declares these functions as noexcept. That clashes with a toolkit
# that declares them without it.
NEW_IN_GLIBC = {"cospi": (2, 41), "rsqrt": (2, 42)}


@dataclass(frozen=True)
class Toolkit:
    root: Path
    version: str
    capabilities: frozenset[int]  # 75, 80, ...
    include: Path | None = None
    headers_version: str | None = None
    library_dirs: tuple[Path, ...] = ()
    max_gcc: int | None = None
    include_dirs: tuple[Path, ...] = ()  # `include` and its cccl, unless that is /usr/include
    first_unusable_glibc: tuple[int, int] | None = None

    @property
    def nvcc(self) -> Path:
        return self.root / "bin" / "nvcc"

    @property
    def from_wheels(self) -> bool:
        return self.root.parent.name == "nvidia" and self.root.name.startswith("cu")

    @property
    def is_consistent(self) -> bool:
        """Whether nvcc and the headers are from the same CUDA release."""
        return self.version.startswith(f"{self.headers_version}.")


def read_toolkit(nvcc: Path, environ: Mapping[str, str]) -> Toolkit | None:
    """Returns the toolkit of an nvcc, which may be a link or a wrapper script."""
    if not nvcc.is_file():
        return None
    steps = run([nvcc.resolve(), "--dryrun", "-E", "-x", "cu", os.devnull], environ)
    here = re.search(r"^#\$ _HERE_=(.+)$", steps.stderr, re.M)
    real = Path(here[1], "nvcc").resolve() if here else nvcc.resolve()
    version = re.search(r", V(\d+\.\d+\.\d+)", run([real, "--version"], environ).stdout)
    if not version:
        return None
    root, machine = real.parents[1], platform.machine()
    platforms = [f"{machine}-linux", *(["sbsa-linux"] if machine == "aarch64" else [])]
    bases = [*(root / "targets" / name for name in platforms), root]
    includes = [base / "include" for base in bases]
    libraries = [base / name for base in bases for name in ("lib64", "lib")]
    if root.is_relative_to("/usr/lib"):  # Debian spreads its toolkit over /usr
        includes.append(Path("/usr/include"))
        libraries.append(Path(f"/usr/lib/{machine}-linux-gnu"))
    include = next((d.resolve() for d in includes if (d / "cuda_runtime_api.h").is_file()), None)
    # A bad flag in one of these variables would make nvcc seem to support no GPU.
    without_flags = {k: v for k, v in environ.items() if k not in NVCC_VARIABLES}
    listed = run([real, "--list-gpu-code"], without_flags).stdout
    return Toolkit(
        root,
        version[1],
        frozenset(map(int, re.findall(r"sm_(\d+)", listed))),
        include,
        _headers_version(include) if include else None,
        tuple(dict.fromkeys(d.resolve() for d in libraries if d.is_dir())),
        _number_in(include / "crt" / "host_config.h", r"#if __GNUC__ > (\d+)") if include else None,
        _include_dirs(include),
        _first_unusable_glibc(include / "crt" / "math_functions.h") if include else None,
    )


def _first_unusable_glibc(header: Path) -> tuple[int, int] | None:
    """Returns the first glibc release whose declarations clash with this header's, if any.

    The toolkit's version would not tell, since users and distributions patch the header.
    """
    text = header.read_text(errors="replace") if header.is_file() else ""
    return next((v for name, v in NEW_IN_GLIBC.items() if f" {name}(double x);" in text), None)


def _include_dirs(include: Path | None) -> tuple[Path, ...]:
    if include is None or include == Path("/usr/include"):
        return ()
    return tuple(filter(Path.is_dir, (include, include / "cccl")))


def _number_in(header: Path, pattern: str) -> int | None:
    match = re.search(pattern, header.read_text(errors="replace")) if header.is_file() else None
    return int(match[1]) if match else None


def _headers_version(include: Path) -> str | None:
    number = _number_in(include / "cuda_runtime_api.h", r"#define\s+CUDART_VERSION\s+(\d+)")
    return cuda_release(number)


def find_toolkits(
    environ: Mapping[str, str], site_dirs: Iterable[Path], prefixes: Iterable[Path] = ()
) -> tuple[Toolkit, ...]:
    """Returns every toolkit that can be found, those on PATH first."""
    candidates = [Path(d, "nvcc") for d in environ.get("PATH", "").split(os.pathsep) if d]
    roots = [Path(environ["CONDA_PREFIX"])] if environ.get("CONDA_PREFIX") else []
    roots += [prefix for prefix in prefixes if (prefix / "conda-meta").is_dir()]
    roots += [root for pattern in SYSTEM_TOOLKITS for root in sorted(Path("/").glob(pattern))]
    roots += [root for site in site_dirs for root in sorted(site.glob("nvidia/cu[0-9]*"))]
    candidates += [root / "bin" / "nvcc" for root in roots]
    found: dict[Path, Toolkit] = {}
    for nvcc in dict.fromkeys(path.resolve() for path in candidates if os.path.isfile(path)):
        if nvcc.parents[1] not in found and (toolkit := read_toolkit(nvcc, environ)):
            found.setdefault(toolkit.root, toolkit)
    return tuple(found.values())
