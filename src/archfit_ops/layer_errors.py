"""`sensitivity`, which measures the error that int8 adds in each layer, and says which to skip."""

import bisect
import contextlib
import functools
import math
import statistics
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from archfit_ops.layers.forms import form_of, set_form
from archfit_ops.layers.frozen import is_frozen
from archfit_ops.models.batches import batch_list, evaluating, flat_output
from archfit_ops.models.selection import Layer, Patterns, check_is_model, select

_LAYERS_SHOWN = 10
# A fragile layer adds this many times the median layer's error, and at least this much.
_FRAGILE_RATIO, _FRAGILE_ERROR = 3, 0.005


@dataclass(repr=False)
class Sensitivity:
    """The result of `sensitivity`. An error is the relative L2 distance from the float output."""

    errors: dict[str, float]  # the error with only that layer in int8, the worst first
    total: float  # the error with all the layers in int8
    budget: float
    skip: list[str]  # the worst layers, as many as it takes to meet the budget
    remaining: float  # the error with the layers in `skip` left in float

    @property
    def fragile(self) -> list[str]:
        """The layers whose error stands out from the others', the worst first."""
        usual = statistics.median(self.errors.values() or [0.0])
        limit = max(_FRAGILE_RATIO * usual, _FRAGILE_ERROR)
        return [name for name, error in self.errors.items() if error > limit]

    def __repr__(self) -> str:
        shown = list(self.errors.items())[: max(_LAYERS_SHOWN, len(self.skip))]
        return "\n".join(
            [
                f"output error with all {len(self.errors)} layers in int8: {self.total:.4f}",
                "the layers that add most, each alone:",
                *(f"  {error:.4f}  {name or '(model)'}" for name, error in shown),
                f"for a budget of {self.budget:g}, this leaves {self.remaining:.4f}:",
                f"  skip={self.skip!r}",
            ]
        )


def sensitivity(
    model: nn.Module,
    batches: Iterable[Any],
    budget: float = 0.02,
    *,
    rotate: bool = True,
    include: Patterns = (),
) -> Sensitivity:
    """Ranks the layers that `freeze` would change by the error that each adds.

    Narrow convolutions are ranked too, although `freeze` takes those only with calibration. The
    error is the relative L2 distance of the output's `logits` if it has them, and otherwise of all
    its float tensors. The batches run once for each layer, and the model is left as it was.

    Args:
        model: A model that is not frozen.
        batches: An iterable of inputs, without labels. Each is a tensor, a tuple or list of
            arguments, or a dict of keyword arguments.
        budget: The largest acceptable error of the whole model.
        rotate: As for `freeze`.
        include: As for `freeze`.

    Returns:
        A `Sensitivity`, which prints as a summary. Pass its `skip` to `freeze` to meet the budget.
        It also has each layer's `errors`, the `total` error, the error `remaining` after skipping,
        and the `fragile` layers.
    """
    check_is_model(model, "sensitivity")
    inputs = batch_list(batches)
    if not budget >= 0:
        raise ValueError(f"budget must be a relative error of 0 or more, not {budget}")
    if any(map(is_frozen, model.modules())):
        raise ValueError("the model is frozen, so it has no float output; measure before freezing")

    products = [layer for layer in select(model, (), include) if layer.kind.frozen]
    layers = [layer for layer in products if layer.reason is None]
    converted = [layer for layer in products if form_of(layer.module) is layer.kind.converted]
    with torch.no_grad(), evaluating(model), _as_int8(converted, False, rotate):
        expected = [flat_output(model, batch) for batch in inputs]
        norm = math.hypot(*(float(output.norm()) for output in expected))
        if not 0 < norm < math.inf:
            raise ValueError("the float model's output is zero or not finite; check the batches")

        def error_of(chosen: Sequence[Layer]) -> float:
            with _as_int8(chosen, True, rotate):
                pairs = zip(inputs, expected, strict=True)
                error = math.hypot(*(float((flat_output(model, x) - y).norm()) for x, y in pairs))
            return math.inf if math.isnan(error) else error / norm

        errors = {layer.name: error_of([layer]) for layer in layers}
        layers.sort(key=lambda layer: errors[layer.name], reverse=True)
        # Errors do not add up exactly, so each length of the skip list that is tried is measured.
        without_worst = functools.cache(lambda count: error_of(layers[count:]))
        count = 0
        if without_worst(0) > budget:
            count = bisect.bisect_left(
                range(len(layers)), True, key=lambda count: without_worst(count) <= budget
            )
        ranked = {layer.name: errors[layer.name] for layer in layers}
        skip = [layer.name for layer in layers[:count]]
        return Sensitivity(ranked, without_worst(0), budget, skip, without_worst(count))


@contextlib.contextmanager
def _as_int8(layers: Sequence[Layer], int8: bool, rotate: bool) -> Iterator[None]:
    """Makes the layers compute in int8, or in float, until the block ends.

    It converts them, since a converted layer computes what a frozen one does and can be changed
    back.
    """
    before = [(layer.module, dict(vars(layer.module))) for layer in layers]
    try:
        for layer in layers:
            set_form(layer.module, layer.kind.converted if int8 else None)
            layer.module.rotate, layer.module.int8_backward = rotate, False
        yield
    finally:
        for module, attributes in before:
            vars(module).clear()
            vars(module).update(attributes)
