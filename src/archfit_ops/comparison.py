"""`compare`, which measures an int8 model's error on the user's data and finds its causes."""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from archfit_ops._compat.torch import without_compile_wrapper
from archfit_ops.fusion.static.calibration import saturated_shares
from archfit_ops.layers.frozen import is_frozen
from archfit_ops.layers.frozen_format import weight_names
from archfit_ops.models.batches import batch_list, evaluating, flat_output, map_tensors
from archfit_ops.models.kinds import is_int8, kind_of
from archfit_ops.models.report import ConversionReport
from archfit_ops.models.selection import check_is_model
from archfit_ops.reporting import conversion_report

_LAYERS_SHOWN = 10
_NOTABLE_SHARE = 0.001  # the best scale clips a few values even of the calibration data


@dataclass(repr=False)
class Comparison:
    """The result of `compare`. An error is the relative L2 distance from the float output."""

    total: float  # the int8 model's error on all the batches
    # The error on the first batch with only the named layer in int8, the worst layer first.
    errors: dict[str, float]
    saturated: dict[str, float]  # the share of a calibrated convolution's inputs that are clipped
    report: ConversionReport

    def __repr__(self) -> str:
        lines = [f"output error: {self.total:.4f}", "the layers that add most, each alone:"]
        for name, error in itertools.islice(self.errors.items(), _LAYERS_SHOWN):
            lines.append(f"  {error:.4f}  {name or '(model)'}")
        if notable := [pair for pair in self.saturated.items() if pair[1] > _NOTABLE_SHARE]:
            lines.append("inputs that saturate; calibrate again, on data like this:")
            lines += [f"  {share:6.1%}  {name}" for name, share in notable[:_LAYERS_SHOWN]]
        return "\n".join([*lines, repr(self.report)])


def compare(float_model: nn.Module, int8_model: nn.Module, batches: Iterable[Any]) -> Comparison:
    """Measures how far a frozen or converted model's output is from its float original's.

    Both models run on every batch, and the first batch runs again for each int8 layer. Neither
    model is changed.

    Args:
        float_model: The original model. `freeze` and `convert` work in place, so keep a copy.
        int8_model: The same model after `freeze` or `convert`.
        batches: An iterable of inputs, as for `sensitivity`. They are moved to each model's device
            and dtype.

    Returns:
        A `Comparison`, which prints as a summary. It has the `total` error, the `errors` with each
        layer alone in int8, the share of `saturated` inputs of each calibrated convolution, and the
        int8 model's conversion `report`.
    """
    check_is_model(float_model, "compare")
    check_is_model(int8_model, "compare")
    inputs, pairs = batch_list(batches), _layer_pairs(float_model, int8_model)
    for_float = [_moved_to(batch, float_model) for batch in inputs]
    for_int8 = [_moved_to(batch, int8_model) for batch in inputs]
    with torch.no_grad(), evaluating(float_model), evaluating(int8_model):
        expected = [_output(float_model, batch) for batch in for_float]
        if not 0 < math.hypot(*(float(y.norm()) for y in expected)) < math.inf:
            raise ValueError("the float model's output is zero or not finite; check the batches")
        total = _error([_output(int8_model, batch) for batch in for_int8], expected)
        errors = {}
        for name, (original, layer) in pairs.items():
            with original.register_forward_hook(
                _int8_output_hook(layer), with_kwargs=True, prepend=True
            ):
                errors[name] = _error([_output(float_model, for_float[0])], expected[:1])
        saturated = saturated_shares(int8_model, for_int8)
        report = conversion_report(int8_model)
    return Comparison(total, _worst_first(errors), _worst_first(saturated), report)


def _worst_first(values: dict[str, float]) -> dict[str, float]:
    return dict(sorted(values.items(), key=lambda pair: pair[1], reverse=True))


def _int8_matmul_layers(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    for name, module in model.named_modules():
        if (kind := kind_of(module)) and kind.frozen and is_int8(module):
            yield name, module


def _layer_pairs(float_model: nn.Module, int8_model: nn.Module) -> dict[str, tuple[Any, Any]]:
    """Maps the name of each int8 layer with a weight to (the float layer, the int8 layer)."""
    if any(_int8_matmul_layers(float_model)):
        raise ValueError(
            "the first model has int8 layers. freeze and convert work in place, so keep the "
            "original: compare(model, freeze(copy.deepcopy(model)), batches)"
        )
    # torch.compile's wrapper puts its own name before those of a model's modules.
    originals, pairs = dict(without_compile_wrapper(float_model).named_modules()), {}
    for name, layer in _int8_matmul_layers(without_compile_wrapper(int8_model)):
        if name not in originals or kind_of(originals[name]) is not kind_of(layer):
            raise ValueError(
                f"the float model has no layer like {name}; give the same architecture"
            )
        pairs[name] = originals[name], layer
    if not pairs:
        raise ValueError("the second model has no int8 layers; give it to freeze or convert first")
    return pairs


def _moved_to(batch: Any, model: Any) -> Any:
    """Returns the batch on the model's device, with its float tensors in the model's dtype."""
    weights = (getattr(m, weight_names(m)[0]) for m in model.modules() if is_frozen(m))
    like = next(t for t in itertools.chain(model.parameters(), weights) if t.is_floating_point())
    device = None if like.is_meta else like.device  # accelerate moves an offloaded model's inputs

    def place(x: Tensor) -> Tensor:
        # A 1-D float tensor, such as a diffusion model's timesteps, keeps its dtype.
        is_data = x.is_floating_point() and x.dim() > 1
        return x.to(device, like.dtype if is_data else None)

    return map_tensors(place, batch)


def _int8_output_hook(layer: nn.Module) -> Any:
    """Returns a hook that replaces a float layer's output with that of the int8 `layer`."""

    def hook(_: nn.Module, args: Any, kwargs: Any, output: Tensor) -> Any:
        args, kwargs = _moved_to((args, kwargs), layer)
        return torch.empty_like(output).copy_(layer.forward(*args, **kwargs))

    return hook


def _output(model: nn.Module, batch: Any) -> Tensor:
    """Returns the model's flattened output. Every run gets the same random numbers."""
    gpus = sorted({tensor.device.index for tensor in model.parameters() if tensor.is_cuda})
    with torch.random.fork_rng(gpus):
        return flat_output(model, batch).cpu()


def _error(actual: list[Tensor], expected: list[Tensor]) -> float:
    if [y.shape for y in actual] != [y.shape for y in expected]:
        return math.inf  # as when a detector finds other objects
    distance = math.hypot(*(float((a - b).norm()) for a, b in zip(actual, expected, strict=True)))
    norm = math.hypot(*(float(y.norm()) for y in expected))
    return math.inf if math.isnan(distance) else distance / max(norm, 2.0**-126)
