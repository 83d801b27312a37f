"""Compiles candidates into shared libraries that a worker can load."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from archfit.compiling.cache.identity import shared_libraries
from archfit.compiling.commands import device_links
from archfit.compiling.diagnostics import first_error
from archfit.compiling.linking import link_step, undefined_symbols
from archfit.compiling.runner import Runner
from archfit.compiling.step import Outcome, Step
from archfit.compiling.view import OBJECTS
from archfit.planning.candidates import Candidate, TunableOnTarget, in_groups
from archfit.planning.source_files import tunable_source
from archfit.planning.units import Unit, candidate_unit, rendered_headers
from archfit.support.files import digest_of
from archfit.tuner.results import COMPILE_FAILED, Trial, Trials

Group = tuple[TunableOnTarget, Sequence[Candidate]]  # candidates that share a source file


@dataclass(frozen=True)
class Library:
    path: Path
    digest: str  # a hash of the binary and of the libraries that it loads
    candidates: Sequence[Candidate]


Libraries = Mapping[str, Library]  # by candidate symbol


def _link_step(runner: Runner, unit: Unit, objects: Sequence[Step]) -> Step:
    """Returns the step that links a unit's candidates, and exports only their symbols.

    Otherwise the libraries in one worker would share a template's static variables.
    """
    step = link_step(runner.plan, unit.extension, objects, f"{objects[0].output}.so", False)
    if any("-version-script" in flag for flag in step.flags):  # ld takes only one version script
        return step
    script = f"{step.output}.map"
    symbols = "".join(f"{candidate.symbol}; " for candidate in unit.context["candidates"])
    return replace(
        step,
        flags=(*step.flags, f"-Wl,--version-script={script}"),
        side_files={script: f"{{ global: {symbols}local: *; }};\n"},
    )


def _library_or_error(runner: Runner, unit: Unit, last: Outcome) -> Library | str:
    if last.status:
        return first_error(last.printed).partition("\n")[0].rpartition("/")[2]
    if undefined := undefined_symbols(last.printed):
        return f"nothing defines {undefined[0]}"
    built = runner.real_path(last.step.output)
    with runner.context() as context:
        loaded = shared_libraries(context, str(built))
        digest = digest_of(*map(context.digest, (str(built), *loaded)))
    # The file is named by its content, since a worker that has loaded a path never rereads it.
    path = runner.real_path(f"{OBJECTS}/{digest[:32]}.so")
    os.replace(built, path)
    return Library(path, digest, unit.context["candidates"])


def link_libraries(runner: Runner, pairs: Sequence[tuple[Unit, Outcome]]) -> list[Library | str]:
    """Links each compiled unit of candidates, and returns its library or its error message."""
    on_device = [
        [] if done.status else device_links(runner.plan, unit.extension, [done.step])
        for unit, done in pairs
    ]
    outcomes = iter(runner.attempt([step for steps in on_device for step in steps], None))
    chains = [
        (unit, [done, *(next(outcomes) for _ in steps)])
        for (unit, done), steps in zip(pairs, on_device, strict=True)
    ]
    links = [
        _link_step(runner, unit, [done.step for done in chain])
        for unit, chain in chains
        if not chain[-1].status
    ]
    linked = iter(runner.attempt(links, None))
    return [
        _library_or_error(runner, unit, chain[-1] if chain[-1].status else next(linked))
        for unit, chain in chains
    ]


def compile_groups(runner: Runner, groups: Sequence[Group]) -> list[Library | str]:
    plan = runner.plan
    units = [candidate_unit(*tunable_source(plan.project, t.name), t, group) for t, group in groups]
    runner.render(plan, [*rendered_headers(plan), *units])
    compiled = runner.attempt(list(map(runner.step_for, units)), "compiled candidates in")
    return link_libraries(runner, list(zip(units, compiled, strict=True)))


def compile_candidates(runner: Runner, wanted: Sequence[Group]) -> tuple[Libraries, Trials]:
    """Returns the candidates' libraries, and a failed trial for each that did not compile."""
    libraries: dict[str, Library] = {}
    failures: Trials = {}
    groups: list[Group] = [
        (on_target, group)
        for on_target, candidates in wanted
        for group in in_groups(candidates, on_target.tunable.group)
    ]
    while groups:
        retries: list[Group] = []
        for (on_target, group), result in zip(groups, compile_groups(runner, groups), strict=True):
            if isinstance(result, Library):
                libraries |= {candidate.symbol: result for candidate in group}
            elif len(group) > 1:  # retry each in its own file, so that only the faulty one fails
                retries += [(on_target, [candidate]) for candidate in group]
            else:
                failures[group[0].symbol] = Trial(COMPILE_FAILED, result)
        groups = retries
    return libraries, failures


def compile_to_same_digests(
    runner: Runner, on_target: TunableOnTarget, digests: Mapping[str, Sequence[Candidate]]
) -> bool:
    """Compiles each group again, and returns whether every library has the given digest."""
    results = compile_groups(runner, [(on_target, group) for group in digests.values()])
    return [isinstance(result, Library) and result.digest for result in results] == list(digests)
