"""Between plans and locks: writing one, and holding a build to one."""

import shlex
from collections.abc import Mapping
from typing import Any

from archfit.config.lock import FORMAT, HOST, Lock, Tuning, differences
from archfit.config.validation import check_cases
from archfit.gpu.targets import Target
from archfit.planning.fingerprint import source_hash
from archfit.planning.inputs import Inputs
from archfit.planning.plan import Plan
from archfit.support.errors import ArchfitError


def lock_of(plan: Plan) -> Lock:
    return Lock(
        FORMAT,
        tuple(map(str, plan.targets)),
        plan.torch.identity if plan.torch else None,
        plan.toolkit.version if plan.toolkit else None,
        plan.cutlass.version if plan.cutlass else None,
        plan.compiler.version,
        dict(plan.options),
        plan.tuning,
    )


def locked_tuning(
    inputs: Inputs, targets: tuple[Target, ...], options: Mapping[str, Any]
) -> Tuning:
    """The lock's choices for these targets, provided that they were measured on these sources."""
    wanted = {HOST, *(str(target.plain) for target in targets)}
    tunables, tuning, stale = inputs.project.config.tunables, {}, []
    for name, tables in (inputs.lock.tuning if inputs.lock else {}).items():
        kept = {key: table for key, table in tables.items() if key in wanted}
        if not kept:
            continue
        tuning[name] = kept
        current = source_hash(inputs.project, name, options) if name in tunables else "absent"
        for key, table in kept.items():
            if table.source != current or not table.choices:
                stale.append(f"{name} on {key}: {table.source[:8]} in the lock, {current[:8]} here")
            else:
                check_cases(name, tunables[name], (choice.case for choice in table.choices))
    if stale:
        raise ArchfitError(
            "\n  ".join(["the lock was measured on other kernel sources:", *stale]),
            "tune again with `archfit tune` on each kind of GPU, "
            "or check out the sources and options that the lock was made with",
        )
    return tuning


def check_against_lock(inputs: Inputs, lock: Lock, plan: Plan) -> tuple[str, ...]:
    """Raises at a difference that matters, and returns notices about the others."""
    here = lock_of(plan)
    unknowable = () if plan.cuda and not plan.missing else ("toolkit", "cutlass")
    found = [
        line
        for line in differences(lock, here, ("in the lock", "here"))
        if not line.startswith(unknowable)
    ]
    if found:
        raise ArchfitError(
            "\n  ".join([f"this build differs from the lock {inputs.settings.lock}:", *found]),
            "install the lock's versions, or move the lock to these and keep its tuning: "
            f"archfit lock --update --lock {shlex.quote(str(inputs.settings.lock))}",
        )
    if lock.compiler == here.compiler:
        return ()
    return (
        f"warning: the host compiler is {here.compiler} and the lock's was {lock.compiler}; "
        "the wheel's bytes will differ",
    )
