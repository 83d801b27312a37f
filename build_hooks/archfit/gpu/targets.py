"""Parses and formats GPU targets, such as those in TORCH_CUDA_ARCH_LIST."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from archfit.support.errors import ArchfitError

MAX_TARGETS = 32
MAX_LIST_LENGTH = 4096

Capability = tuple[int, int]

# The targets that torch gives each architecture's name.
_NAMED = {
    "kepler": "3.5+PTX",
    "kepler+tesla": "3.7",
    "maxwell": "5.0 5.2+PTX",
    "maxwell+tegra": "5.3",
    "pascal": "6.0 6.1+PTX",
    "volta": "7.0+PTX",
    "volta+tegra": "7.2",
    "turing": "7.5+PTX",
    "ampere": "8.0 8.6+PTX",
    "ampere+tegra": "8.7",
    "ada": "8.9+PTX",
    "hopper": "9.0+PTX",
    "blackwell": "10.0 10.3 12.0 12.1+PTX",
    "blackwell+tegra": "11.0",
    "rubin": "10.7+PTX",
}
_TOKEN = re.compile(r"(?:(?:sm|compute)_?)?([1-9]\d{0,2})(?:\.(\d))?([af]?)(\+ptx)?", re.ASCII)


@dataclass(frozen=True, order=True)
class Target:
    major: int
    minor: int
    suffix: str = ""  # "a": this capability alone; "f": its family
    ptx: bool = False

    @property
    def capability(self) -> Capability:
        return self.major, self.minor

    @property
    def number(self) -> int:
        return self.major * 10 + self.minor

    @property
    def plain(self) -> "Target":
        """The same capability with no suffix and no PTX."""
        return Target(self.major, self.minor)

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}{self.suffix}{'+PTX' if self.ptx else ''}"


def parse_target(token: str, where: str) -> Target:
    match = _TOKEN.fullmatch(token.strip().lower())
    if match:
        digits, minor, suffix, ptx = match.groups()
        # Without a point, 86 is 8.6 and 120 is 12.0, but 8 and 12 are whole majors.
        packed = minor is None and int(digits) >= 30
        major, minor = divmod(int(digits), 10) if packed else (int(digits), int(minor or 0))
        if major < 30 and major >= {"": 1, "a": 9, "f": 10}[suffix]:
            return Target(major, minor, suffix, bool(ptx))
    raise ArchfitError(
        f"{token!r:.80} in {where} is not a GPU target",
        "write targets like 8.6, 9.0a, 12.0f or 9.0+PTX (a exists from 9.0, f from 10.0), "
        "a name like Ampere, or native or all; cuda=off builds without CUDA",
    )


def split_list(text: str, where: str) -> list[str]:
    if len(text) > MAX_LIST_LENGTH:
        raise ArchfitError(
            f"{where} is {len(text)} characters long; the limit is {MAX_LIST_LENGTH}",
            "name only the GPUs you use",
        )
    return re.findall(r"""[^\s;,"']+""", text)


def parse_targets(text: str, where: str) -> tuple[Target, ...]:
    tokens = (
        part
        for token in split_list(text, where)
        for part in _NAMED.get(token.lower(), token).split()
    )
    targets = normalize_targets(parse_target(token, where) for token in tokens)
    if len(targets) > MAX_TARGETS:
        raise ArchfitError(
            f"{where} names {len(targets)} targets; the limit is {MAX_TARGETS}",
            "name only the GPUs you use",
        )
    return targets


def normalize_targets(targets: Iterable[Target]) -> tuple[Target, ...]:
    """Sorts targets and drops repeats, including a target that is also listed with +PTX."""
    distinct = set(targets)
    return tuple(sorted(t for t in distinct if t.ptx or replace(t, ptx=True) not in distinct))


def join(targets: Iterable[Target]) -> str:
    return ", ".join(map(str, targets))


def gencode_flags(targets: Sequence[Target]) -> list[str]:
    flags = []
    for target in targets:
        arch = f"{target.number}{target.suffix}"
        # nvcc refuses sm_100 beside sm_100f, which runs on the same GPUs.
        has_family_twin = not target.suffix and any(
            other.suffix == "f" and other.plain == target.plain for other in targets
        )
        if not has_family_twin:
            flags.append(f"-gencode=arch=compute_{arch},code=sm_{arch}")
        if target.ptx:
            flags.append(f"-gencode=arch=compute_{arch},code=compute_{arch}")
    return flags
