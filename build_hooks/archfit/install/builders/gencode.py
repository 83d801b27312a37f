"""Narrows the architectures in a package's nvcc flags to those that the targets need."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from archfit.config.flags import parse
from archfit.gpu.compatibility import reach_of
from archfit.gpu.targets import Target, gencode_flags, normalize_targets, parse_target

_OPTIONS = "-gencode|--generate-code|-arch|--gpu-architecture|-code|--gpu-code"
_NAME = re.compile(r"(sm|compute|lto)_(\d+[af]?)")
_MOST_SPECIFIC_LAST = ("", "f", "a")


@dataclass(frozen=True, order=True)
class Code:
    """Describes one output of nvcc, as in `-gencode=arch=compute_80,code=sm_86`."""

    source: Target  # the virtual architecture, which the source is compiled as
    kind: str  # "sm" for machine code, "compute" for PTX, or "lto"
    target: Target

    @property
    def flag(self) -> str:
        source, target = (f"{t.number}{t.suffix}" for t in (self.source, self.target))
        return f"-gencode=arch=compute_{source},code={self.kind}_{target}"

    @property
    def as_target(self) -> Target:
        return replace(self.target, ptx=self.kind == "compute")


@dataclass(frozen=True)
class Selection:
    """Holds the outputs of nvcc that were chosen for an extension."""

    codes: tuple[Code, ...]
    added: tuple[Target, ...] = ()  # targets to build for that the package's flags do not cover
    unserved: tuple[Target, ...] = ()  # targets left out, as the code is only for other GPUs
    # Each source has its own outputs here if the script gives each its own flags.
    by_source: Mapping[str, tuple[Code, ...]] = field(default_factory=dict)

    @property
    def targets(self) -> tuple[Target, ...]:
        return normalize_targets(code.as_target for code in self.codes)


def _names(text: str) -> list[tuple[str, Target]]:
    return [(kind, parse_target(n, "the package's nvcc flags")) for kind, n in _NAME.findall(text)]


def _codes(architecture: str, outputs: str) -> Iterator[Code]:
    """Yields the outputs for the values of an `-arch` and `-code` pair.

    `native` and `all` yield nothing, which leaves the choice to the targets.
    """
    for kind, source in _names(architecture)[:1]:
        usual = [(kind, source), ("compute", source)]  # what -arch alone stands for
        yield from (Code(source, *output) for output in _names(outputs) or dict.fromkeys(usual))
        if kind == "sm" and source.suffix and not _names(outputs):
            yield Code(source.plain, "compute", source.plain)  # nvcc adds it for later GPUs


def split_codes(nvcc_flags: Sequence[str]) -> tuple[list[Code], list[str]]:
    """Returns the outputs that nvcc's flags ask for, and the remaining flags."""
    codes: list[Code] = []
    others: list[str] = []
    architecture, outputs = "", ""
    for name, value, words in parse(nvcc_flags, _OPTIONS):
        if not name:
            others += words
        elif name in ("-gencode", "--generate-code"):
            before, _, after = value.partition("code=")
            codes += _codes(before, after)
        elif name in ("-arch", "--gpu-architecture"):
            architecture = value
        else:
            outputs += f",{value}"
    return [*codes, *_codes(architecture, outputs)], others


def codes_for(targets: Sequence[Target]) -> list[Code]:
    return split_codes(gencode_flags(targets))[0]


def _closest(codes: Sequence[Code], target: Target) -> list[Code]:
    """Returns the best of the outputs that run on the target.

    Machine code beats PTX, and after that the newest and most specific architecture wins.
    """

    def rank(code: Code) -> tuple[bool, int, int]:
        specific = _MOST_SPECIFIC_LAST.index(code.target.suffix)
        return code.kind != "compute", code.target.number, specific

    running = [code for code in codes if target.number in reach_of(code.as_target)]
    return [code for code in running if rank(code) == max(map(rank, running))]


def _codes_for_target(codes: Sequence[Code], target: Target) -> list[Code]:
    """Returns the outputs to build for one target, or none if nothing in `codes` runs on it."""
    kept = _closest(codes, target)
    if kept and kept[0].kind == "compute":  # Compile the PTX now, to spare the driver's JIT.
        real = replace(target.plain, suffix=kept[0].target.suffix)
        kept = [Code(kept[0].source, "sm", real)]
    if kept and target.ptx:
        # Later GPUs cannot run the PTX of an `a` or `f` architecture, so prefer a plain one.
        plain = [c.source for c in codes if not c.source.suffix and c.source <= target.plain]
        source = kept[0].source
        source = max(plain, default=source) if source.suffix else source
        kept.append(Code(source, "compute", source))
    return kept


def select_codes(
    offered: Sequence[Code], targets: Sequence[Target], capabilities: Collection[int]
) -> Selection:
    """Chooses outputs for the targets, given those that the package's flags ask for.

    `capabilities` are the compute capabilities that the toolkit can compile for.
    """
    usable = [code for code in offered if code.source.number in capabilities]
    is_for_particular_gpus = bool(offered) and all(code.source.suffix for code in offered)
    kept: list[Code] = []
    added, unserved = [], []
    for target in targets:
        if serving := _codes_for_target(usable, target):
            kept += serving
        elif is_for_particular_gpus:
            unserved.append(target)
        else:
            added.append(target)
    # Even if it serves no target, the module is built, because the package may import it.
    kept = [*kept, *codes_for(added)] or usable[:1]
    return Selection(tuple(sorted(set(kept))), tuple(added if offered else ()), tuple(unserved))


def select_for_each(
    offered: Mapping[str, Sequence[Code]], targets: Sequence[Target], capabilities: Collection[int]
) -> Selection:
    """Chooses outputs for each source of an extension whose sources have their own flags.

    A target that one source already covers is not added to the others, unless the toolkit supports
    none of their own architectures.
    """
    served = {t for t in targets for codes in offered.values() if _codes_for_target(codes, t)}
    chosen = {}
    for source, codes in offered.items():
        is_usable = any(code.source.number in capabilities for code in codes)
        own = [t for t in targets if _codes_for_target(codes, t) or not (is_usable and t in served)]
        chosen[source] = select_codes(codes, own, capabilities)
    codes = sorted({code for each in chosen.values() for code in each.codes})
    return Selection(
        tuple(codes),
        normalize_targets(target for each in chosen.values() for target in each.added),
        tuple(target for target in targets if not _codes_for_target(codes, target)),
        {source: each.codes for source, each in chosen.items()},
    )
