"""Matches targets against the `archs` patterns that say which GPUs a source is compiled for."""

import operator
from collections.abc import Iterable, Sequence
from dataclasses import replace

from archfit.gpu.compatibility import reach_of
from archfit.gpu.targets import Target, normalize_targets, parse_target

_COMPARISONS = {
    ">=": operator.ge,
    "<=": operator.le,
    "==": operator.eq,
    ">": operator.gt,
    "<": operator.lt,
}


def select(patterns: Sequence[str], targets: Iterable[Target]) -> tuple[Target, ...]:
    """Returns the targets to compile a source for, given its patterns: all, if it has none."""
    if not patterns:
        return tuple(targets)
    found = []
    for target in targets:
        matches = list(filter(None, (_match(pattern, target) for pattern in patterns)))
        # Later GPUs cannot run an `a` or `f` target, so PTX is kept too if a pattern allows it.
        found += [*matches[:1], *(match for match in matches if match.ptx)]
    return normalize_targets(found)


def _match(pattern: str, target: Target) -> Target | None:
    """Returns the target as the pattern would compile it, such as 9.0a for 9.0, or else None."""
    where = f"the archs pattern {pattern!r}"
    if not pattern.lstrip().startswith(tuple(_COMPARISONS)):
        named = replace(parse_target(pattern, where), ptx=False)
        if named.suffix == "f":
            return (
                named if target.major == named.major and target.number in reach_of(named) else None
            )
        if named.capability != target.capability:
            return None
        return named if named.suffix else target
    verdicts = []
    for clause in map(str.strip, pattern.split(",")):
        sign = next((sign for sign in _COMPARISONS if clause.startswith(sign)), "==")
        bound = parse_target(clause.removeprefix(sign), where)
        verdicts.append(_COMPARISONS[sign](target.capability, bound.capability))
    return target if all(verdicts) else None
