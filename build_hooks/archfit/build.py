"""The one way through: plan, tune, render, compile, record."""

import json
import time
from collections import defaultdict
from dataclasses import dataclass, replace

from archfit.compiling.commands import compile_step
from archfit.compiling.linking import check_symbols, library_flags, link_step
from archfit.compiling.runner import Runner, open_runner
from archfit.compiling.step import Step
from archfit.compiling.toolchain_check import check_toolchain
from archfit.compiling.view import OBJECTS
from archfit.config.project import uses_cuda
from archfit.planning.inputs import Inputs
from archfit.planning.plan import Plan
from archfit.planning.planner import make_plan
from archfit.planning.summary import announce, rows_of
from archfit.planning.units import Unit, units_of
from archfit.rendering.record import record_text
from archfit.rendering.renderer import Renderer
from archfit.support.console import plain_table, say
from archfit.support.files import write_if_changed


@dataclass(frozen=True)
class Built:
    binaries: dict[str, bytes]  # by extension name; those left out are absent
    record: str


def build(inputs: Inputs) -> Built:
    started = time.monotonic()
    plan = make_plan(inputs)
    announce(plan)
    with open_runner(plan) as runner:
        runner.note(plain_table(("decision", "value", "from"), rows_of(plan)))
        _check_prerequisites(plan)
        hide_source_path = check_toolchain(runner)
        if plan.settings.tune != "off":
            from archfit.tuner.session import tune_plan

            report = tune_plan(runner, hide_source_path)
            say(report.summary())
            plan = replace(plan, tuning=report.tuning)
        renderer, units = Renderer(plan), units_of(plan)
        rendered = renderer.render(units, runner.rendered)
        for stale in set(runner.rendered.iterdir()) - set(rendered):
            stale.unlink()
        binaries = _compile(runner, [unit for unit in units if unit.is_compiled], hide_source_path)
    for extension in plan.project.config.extensions:
        if extension.name not in binaries:
            say(f"{extension.name} is left out: nothing in it matches this build")
    say(
        f"built {', '.join(binaries) or 'nothing'} in {time.monotonic() - started:.1f} s: "
        f"{runner.ran} steps ran, {runner.reused} came from the cache"
    )
    return Built(binaries, record_text(plan, renderer, binaries))


def _check_prerequisites(plan: Plan) -> None:
    """What would otherwise fail only after the long compiles."""
    for extension in {extension.name: extension for extension, _ in plan.built_sources()}.values():
        library_flags(plan, extension, with_torch=False, with_cuda=uses_cuda(extension))


def _compile(runner: Runner, units: list[Unit], hide_source_path: bool) -> dict[str, bytes]:
    plan = runner.plan
    steps = [compile_step(plan, unit, hide_source_path) for unit in units]
    _write_compile_commands(runner, steps)
    runner.run(steps, "compiled")

    parts: dict[str, list[tuple[Unit, Step]]] = defaultdict(list)
    for unit, step in zip(units, steps, strict=True):
        parts[unit.extension.name].append((unit, step))
    links = [
        link_step(
            plan,
            members[0][0].extension,
            [step for _, step in members],
            f"{OBJECTS}/extension{index}.so",
            with_torch=any(unit.source.torch for unit, _ in members),
        )
        for index, members in enumerate(parts.values())
    ]
    binaries = {}
    for members, outcome in zip(parts.values(), runner.run(links, "linked"), strict=True):
        extension = members[0][0].extension
        binaries[extension.name] = runner.real_path(outcome.step.output).read_bytes()
        check_symbols(extension, binaries[extension.name], outcome.printed)
    return binaries


def _write_compile_commands(runner: Runner, steps: list[Step]) -> None:
    entries = [
        {
            "directory": str(runner.plan.project.root),
            "file": str(runner.real_path(step.inputs[0])),
            "output": str(runner.real_path(step.output)),
            "arguments": list(map(runner.view.reveal, step.command)),
        }
        for step in steps
    ]
    write_if_changed(runner.folder / "compile_commands.json", json.dumps(entries, indent=1))
