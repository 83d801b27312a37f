"""Compares versions, and maps a torch version to its CUDA release and C++ standard."""

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import InvalidVersion, Version

from archfit.support.errors import ArchfitError

# The CUDA version of PyPI's torch wheel, by the first torch release that used it.
_PYPI_CUDA = {
    "1.0": "10.2",
    "1.13": "11.7",
    "2.1": "12.1",
    "2.5": "12.4",
    "2.7": "12.6",
    "2.8": "12.8",
    "2.11": "13.0",
    "2.16": "13.2",
}


def parse_version(text: str, where: str = "a version") -> Version:
    try:
        return Version(text)
    except InvalidVersion as error:
        raise ArchfitError(f"{where} is {text!r:.80}", "write a version like 2.14.1") from error


def parse_range(text: str, where: str = "a version range") -> SpecifierSet:
    try:
        return SpecifierSet(text)
    except InvalidSpecifier as error:
        raise ArchfitError(f"{where} is {text!r:.80}", "write a range like >=2.4") from error


def release_of(version: str) -> Version:
    """Returns the base release: 2.9.0 for 2.9.0.dev20250902+cu128.

    A nightly counts as its release, since it has that release's interface.
    """
    return Version(parse_version(version).base_version)


def satisfies(version: str, version_range: str) -> bool:
    return parse_range(version_range).contains(release_of(version))


def is_in_range(version: str, version_range: str) -> bool:
    """Returns whether a version is in a range, comparing only as many places as each bound has.

    At least two places count. So 12.4.131 is both `<=12.4` and `==12.4`.
    """
    release = (*parse_version(version).release, 0, 0)
    return all(
        clause.contains(".".join(map(str, release[: max(2, clause.version.count(".") + 1)])))
        for clause in parse_range(version_range)
    )


def major_minor(version: str) -> tuple[int, int]:
    parsed = parse_version(version)
    return parsed.major, parsed.minor


def cuda_release(number: int | None) -> str | None:
    """Turns the number that CUDA's driver and headers use, such as 12040, into "12.4"."""
    return f"{number // 1000}.{number % 1000 // 10}" if number else None


def cxx_standard_for(torch_version: str) -> int:
    return 20 if satisfies(torch_version, ">=2.12") else 17


def expected_cuda(torch_version: str) -> str | None:
    """Returns the CUDA release that a torch version will have once it is installed."""
    local = parse_version(torch_version).local or ""
    if local == "cpu":
        return None
    if local.startswith("cu") and local[2:].isdigit():
        return f"{local[2:-1]}.{local[-1]}"
    matches = [cuda for first, cuda in _PYPI_CUDA.items() if satisfies(torch_version, f">={first}")]
    return matches[-1] if matches else None


class ComparableVersion(str):
    """A version that templates compare by release: `torch.version >= "2.9"`."""

    __slots__ = ()

    def __lt__(self, other: str) -> bool:
        return release_of(str(self)) < release_of(other)

    def __gt__(self, other: str) -> bool:
        return release_of(str(self)) > release_of(other)

    def __le__(self, other: str) -> bool:
        return not self > other

    def __ge__(self, other: str) -> bool:
        return not self < other
