"""Lists the commands that a build would run, for `archfit plan`."""

from archfit.compiling.commands import compile_step
from archfit.compiling.link_jobs import link_jobs
from archfit.compiling.linking import link_step
from archfit.compiling.view import View, links_of
from archfit.planning.plan import Plan
from archfit.planning.units import units_of


def commands_of(plan: Plan) -> list[tuple[str, list[str]]]:
    """Returns each command with its label. Paths are the real ones, as in the build's log."""
    plan.require_installed()
    units = [unit for unit in units_of(plan) if unit.is_compiled]
    compiles = [compile_step(plan, unit) for unit in units]
    device_steps, jobs = link_jobs(plan, units, compiles)
    view = View(plan.project.root, links_of(plan, plan.build_dir))
    steps = (*compiles, *device_steps, *(link_step(plan, *job) for job in jobs))
    return [(step.label, list(map(view.reveal, step.command))) for step in steps]
