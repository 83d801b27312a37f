"""Shows a plan as tables for people, or as JSON."""

import sys
from typing import Any, TextIO

from archfit.gpu.targets import join, normalize_targets
from archfit.planning.plan import Plan
from archfit.planning.units import units_of
from archfit.probes.compiler import Compiler
from archfit.support.console import say, show_table


def _compiler_as_json(compiler: Compiler) -> dict[str, Any]:
    return {"version": compiler.version, "command": compiler.command, "from": compiler.origin}


def _left_out(plan: Plan) -> list[tuple[str, str, str]]:
    return [
        (extension.name, source.path, why)
        for extension in plan.project.config.extensions
        for source in extension.sources
        if (why := plan.why_left_out(extension, source))
    ]


def as_json(plan: Plan) -> dict[str, Any]:
    torch, toolkit, cutlass = plan.torch, plan.toolkit, plan.cutlass
    return {
        "project": plan.project.name,
        "cuda": plan.cuda,
        "cuda_from": plan.origins["cuda"],
        "targets": list(map(str, plan.targets)),
        "targets_from": plan.origins["targets"],
        "gpus": [gpu.name for gpu in plan.gpus],
        "torch": {
            "version": torch and torch.version,
            "cuda": torch and torch.cuda,
            "cxx11_abi": torch and torch.cxx11_abi,
            "path": torch and torch.root and str(torch.root),
            "from": plan.origins["torch"],
        },
        "toolkit": {
            "version": toolkit and toolkit.version,
            "nvcc": toolkit and str(toolkit.nvcc),
            "from": plan.origins["toolkit"],
        },
        "cutlass": {"version": cutlass and cutlass.version, "path": cutlass and str(cutlass.root)},
        "compiler": _compiler_as_json(plan.compiler),
        "cuda_host_compiler": _compiler_as_json(plan.cuda_host_compiler) if plan.cuda else None,
        "cxx_standard": plan.cxx_standard,
        "jobs": plan.jobs,
        "tune": plan.settings.tune,
        "options": plan.options,
        "sources": [
            {
                "extension": unit.extension.name,
                "name": unit.name,
                "targets": list(map(str, unit.targets)),
            }
            for unit in units_of(plan)
        ],
        "extensions": list(dict.fromkeys(unit.extension.name for unit in units_of(plan))),
        "left_out": [
            {"extension": name, "name": path, "why": why} for name, path, why in _left_out(plan)
        ],
        "build_dir": str(plan.build_dir),
        "cache_dir": str(plan.cache_dir),
        "missing": plan.missing,
        "notices": plan.notices,
    }


def plan_rows(plan: Plan) -> list[tuple[str, str, str]]:
    settings, origins, limits = plan.settings, plan.origins, plan.limits
    gpus = ", ".join(dict.fromkeys(gpu.name for gpu in plan.gpus))
    targets_from = gpus if origins["targets"] == "gpus" else origins["targets"]
    rows = [("targets", join(plan.targets) or "none", targets_from)]
    if plan.torch:
        rows.append(("torch", str(plan.torch), origins["torch"]))
    if plan.toolkit:
        rows.append(("toolkit", plan.toolkit.version, f"{origins['toolkit']}: {plan.toolkit.root}"))
    if plan.cutlass:
        origin = settings.origins.get("cutlass-dir", "the nvidia-cutlass wheel")
        rows.append(("CUTLASS", plan.cutlass.version, origin))
    if plan.missing:
        rows.append(("to fetch", " ".join(plan.missing), "not installed"))
    limited = f"{limits.cpus} cores, {limits.memory / 1e9:.0f} GB"
    compiler, host = plan.compiler, plan.cuda_host_compiler
    described = f"{compiler.version}, C++{plan.cxx_standard}"
    rows.append(("compiler", described, f"{compiler.origin}: {compiler.executable}"))
    if plan.cuda:
        rows.append(("nvcc's compiler", host.version, f"{host.origin}: {host.executable}"))
    rows += [
        ("jobs", str(plan.jobs), settings.origins.get("jobs", limited)),
        ("tune", settings.tune, settings.origin("tune")),
        ("cache", str(plan.cache_dir), settings.origin("cache-dir")),
    ]
    if settings.lock:
        rows.append(("lock", str(settings.lock), settings.origin("lock")))
    for name, value in plan.options.items():
        text = ",".join(map(str, value)) if isinstance(value, list) else repr(value)
        rows.append(
            (name, text, settings.origins.get(name, "lock" if settings.lock else "default"))
        )
    return rows


def show_plan(plan: Plan, stream: TextIO | None = None) -> None:
    title = f"archfit: plan for {plan.project.name}"
    show_table(title, ("decision", "value", "from"), plan_rows(plan), stream or sys.stderr)
    for notice in plan.notices:
        say(notice)


def show_extensions(plan: Plan) -> None:
    units, rows = [unit for unit in units_of(plan) if unit.is_compiled], []
    for extension in plan.project.config.extensions:
        own = [unit for unit in units if unit.extension.name == extension.name]
        targets = normalize_targets(
            target for unit in own if unit.suffix == ".cu" for target in unit.targets
        )
        rows.append(
            (extension.name, str(len(own)), join(targets) or ("host" if own else "left out"))
        )
    show_table("\nextensions", ("name", "sources", "for"), rows)
    if left_out := list(dict.fromkeys(_left_out(plan))):
        show_table("\nleft out", ("extension", "source", "why"), left_out)
