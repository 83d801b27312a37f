"""Measures the scales of a model's activations on the user's batches, without changing it."""

import functools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn

from archfit_ops._compat.torch import tree_leaves, write_count
from archfit_ops.fusion.static import ranges
from archfit_ops.fusion.static.hooks import hooks_in
from archfit_ops.fusion.static.input_range import SEEN
from archfit_ops.fusion.static.program import Program, is_image, program_of
from archfit_ops.fusion.static.regions import ObservingInterpreter, Region, RegionFinder
from archfit_ops.fusion.static.tracing import fingerprint
from archfit_ops.fusion.static.weights import WatchedWeights
from archfit_ops.layers.bypassing import global_obstacle
from archfit_ops.layers.forms import can_take_form
from archfit_ops.layers.frozen import INPUT_SCALE
from archfit_ops.models.batches import call_with, evaluating

_TRIAL_SAMPLES = 8  # few, since `sensitivity` runs the trial batch once for each layer
Buffer = tuple[nn.Module, str]


@dataclass
class Calibration:
    input_ranges: dict[nn.Module, float]  # the largest input magnitude of each captured module
    fingerprints: dict[nn.Module, int]  # the checksum of each captured module's graph
    scales: dict[Buffer, Tensor]
    uncaptured: dict[nn.Module, str]


@torch.inference_mode(False)  # inference tensors have no version counter to reveal writes
@torch.no_grad()
def calibrate(model: nn.Module, inputs: list[Any], convs: set[nn.Module]) -> Calibration:
    """Finds the modules that can be captured as graphs, and measures their scales.

    `convs` has the convolutions that are frozen, or will be.
    """
    # A global hook or a patched function may change the values, so the scales might not fit once it
    # is removed.
    if obstacle := global_obstacle():
        return Calibration({}, {}, {}, {model: f"during calibration, {obstacle}"})
    if not can_take_form(type(model)) and (hooks := hooks_in(WatchedWeights(model).inner_modules)):
        reason = (
            f"{hooks[0].path} has a hook, and the model's class does not allow the check for "
            "changed hooks; remove the hook and calibrate again"
        )
        return Calibration({}, {}, {}, {model: reason})
    with evaluating(model):
        finder = RegionFinder(
            model, functools.partial(call_with, model, trial_batch(inputs)), convs
        )
        before = _watched_buffers(model, finder.regions)
        counts, input_ranges = _measure(model, inputs, finder.regions)
    after = _watched_buffers(model, finder.regions)
    names = {module: name for name, module in model.named_modules()}
    for (conv, _), found in counts.items():
        if not ranges.is_finite(found):
            raise ValueError(
                f"during calibration, {names[conv]} gets NaN or infinite values; "
                "check the batches, and the weights and dtype of the layers before it"
            )
    if written := [name for name, state in after.items() if state != before.get(name)]:
        reason = f"its forward writes to {written[0]}, which the scales may depend on"
        return Calibration({}, {}, {}, {model: reason})
    scales: dict[Buffer, Tensor] = {}
    for region in finder.regions:
        for shared in {frozenset(each) for each in region.plan.scales.values()}:
            keys = [(region.root.get_submodule(path), name) for path, name in shared]
            merged = torch.stack([counts[key] for key in keys]).sum(0)
            scales |= dict.fromkeys(keys, ranges.best_scale(merged))
    fingerprints = {region.root: fingerprint(region.graph) for region in finder.regions}
    return Calibration(input_ranges, fingerprints, scales, finder.reasons)


def _watched_buffers(model: nn.Module, regions: list[Region]) -> dict[str, object]:
    """Returns a value for each watched buffer that changes on a write, even through `.data`."""
    captured = {id(buffer) for region in regions for buffer in region.root.buffers()}
    return {
        name: (b.is_inference() or write_count(b), repr(float(b.double().nansum())))
        for name, b in model.named_buffers()
        if b.is_floating_point() and b.layout == torch.strided and not b.is_meta
        if (b.dim() == 1 or id(b) in captured) and not name.endswith(SEEN)
    }


def saturated_shares(model: nn.Module, inputs: list[Any]) -> dict[str, float]:
    """Returns the share of clipped inputs for each convolution with a static scale."""
    names = {module: name for name, module in model.named_modules()}
    regions = [
        Region(root, program.graph, program.plan)
        for root in names
        if isinstance(program := program_of(root), Program)
        if program.problem_of(root) is None
    ]
    counts = _measure(model, inputs, regions)[0] if regions else {}
    return {
        names[conv]: ranges.share_beyond(found, conv.get_buffer(name))
        for (conv, name), found in counts.items()
        if name == INPUT_SCALE
    }


def checked_batches(batches: Iterable[Any]) -> list[Any]:
    """Returns the non-empty calibration batches as a list, or raises if they are unusable."""
    if isinstance(batches, Tensor | Mapping) or not isinstance(batches, Iterable):
        raise TypeError("calibration must be an iterable of inputs; for one batch, pass [batch]")
    inputs = list(batches)
    for index, batch in enumerate(inputs):
        leaves = tree_leaves(dict(batch) if isinstance(batch, Mapping) else batch)
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        if not all(tensor.isfinite().all() for tensor in tensors):
            raise ValueError(f"calibration batch {index} has NaN or infinite values; leave it out")
    inputs = [batch for batch in inputs if not isinstance(batch, Tensor) or batch.numel()]
    if not inputs:
        raise ValueError(
            "calibration has no batches, or only empty ones; "
            "give at least one input like those the model will see"
        )
    return inputs


def trial_batch(inputs: list[Any]) -> Any:
    """Returns a few samples spread over the image batches that have the first one's size.

    If the first batch is not a tensor of images, it is returned as it is.
    """
    first = inputs[0]
    if not (isinstance(first, Tensor) and first.dim() == 4):
        return first
    alike = (b for b in inputs if isinstance(b, Tensor) and b.shape[1:] == first.shape[1:])
    samples = [sample for batch in alike for sample in batch.split(1)]
    return torch.cat(samples[:: math.ceil(len(samples) / _TRIAL_SAMPLES)])


def _measure(
    model: nn.Module, inputs: list[Any], regions: list[Region]
) -> tuple[dict[Buffer, Tensor], dict[nn.Module, float]]:
    """Runs the model with each region's graph in place of its forward.

    Returns a histogram for each scale, and the largest magnitude in each region's input.
    """
    counts: dict[Buffer, Any] = {}
    input_ranges = {region.root: 0.0 for region in regions}

    def measuring_forward(region: Region) -> Any:
        readers: dict[fx.Node, list[Buffer]] = {}
        for group in dict.fromkeys(region.plan.groups.values()):
            for (path, name), node in group.int8_inputs().items():
                readers.setdefault(node, []).append((region.root.get_submodule(path), name))

        def observe(node: fx.Node, value: Any) -> None:
            if node.op == "placeholder" and value.numel():
                peak = float(value.float().abs().max())
                input_ranges[region.root] = max(input_ranges[region.root], peak)
            if node in readers:
                found = ranges.histogram(value)
                for key in readers[node]:
                    counts[key] = counts.get(key, 0) + found

        original, interpreter = (
            region.root.forward,
            ObservingInterpreter(region.root, region.graph, observe),
        )
        return lambda *a, **k: interpreter.run(*a) if is_image(a, k) else original(*a, **k)

    before = {region.root: vars(region.root).get("forward") for region in regions}
    try:
        for region in regions:
            vars(region.root)["forward"] = measuring_forward(region)
        for batch in inputs:
            call_with(model, batch)
    finally:
        for root, forward in before.items():
            vars(root).pop("forward", None)
            if forward is not None:
                vars(root)["forward"] = forward
    return counts, input_ranges
