"""Lists a tunable's candidates and defaults for each target."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import jinja2

from archfit.config.declarations import Case, Config, Params, Space, Tunable
from archfit.config.lock import HOST, Choice
from archfit.gpu.hardware import hardware_of
from archfit.gpu.targets import Target
from archfit.support.console import describe
from archfit.support.errors import ArchfitError
from archfit.support.files import digest_of

MAX_COMBINATIONS = 100_000
T = TypeVar("T")


@functools.cache
def _compile(expression: str) -> Callable[..., Any]:
    environment = jinja2.Environment(undefined=jinja2.StrictUndefined)
    return environment.compile_expression(expression, undefined_to_none=False)


def evaluate(expression: str, names: Mapping[str, Any]) -> Any:
    """Evaluates a Jinja expression in which `names` are the variables."""
    try:
        value = _compile(expression)(names)
        bool(value)  # an undefined name raises only when it is used
    except ArchfitError:
        raise
    except Exception as error:  # an expression may raise any exception
        raise ArchfitError(
            f"cannot evaluate {expression!r}: {error}",
            f"write a Jinja expression of {', '.join(names)}",
        ) from error
    return value


def nearest(case: Case, rows: Iterable[T], case_of: Callable[[T], Case]) -> T:
    """Returns the row whose case is nearest by ratios, as archfit/dispatch.h does at run time."""
    return min(
        rows, key=lambda row: sum(math.log2(case[k] / v) ** 2 for k, v in case_of(row).items())
    )


@dataclass(frozen=True)
class Candidate:
    symbol: str  # made from the parameters, so reordering a space does not change it
    params: Params = field(compare=False)
    archs: tuple[Target, ...] = field(compare=False)  # the targets that it is compiled for
    space: int = field(compare=False)  # an index into the tunable's spaces
    python: str | None = field(compare=False)
    shared_memory: float = field(default=0, compare=False)  # bytes; 0 if its space declares none


@dataclass(frozen=True)
class TunableOnTarget:
    """One tunable on one compute capability, or on the host."""

    config: Config
    name: str
    targets: tuple[Target, ...]  # the build's targets with that capability, such as 9.0 and 9.0a

    @property
    def tunable(self) -> Tunable:
        return self.config.tunables[self.name]

    @property
    def target(self) -> Target | None:
        return self.targets[0].plain if self.targets else None

    @property
    def key(self) -> str:
        return str(self.target or HOST)

    def _matches(self, archs: tuple[str, ...]) -> bool:
        return not self.targets or bool(self.config.select(archs, self.targets))

    def _spaces(self) -> list[Space]:
        return [space for space in self.tunable.spaces if self._matches(space.archs)]

    def _make(self, space: Space, params: Params) -> Candidate:
        place = f"sm{self.target.number}" if self.target else HOST
        return Candidate(
            f"{self.name}_{place}_{digest_of(params)[:10]}",
            {key: params[key] for key in space.parameters},
            self.config.select(space.archs, self.targets),
            self.tunable.spaces.index(space),
            space.python,
            self._shared_memory(space, params),
        )

    def _shared_memory(self, space: Space, params: Params) -> float:
        if not (space.shared_memory and self.target):
            return 0
        needed = evaluate(space.shared_memory, params)
        if not isinstance(needed, int | float):
            raise ArchfitError(
                f"the shared-memory of {self.name} is {needed!r:.80}", "make it a number of bytes"
            )
        return needed

    def _shared_memory_excess(self, space: Space, params: Params) -> str | None:
        """Describes the shared memory that the parameters need, if the target has too little."""
        needed = self._shared_memory(space, params)
        limit = hardware_of(self.target).max_shared_memory if self.target else 0
        return (
            f"{needed} bytes of shared memory; {self.target} has {limit}"
            if needed > limit
            else None
        )

    def _violation(self, space: Space, params: Params) -> str | None:
        """Returns the constraint or limit that the parameters break, or None."""
        hardware = hardware_of(self.target) if self.target else None
        for rule in space.constraints:
            if not evaluate(rule, {"target": hardware, **params}):
                return f"breaks the constraint {rule!r}"
        excess = self._shared_memory_excess(space, params)
        return excess and f"needs {excess}"

    def always_tried(self) -> list[Params]:
        """Returns the defaults and the vote's baseline, which may lie outside every space."""
        vote = self.tunable.vote
        return [*(choice.params for choice in self.defaults()), *([vote.baseline] if vote else [])]

    def why_no_candidate(self, params: Params) -> str | None:
        """Returns why the tuner would not try these parameters, or None if it would."""
        if params in self.always_tried():
            return None
        violations = [
            self._violation(space, params)
            for space in self._spaces()
            if set(params) == set(space.parameters)
            and all(params[key] in values for key, values in space.parameters.items())
        ]
        if None in violations:
            return None
        return f"{describe(params)} {violations[0] if violations else 'is in no space'}"

    def candidates(self) -> list[Candidate]:
        """Returns every candidate that meets its space's constraints and the target's limits."""
        found = []
        for space in self._spaces():
            if (count := math.prod(map(len, space.parameters.values()))) > MAX_COMBINATIONS:
                raise ArchfitError(
                    f"a space of {self.name} has {count} combinations; "
                    f"the limit is {MAX_COMBINATIONS}",
                    "give its parameters fewer values",
                )
            for values in itertools.product(*space.parameters.values()):
                params = dict(zip(space.parameters, values, strict=True))
                if not self._violation(space, params):
                    found.append(self._make(space, params))
        return list(dict.fromkeys(found))

    def candidate(self, params: Params) -> Candidate:
        """Returns the candidate for parameters that come from a lock or a default."""
        spaces = [space for space in self._spaces() if set(space.parameters) == set(params)]
        if not spaces:
            raise ArchfitError(
                f"no space of {self.name} on {self.key} has the parameters {describe(params)}",
                "correct the default; if they come from a lock, run `archfit tune` again",
            )
        space = max(spaces, key=lambda s: sum(params[k] in v for k, v in s.parameters.items()))
        if excess := self._shared_memory_excess(space, params):
            raise ArchfitError(
                f"{self.name} with {describe(params)} needs {excess}",
                "choose a smaller tile for that target, or tune on it",
            )
        return self._make(space, params)

    def defaults(self, portable: bool = False) -> list[Choice]:
        """Returns the defaults whose `archs` is the first to match this target.

        With `portable`, defaults that need an `a` or `f` target are skipped.
        """
        matching = [
            default
            for default in self.tunable.defaults
            if self._matches(default.archs)
            and not (
                portable and any(t.suffix for t in self.config.select(default.archs, self.targets))
            )
        ]
        return [
            Choice(case, default.params)
            for default in matching
            if default.archs == matching[0].archs
            for case in default.cases or self.tunable.cases[:1]
        ]

    def default_for(self, case: Case) -> Candidate:
        return self.candidate(nearest(case, self.defaults(), lambda choice: choice.case).params)


def on_each_target(config: Config, name: str, targets: Sequence[Target]) -> list[TunableOnTarget]:
    """Returns the tunable on each compute capability of the targets, or on the host.

    A capability for which the tunable has no default gets no kernel, and is skipped.
    """
    groups = [tuple(g) for _, g in itertools.groupby(sorted(targets), lambda t: t.capability)]
    found = (
        TunableOnTarget(config, name, g) for g in (groups if config.tunables[name].on_gpu else [()])
    )
    return [on_target for on_target in found if on_target.defaults()]


def in_groups(candidates: Iterable[Candidate], size: int) -> list[list[Candidate]]:
    """Splits the compiled candidates into files. A file holds candidates of one space only."""
    ordered = sorted({c for c in candidates if not c.python}, key=lambda c: (c.space, c.symbol))
    groups = []
    for _, same_space in itertools.groupby(ordered, lambda candidate: candidate.space):
        members = list(same_space)
        files = math.ceil(len(members) / size)
        groups += [members[i::files] for i in range(files)]
    return groups
