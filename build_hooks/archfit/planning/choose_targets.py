"""Chooses the GPU targets of a build."""

from dataclasses import replace

from archfit.config.settings import PYPROJECT
from archfit.gpu.compatibility import TEGRA, reach_of
from archfit.gpu.hardware import hardware_of
from archfit.gpu.targets import (
    Target,
    join,
    normalize_targets,
    parse_target,
    parse_targets,
    split_list,
)
from archfit.planning.decision import Decision
from archfit.planning.inputs import Inputs
from archfit.probes.toolkit import Toolkit
from archfit.support.errors import ArchfitError
from archfit.support.versions import major_minor

Targets = Decision[tuple[Target, ...]]

_FIRST_CUDA_WITH_SUFFIX = {"": (0, 0), "a": (12, 0), "f": (12, 9)}


def choose_targets(inputs: Inputs, toolkit: Toolkit | None) -> Targets:
    """Returns the requested targets that the project and the toolkit, if any, can build.

    An unbuildable target is an error if `archs` or the lock names it. Any other is left out.
    """
    wanted = _requested_targets(inputs, toolkit)
    origin, kept, refusals = wanted.origin, [], []
    for target in wanted.value:
        refusal = _refusal(inputs, toolkit, target)
        if refusal is None:
            kept.append(target)
        elif origin in ("archs", "lock"):
            raise ArchfitError(f"cannot build for {target}: {refusal.problem}", refusal.fix)
        else:
            refusals.append((target, refusal))
    reasons = [f"{target} ({refusal.problem})" for target, refusal in refusals]
    if not kept:
        raise ArchfitError(
            f"no target from {origin} can be built: {'; '.join(reasons) or 'there is none'}",
            refusals[-1][1].fix if refusals else "name targets, as in -C archs=9.0",
        )
    left_out = (f"left out {reason}" for reason in reasons)
    cautious = (
        f"{target} is newer than the GPUs that archfit knows; building with cautious limits"
        for target in kept
        if not hardware_of(target).known
    )
    return Decision(normalize_targets(kept), origin, (*wanted.notices, *left_out, *cautious))


def _requested_targets(inputs: Inputs, toolkit: Toolkit | None) -> Targets:
    text, origin = inputs.settings.archs, inputs.settings.origin("archs")
    lock = inputs.lock if inputs.lock and inputs.lock.targets else None
    if lock and (not text or origin in ("TORCH_CUDA_ARCH_LIST", PYPROJECT)):
        return Decision(lock.parsed_targets, "lock")
    if text and split_list(text, origin):
        named = _named_targets(inputs, toolkit, text, origin)
        if lock and not inputs.rewrites_lock:
            _require_subset_of_lock(named.value, lock.parsed_targets)
        return named
    if inputs.machine.driver.gpus:
        return _visible_targets(inputs, toolkit)
    why_no_gpu, fallback = inputs.machine.driver.why_no_gpu, inputs.project.config.fallback_archs
    if not fallback:
        raise ArchfitError(
            f"nothing names a target: {why_no_gpu}, and the project has no fallback-archs",
            "name targets, as in -C archs=9.0 or TORCH_CUDA_ARCH_LIST=9.0",
        )
    notice = (
        f"{why_no_gpu}, so building for the fallback list; naming one target "
        "(-C archs=9.0) is quicker"
    )
    return Decision(
        parse_targets(" ".join(fallback), "fallback-archs"), "fallback-archs", (notice,)
    )


def _named_targets(inputs: Inputs, toolkit: Toolkit | None, text: str, origin: str) -> Targets:
    tokens = split_list(text, origin)
    words = {token.lower() for token in tokens}
    rest = " ".join(token for token in tokens if token.lower() not in ("native", "all"))
    targets = list(parse_targets(rest, origin))
    notices: tuple[str, ...] = ()
    if "native" in words:
        if not inputs.machine.driver.gpus:
            raise ArchfitError(
                f"{origin} says native, but {inputs.machine.driver.why_no_gpu}",
                "name the targets instead, as in 9.0",
            )
        visible = _visible_targets(inputs, toolkit)
        targets, notices = [*targets, *visible.value], visible.notices
    if "all" in words:
        if toolkit is None:
            raise ArchfitError(
                f"{origin} says all, but there is no toolkit to ask yet", "name the targets"
            )
        offered = (Target(*divmod(number, 10)) for number in toolkit.capabilities)
        targets += [target for target in offered if not _refusal(inputs, toolkit, target)]
    return Decision(
        normalize_targets(targets), origin if origin == "TORCH_CUDA_ARCH_LIST" else "archs", notices
    )


def _require_subset_of_lock(named: tuple[Target, ...], locked: tuple[Target, ...]) -> None:
    outside = [target for target in named if target.plain not in {t.plain for t in locked}]
    if outside:
        raise ArchfitError(
            f"archs names {join(outside)}, but the lock covers only {join(locked)}",
            "pick among the lock's targets, or add these with `archfit lock --merge`",
        )


def _nearest_target(toolkit: Toolkit, gpu: Target) -> Target:
    """Returns the toolkit's newest target that runs on the GPU, as machine code or else as PTX."""
    if gpu.number in toolkit.capabilities:
        return gpu
    known = [Target(*divmod(number, 10)) for number in toolkit.capabilities]
    running = [target for target in known if gpu.number in reach_of(target, toolkit.version)]
    older = [replace(t, ptx=True) for t in known if t < gpu and t.number not in TEGRA]
    return max(running or older, default=gpu)


def _visible_targets(inputs: Inputs, toolkit: Toolkit | None) -> Targets:
    targets, notices = [], []
    for gpu in {gpu.target: gpu for gpu in inputs.machine.driver.gpus}.values():
        target = gpu.target
        if toolkit and (nearest := _nearest_target(toolkit, target)) != target:
            target = nearest
            notices.append(f"nvcc {toolkit.version} predates {gpu}; building {target} for it")
        targets.append(target)
    return Decision(normalize_targets(targets), "gpus", tuple(notices))


def _refusal(inputs: Inputs, toolkit: Toolkit | None, target: Target) -> ArchfitError | None:
    """Returns why the project or the toolkit cannot build the target, or None."""
    config = inputs.project.config
    if config.min_arch and target.plain < parse_target(config.min_arch, "min-arch").plain:
        return ArchfitError(
            f"{inputs.project.name} needs {config.min_arch} or later",
            "name a newer target with -C archs=..., or build with -C cuda=off",
        )
    return toolkit_refusal(toolkit, target) if toolkit else None


def toolkit_refusal(toolkit: Toolkit, target: Target) -> ArchfitError | None:
    if target.number in toolkit.capabilities:
        first = _FIRST_CUDA_WITH_SUFFIX[target.suffix]
        if major_minor(toolkit.version) >= first:
            return None
        return ArchfitError(
            f"nvcc {toolkit.version} has no `{target.suffix}` targets",
            "use CUDA {}.{} or later, or name another target".format(*first),
        )
    if target.number < min(toolkit.capabilities, default=0):
        name = "Volta" if target.major == 7 else "this GPU"
        return ArchfitError(
            f"nvcc {toolkit.version} no longer compiles for it",
            f"{name} needs a CUDA {12 if target.major >= 5 else 11} toolkit, and a torch to match",
        )
    return ArchfitError(
        f"nvcc {toolkit.version} does not know it", "use a newer toolkit, or an older target +PTX"
    )
