"""Compiles candidates into shared libraries that a worker can load."""

from collections.abc import Sequence
from pathlib import Path

from archfit.compiling.commands import compile_step
from archfit.compiling.diagnostics import first_error
from archfit.compiling.linking import link_step, undefined_symbols
from archfit.compiling.runner import Runner
from archfit.planning.candidates import Candidate, TunableOnTarget, in_groups
from archfit.planning.fingerprint import home_of
from archfit.planning.units import candidate_unit, units_of
from archfit.rendering.renderer import Renderer
from archfit.tuner.results import COMPILE_FAILED, Trial, Trials


def compile_candidates(
    runner: Runner,
    wanted: Sequence[tuple[TunableOnTarget, Sequence[Candidate]]],
    hide_source_path: bool,
) -> tuple[dict[str, Path], Trials]:
    """Each candidate's library by its symbol, and those that have none."""
    plan, renderer = runner.plan, Renderer(runner.plan)
    headers = [unit for unit in units_of(plan) if not unit.is_compiled]
    libraries: dict[str, Path] = {}
    failures: Trials = {}
    groups = [
        (on_target, g)
        for on_target, candidates in wanted
        for g in in_groups(candidates, on_target.tunable.group)
    ]
    while groups:
        units = [
            candidate_unit(*home_of(plan.project, on_target.name), on_target, g)
            for on_target, g in groups
        ]
        renderer.render([*headers, *units], runner.rendered)
        steps = [compile_step(plan, unit, hide_source_path) for unit in units]
        compiled = runner.attempt(steps, "compiled candidates in")
        links = [
            link_step(plan, unit.extension, [step], f"{step.output}.so", with_torch=False)
            for unit, step, outcome in zip(units, steps, compiled, strict=True)
            if not outcome.status
        ]
        linked = iter(runner.attempt(links, None))
        retries = []
        for (on_target, group), outcome in zip(groups, compiled, strict=True):
            last = outcome if outcome.status else next(linked)
            undefined = [] if last.status else undefined_symbols(last.printed)
            if not last.status and not undefined:
                libraries |= {c.symbol: runner.real_path(last.step.output) for c in group}
            elif len(group) > 1:  # each gets a file of its own, so that only the culprit fails
                retries += [(on_target, [candidate]) for candidate in group]
            else:
                detail = (
                    f"nothing defines {undefined[0]}"
                    if undefined
                    else first_error(last.printed).partition("\n")[0]
                )
                failures[group[0].symbol] = Trial(COMPILE_FAILED, detail.rpartition("/")[2])
        groups = retries
    return libraries, failures
