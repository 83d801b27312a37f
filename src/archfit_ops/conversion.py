"""`convert(model)`, and the report of what it did."""

import fnmatch
import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TypeVar

from torch import nn

from archfit_ops._fakes import FLOAT_DTYPES, MAX_DEPTH
from archfit_ops._weight_reads import weights_read_by
from archfit_ops.layers import REPLACEMENTS, Int8Linear
from archfit_ops.op_lists import KINDS, checked, default_ops

Model = TypeVar("Model", bound=nn.Module)
Skip = str | nn.Module | type[nn.Module]
_REPORT = "_archfit_conversion_report"


@dataclass
class ConversionReport:
    converted: dict[str, str] = field(default_factory=dict)  # a module's name, and its kind
    left: dict[str, str] = field(default_factory=dict)  # a module's name, and the reason
    other_kinds: Counter[str] = field(default_factory=Counter)  # that hold parameters

    def __str__(self) -> str:
        kinds = ", ".join(f"{n} {kind}" for kind, n in Counter(self.converted.values()).items())
        others = ", ".join(f"{n} {kind}" for kind, n in self.other_kinds.most_common())
        lines = [
            f"converted: {kinds or 'nothing'}",
            f"other kinds with parameters: {others or 'none'}",
            f"left as they are: {len(self.left)}",
        ]
        return "\n".join(
            lines + [f"  {name or '(model)'}: {why}" for name, why in self.left.items()]
        )

    __repr__ = __str__


def convert(
    model: Model,
    ops: str | Iterable[str | type[nn.Module]] | None = None,
    skip: Skip | Iterable[Skip] = (),
    *,
    int8_backward: bool = False,
) -> Model:
    """Changes the model's layers to int8 ones, in place, and returns it.

    `ops` lists the kinds, as in "nn.Linear"; it defaults to the build's list. `skip` takes module
    names or glob patterns, modules or classes, and spares all that is below them too.
    `int8_backward` runs Linear's two backward products in int8 as well.
    Parameters, buffers and hooks stay the same objects. See `conversion_report`.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"convert takes a torch.nn.Module, not {type(model).__name__}")
    kinds = {name: KINDS[name] for name in (default_ops() if ops is None else checked(ops))}
    reasons = {**_read_directly(model), **_skipped(model, skip)}
    report = ConversionReport()
    for name, module in model.named_modules():
        op = next((op for op, kind in kinds.items() if isinstance(module, kind)), None)
        if op is None:
            if list(module.parameters(recurse=False)) and type(module) not in REPLACEMENTS.values():
                report.other_kinds[type(module).__name__] += 1
            continue
        if reason := reasons.get(module) or _obstacle(module, kinds[op]):
            if type(module) is REPLACEMENTS[kinds[op]]:  # by an earlier call
                module.__class__ = kinds[op]
            report.left[name] = reason
            continue
        module.__class__ = REPLACEMENTS[kinds[op]]
        if isinstance(module, Int8Linear):
            module.int8_backward = int8_backward
        report.converted[name] = op
    setattr(model, _REPORT, report)
    return model


def conversion_report(model: nn.Module) -> ConversionReport:
    """What the last `convert(model)` converted, and what it left and why. Print it."""
    report = getattr(model, _REPORT, None)
    if not isinstance(report, ConversionReport):
        raise ValueError("this model has no report; pass the one that was given to convert")
    return report


def _skipped(model: nn.Module, skip: Skip | Iterable[Skip]) -> dict[nn.Module, str]:
    named = list(model.named_modules(remove_duplicate=False))
    reasons: dict[nn.Module, str] = {}
    for entry in [skip] if isinstance(skip, str | nn.Module | type) else skip:
        if isinstance(entry, type):
            found = [module for _, module in named if isinstance(module, entry)]
        elif isinstance(entry, str):
            found = [module for name, module in named if fnmatch.fnmatchcase(name, entry)]
        else:
            found = [module for _, module in named if module is entry]
        if not found and not isinstance(entry, type):
            raise ValueError(f"skip has {entry!r}, which matches nothing in model.named_modules()")
        reasons |= {below: "skipped" for module in found for below in module.modules()}
    return reasons


def _read_directly(model: nn.Module) -> dict[nn.Module, str]:
    reasons: dict[nn.Module, str] = {}
    for parent in model.modules():
        if paths := weights_read_by(type(parent)):  # type: ignore[arg-type]
            reason = f"{type(parent).__name__} reads its weight directly"
            below = parent.named_modules(remove_duplicate=False)
            reasons |= {module: reason for name, module in below if name in paths}
    return reasons


def _obstacle(module: nn.Module, kind: type[nn.Module]) -> str | None:
    if type(module) not in (kind, REPLACEMENTS[kind]):
        return f"{type(module).__name__} is a subclass, which may compute something else"
    if "forward" in vars(module):
        return "its forward method has been replaced"
    if getattr(module, "groups", 1) != 1:
        return "a grouped convolution"
    for parameter in module.parameters():
        if parameter.dtype not in FLOAT_DTYPES:
            return f"its parameters are {parameter.dtype}"
    if isinstance(module, nn.Linear | nn.Conv2d) and math.prod(module.weight.shape[1:]) > MAX_DEPTH:
        return f"a sum of over {MAX_DEPTH} products could overflow int32"
    return None
