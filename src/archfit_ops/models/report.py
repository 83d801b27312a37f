"""Reports what share of a model is int8 and why the rest is not, from the model's current state."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from archfit_ops.layers.frozen import is_frozen
from archfit_ops.layers.frozen_format import weight_names
from archfit_ops.models.kinds import is_int8, kind_of
from archfit_ops.models.selection import ADAPTER, HEAD, NOT_IN_OPS, SKIPPED, Layer, adapters_in

_REASON = "_archfit_reason"
# This attribute exists on models that release 0.1 converted and pickled.
_STORED_REPORT = "_archfit_conversion_report"
_INT8, _EMBEDDINGS = "int8", "embeddings"
_NAMES_SHOWN = 3


@dataclass(repr=False)
class ConversionReport:
    """The result of `conversion_report`, which prints as a summary.

    Attributes:
        converted: The kind of each int8 layer, by name. Frozen layers are included.
        left: The reason why each other layer of a known kind stays in float, by name.
        other_kinds: The number of remaining modules that hold parameters, by class.
        frozen: The names in `converted` that have no float weight.
        parameters: The number of parameters under "int8", under each reason in `left`, and under
            each class in `other_kinds`.
        static: The convolutions that have static scales, after calibration.
        uncaptured: After calibration, the reason why a module with other frozen convolutions does
            not run as a graph, by name.
        in_float: After calibration, the number of float steps between the convolutions, by name.
        out_of_range: For each calibrated module that has met an input far from the calibrated
            range, that input's peak divided by the calibration's.
        fused: How each fused module runs its children in fewer kernels, by name.
        unfused: Why a module is not fused, by name.
    """

    converted: dict[str, str] = field(default_factory=dict)
    left: dict[str, str] = field(default_factory=dict)
    other_kinds: Counter[str] = field(default_factory=Counter)
    frozen: set[str] = field(default_factory=set)
    parameters: Counter[str] = field(default_factory=Counter)
    static: set[str] = field(default_factory=set)
    uncaptured: dict[str, str] = field(default_factory=dict)
    in_float: Counter[str] = field(default_factory=Counter)
    out_of_range: dict[str, float] = field(default_factory=dict)
    fused: dict[str, str] = field(default_factory=dict)
    unfused: dict[str, str] = field(default_factory=dict)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Gives default values to the fields that an older pickle lacks."""
        vars(self).update(vars(ConversionReport(**state)))

    @property
    def share(self) -> float:
        """The fraction of the model's parameters that belong to converted or frozen layers."""
        return self._share_of(_INT8)

    def _share_of(self, group: str) -> float:
        return self.parameters[group] / max(self.parameters.total(), 1)

    def _kinds(self, frozen: bool) -> str:
        kinds = Counter(k for name, k in self.converted.items() if (name in self.frozen) == frozen)
        return ", ".join(f"{count} {kind}" for kind, count in kinds.items())

    def __repr__(self) -> str:
        lines = [f"in int8 layers: {self.share:.1%} of {self.parameters.total():,} parameters"]
        if self.frozen:
            lines.append(f"frozen: {self._kinds(frozen=True)}")
        if self._kinds(frozen=False) or not self.frozen:
            lines.append(f"converted: {self._kinds(frozen=False) or 'nothing'}")
        others = sorted(self.other_kinds, key=self._share_of, reverse=True)
        listed = ", ".join(f"{self.other_kinds[k]} {k} ({self._share_of(k):.1%})" for k in others)
        lines.append(f"other kinds with parameters: {listed or 'none'}")
        lines.append(f"left as they are: {len(self.left)}")
        for shown, reason in _by_reason(self.left):
            lines.append(f"  {shown}: {reason} ({self._share_of(reason):.1%})")
        for title, modules in (("fused", self.fused), ("not fused", self.unfused)):
            if modules:
                lines.append(f"{title}: {len(modules)}")
                lines += [f"  {shown}: {text}" for shown, text in _by_reason(modules)]
        if self.static or self.uncaptured:
            between = ", ".join(f"{count} {name}" for name, count in self.in_float.most_common())
            lines.append(f"with static scales: {len(self.static)} nn.Conv2d")
            lines.append(f"in float around them: {between or 'nothing'}")
            lines.append(f"not captured: {len(self.uncaptured)}")
            lines += [f"  {shown}: {reason}" for shown, reason in _by_reason(self.uncaptured)]
        for name, ratio in self.out_of_range.items():
            lines.append(f"an input of {name or 'the model'} had {ratio:.3g} times its range")
        return "\n".join(lines)


def _by_reason(reasons: dict[str, str]) -> Iterator[tuple[str, str]]:
    """Yields (names, reason) for each reason, with the first few names that it applies to."""
    grouped = defaultdict(list)
    for name, reason in reasons.items():
        grouped[reason].append(name or "(model)")
    for reason, names in grouped.items():
        more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
        yield ", ".join(names[:_NAMES_SHOWN]) + more, reason


def reason_of(module: nn.Module) -> str | None:
    return vars(module).get(_REASON)


def record_reasons(layers: Iterable[Layer]) -> None:
    """Notes each reason on its module, where it survives renaming, wrapping and pickling."""
    for layer in layers:
        setattr(layer.module, _REASON, layer.reason)


def report_on_layers(model: nn.Module) -> ConversionReport:
    """Returns the report, without the fields about fusion and calibration."""
    known = [module for module in model.modules() if kind_of(module)]
    seen = any(is_int8(module) or _REASON in vars(module) for module in known)
    if known and not seen and not hasattr(model, _STORED_REPORT):
        raise ValueError("this model has no report; pass one that was given to convert or freeze")
    return _survey(model)[0]


def warn_if_little_is_int8(model: nn.Module) -> None:
    report, groups = _survey(model)
    wanted = groups.total() - groups[SKIPPED] - groups[NOT_IN_OPS]
    body = wanted - groups[_EMBEDDINGS] - groups[HEAD] - groups[ADAPTER]
    if groups[_INT8] < max(body / 2, wanted / 10):
        warnings.warn(
            f"only {report.share:.1%} of the model's parameters are in int8 layers, "
            f"so expect little gain:\n{report}",
            stacklevel=3,
        )


def _own_parameters(module: nn.Module) -> Iterator[Tensor]:
    yield from (p for p in module.parameters(recurse=False) if not nn.parameter.is_lazy(p))
    if is_frozen(module):
        yield from (module.get_buffer(f"{name}_int8") for name in weight_names(module))
    if isinstance(parametrizations := getattr(module, "parametrizations", None), nn.Module):
        yield from parametrizations.parameters()


def _survey(model: nn.Module) -> tuple[ConversionReport, Counter[str]]:
    """Returns the report, and the numbers of parameters grouped by why they are int8 or not."""
    report, causes = ConversionReport(), Counter[str]()
    stored = getattr(model, _STORED_REPORT, report).left
    adapters = set(adapters_in(model))
    counted: set[int] = set()
    # A tied parameter counts once: as int8 if one of its layers is, else with its first module.
    for name, module in sorted(model.named_modules(), key=lambda pair: not is_int8(pair[1])):
        kind, own = kind_of(module), list(_own_parameters(module))
        unrecorded = ADAPTER if module in adapters else "convert or freeze did not reach it"
        reason = vars(module).get(_REASON, stored.get(name)) or unrecorded
        if kind and is_int8(module):
            group = cause = _INT8
            report.converted[name] = kind.name
            if is_frozen(module):
                report.frozen.add(name)
        elif kind and reason != NOT_IN_OPS:
            group = cause = report.left[name] = reason
        elif any(id(parameter) not in counted for parameter in own):
            group = type(module).__name__
            report.other_kinds[group] += 1
            is_embedding = isinstance(module, nn.Embedding | nn.EmbeddingBag)
            cause = NOT_IN_OPS if kind else _EMBEDDINGS if is_embedding else group
        else:
            continue
        count = sum(parameter.numel() for parameter in own if id(parameter) not in counted)
        counted.update(map(id, own))
        report.parameters[group] += count
        causes[cause] += count
    return report, causes
