"""What the builders of packages that must fit the machine have in common."""

from dataclasses import dataclass, field
from pathlib import Path

from archfit.adopting.builder import Builder
from archfit.gpu.targets import Target


@dataclass
class Made:
    """What a build turned out to use."""

    targets: tuple[Target, ...] = ()
    compiled_for: tuple[Target, ...] = ()  # empty without device code
    toolchain: dict[str, str] = field(default_factory=dict)
    sources: set[Path] = field(default_factory=set)  # with the headers that they may include
    flags: list[str] = field(default_factory=list)


class FittingBuilder(Builder):
    fits_the_machine = sees_torch = True
    made: Made

    def shaping_settings(self) -> dict[str, str]:
        """Those that change this package's wheel, beyond the ones that change every wheel."""
        return {}
