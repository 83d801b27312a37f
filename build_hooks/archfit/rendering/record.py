"""Renders `<package>/_archfit.py`, which holds the build record and the import check.

The file names no path, host or date, so that equal builds give equal wheels.
"""

import ast
import inspect
import pprint
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from archfit.gpu.compatibility import reach_of
from archfit.gpu.targets import Target, normalize_targets
from archfit.planning.candidates import evaluate
from archfit.planning.dispatch import Table
from archfit.planning.plan import Plan
from archfit.planning.units import units_of
from archfit.probes.torch import RELEASE_LABEL
from archfit.rendering.renderer import Renderer
from archfit.rendering.stable_rule import unmet_need
from archfit.support.errors import ArchfitError
from archfit.support.release import VERSION
from archfit.support.versions import major_minor

RECORD_FILE = "_archfit.py"


@dataclass(frozen=True)
class CudaNeeds:
    """The CUDA support that a stable-ABI build needs from the torch that loads it."""

    cuda_torch: bool  # none of the extensions loads with a CPU-only torch
    same_major: bool  # an extension uses a CUDA library from torch, so their majors must match


def _choices(tables: Iterable[Table]) -> dict[str, Any]:
    by_target: dict[str, Any] = {}
    for table in tables:
        choices = [{"case": row.case, "params": row.candidate.params} for row in table.rows]
        by_target.setdefault(
            table.on_target.key, {"measured_on": table.measured_on, "choices": choices}
        )
    return by_target


def _settings_to_repeat(plan: Plan) -> dict[str, str]:
    """Returns the settings that a rebuild for another torch needs in order to match this build."""
    settings = {
        name: ",".join(map(str, value)) if isinstance(value, list) else str(value)
        for name, value in plan.options.items()
        if value != plan.project.config.options[name].default
    }
    if plan.settings.cuda == "off":
        settings["cuda"] = "off"
    elif plan.origins["targets"] in ("archs", "lock", "TORCH_CUDA_ARCH_LIST"):
        settings["archs"] = ",".join(map(str, plan.targets))
    return settings


def _literal(value: object, key: str) -> object:
    """Returns the value as a Python literal, the only kind that `_archfit.py` can hold."""
    try:
        return ast.literal_eval(repr(value))
    except (ValueError, SyntaxError) as error:
        raise ArchfitError(
            f"tool.archfit.record.{key} gives {value!r:.80}, which _archfit.py cannot hold",
            "make it text, a finite number, or a list or table of those, as in "
            "targets | map(attribute='name') | list",
        ) from error


def _stable_abi(plan: Plan, oldest: str, needs: CudaNeeds | None) -> dict[str, Any]:
    needs = needs or CudaNeeds(plan.cuda, plan.cuda)
    cuda = plan.toolkit_version or (plan.torch and plan.torch.cuda)
    return {
        "stable_abi": {
            "torch": oldest,
            "needs_cuda_torch": needs.cuda_torch,
            "cuda_major": major_minor(cuda)[0] if cuda and needs.same_major else None,
        },
        # A build without its kernels also loads with a CUDA torch, where `archfit check` warns.
        "lacks_kernels": plan.project.uses_cuda and not plan.cuda,
    }


def common_record_fields(plan: Plan, compiled_for: Iterable[Target]) -> dict[str, Any]:
    """Returns the fields that `_archfit.py` and another package's `archfit.json` both have."""
    return {
        "targets": list(map(str, plan.targets)),
        "compiled_for": list(map(str, compiled_for)),
        "settings": _settings_to_repeat(plan),
        "torch": plan.torch and plan.torch.as_recorded,
        "toolkit": plan.toolkit and {"version": plan.toolkit.version},
    }


def record_text(plan: Plan, needs: CudaNeeds | None = None, repairs: Sequence[str] = ()) -> str:
    """Returns the text of `_archfit.py`.

    `needs` comes from inspecting the binaries. Without it, a CUDA build gets the strictest needs.
    """
    renderer, units = Renderer(plan), [unit for unit in units_of(plan) if unit.is_compiled]
    context = renderer.context
    of_kernels = normalize_targets(
        t for unit in units if unit.suffix == ".cu" for t in unit.targets
    )
    compiled_for = of_kernels or plan.targets
    build: dict[str, Any] = {
        "project": plan.project.name,
        "cuda": plan.cuda,
        **common_record_fields(plan, compiled_for),
        "targets_from": plan.origins["targets"],
        "cutlass": plan.cutlass and {"version": plan.cutlass.version},
        "compiler": plan.compiler.version,
        "options": dict(plan.options),
        "extensions": list(dict.fromkeys(unit.extension.name for unit in units)),
        "tuning": {name: _choices(tables) for name, tables in context["tuning"].items()},
    }
    if oldest := plan.project.config.torch_stable_abi:
        build |= _stable_abi(plan, oldest, needs)
    for key, expression in plan.project.config.record.items():
        if key in build or key == "repairs":
            raise ArchfitError(f"tool.archfit.record.{key} is archfit's own key", "rename it")
        build[key] = _literal(evaluate(expression, context), key)
    if repairs:
        build["repairs"] = list(repairs)
    reaches = [reach_of(target, plan.toolkit_version) for target in compiled_for]
    values = {
        "version": VERSION,
        "build": pprint.pformat(build, width=100),
        "runs_on": [(reach.first, reach.last, reach.skipped) for reach in reaches],
        "is_stable": bool(oldest),
        "unmet_need": inspect.getsource(unmet_need),
        "release_label": repr(RELEASE_LABEL),
    }
    return renderer.text_of("archfit/record.py.j2", values)
