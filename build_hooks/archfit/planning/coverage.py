"""Checks that at least one extension, and one kernel, is built for every target."""

from collections.abc import Sequence
from dataclasses import replace

from archfit.config.declarations import Extension, Source, suffix_of
from archfit.config.project import uses_cuda
from archfit.config.validation import COMPILED_SUFFIXES
from archfit.gpu.targets import Target, join, split_list
from archfit.planning.plan import Plan
from archfit.support.errors import ArchfitError

Pairs = list[tuple[Extension, Source]]


def _enabled_cuda_sources(plan: Plan, declared: Sequence[Extension]) -> Pairs:
    """Returns the CUDA extensions' sources, except those that the user's options turn off."""
    allows = plan.condition_context.options_allow
    return [
        (extension, source)
        for extension in declared
        if uses_cuda(extension) and allows(extension.when)
        for source in extension.sources
        if allows(source.when) and suffix_of(source.path) in COMPILED_SUFFIXES
    ]


def _unserved_targets(plan: Plan, pairs: Pairs) -> list[Target]:
    """Returns the targets for which none of these sources is built."""

    def is_served(target: Target) -> bool:
        alone = replace(plan, targets=(target,))
        return any(not alone.why_left_out(*pair) for pair in pairs)

    return [target for target in plan.targets if pairs and not is_served(target)]


def _must_stop(plan: Plan, unserved: list[Target]) -> bool:
    """Returns whether the unserved targets are an error rather than a warning.

    Any target that `archs` names must be served. A list that is not written for this build (`all`,
    the lock or TORCH_CUDA_ARCH_LIST) is an error only if none of it is served.
    """
    origin = plan.origins["targets"]
    if origin == "archs" and "all" not in split_list((plan.settings.archs or "").lower(), origin):
        return True
    is_named = origin in ("archs", "lock", "TORCH_CUDA_ARCH_LIST")
    return is_named and len(unserved) == len(plan.targets)


def check_coverage(plan: Plan, declared: Sequence[Extension]) -> list[str]:
    """Raises for a named target that no extension serves. Returns warnings about other gaps.

    `declared` are the extensions before groups of flags are merged in, so that a shared CUDA macro
    does not make a C++ extension count as serving a GPU.
    """
    wanted, notices = _enabled_cuda_sources(plan, declared), []
    if unserved := _unserved_targets(plan, wanted):
        alone = replace(plan, targets=tuple(unserved))
        reasons = {extension.name: alone.why_left_out(extension, s) for extension, s in wanted}
        problem = "\n  ".join(
            [
                f"no extension of {plan.project.name} serves {join(unserved)}:",
                *(f"{name}: {reason}" for name, reason in reasons.items()),
            ]
        )
        if _must_stop(plan, unserved):
            raise ArchfitError(
                problem, "name other targets with -C archs=..., or build with -C cuda=off"
            )
        notices.append(f"warning: {problem}")
    kernels = [pair for pair in wanted if suffix_of(pair[1].path) == ".cu"]
    if without := [target for target in _unserved_targets(plan, kernels) if target not in unserved]:
        notices.append(f"warning: no kernel is compiled for {join(without)}; see archfit plan")
    return notices
