"""The build record and import check, `<package>/_archfit.py`. It names no path, host or date."""

import ast
import inspect
import pprint
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from archfit.gpu.compatibility import reach_of
from archfit.gpu.targets import Target, tidy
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
    """What a build for the stable ABI asks of the running torch."""

    cuda_torch: bool  # none of its extensions loads beside a CPU-only one
    same_major: bool  # one of them uses a CUDA library that comes with torch


def _choices(tables: Iterable[Table]) -> dict[str, Any]:
    by_target: dict[str, Any] = {}
    for table in tables:
        choices = [{"case": row.case, "params": row.candidate.params} for row in table.rows]
        by_target.setdefault(
            table.on_target.key, {"measured_on": table.measured_on, "choices": choices}
        )
    return by_target


def _settings_to_repeat(plan: Plan) -> dict[str, str]:
    """What a rebuild must be told, to make the same thing for another torch."""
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
    """`_archfit.py` imports nothing that could rebuild any other kind of value."""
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
        # A CUDA build of torch will load it too, and `archfit check` should speak up then.
        "lacks_kernels": plan.project.uses_cuda and not plan.cuda,
    }


def facts_of(plan: Plan, compiled_for: Iterable[Target]) -> dict[str, Any]:
    """What every record holds, whether it is `_archfit.py` or another package's `archfit.json`."""
    return {
        "targets": list(map(str, plan.targets)),
        "compiled_for": list(map(str, compiled_for)),
        "settings": _settings_to_repeat(plan),
        "torch": plan.torch and plan.torch.as_recorded,
        "toolkit": plan.toolkit and {"version": plan.toolkit.version},
    }


def record_text(plan: Plan, needs: CudaNeeds | None = None, repairs: Sequence[str] = ()) -> str:
    """Without `needs`, which only the binaries can show, it assumes the most."""
    renderer, units = Renderer(plan), [unit for unit in units_of(plan) if unit.is_compiled]
    context = renderer.context
    of_kernels = tidy(t for unit in units if unit.suffix == ".cu" for t in unit.targets)
    compiled_for = of_kernels or plan.targets
    build: dict[str, Any] = {
        "project": plan.project.name,
        "cuda": plan.cuda,
        **facts_of(plan, compiled_for),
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
        if key in build:
            raise ArchfitError(f"tool.archfit.record.{key} is archfit's own key", "rename it")
        build[key] = _literal(evaluate(expression, context), key)
    if repairs:
        build.setdefault("repairs", list(repairs))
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
