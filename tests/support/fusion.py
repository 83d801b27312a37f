"""Compares a frozen model with and without fusion."""

import copy
from collections import Counter

import torch

from support.references import assert_same, relative_error


def operators_in(call):
    """Its result, and how often it called each of our operators, apart from within another."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        result = call()

    # `profile.events()` makes an object for each of torch's operators, which takes far longer.
    events = profile.profiler.kineto_results.events()
    ours = [event for event in events if event.name().startswith("archfit_ops::")]
    counts, busy_until = Counter(), 0
    for event in sorted(ours, key=lambda event: event.start_ns()):
        if event.start_ns() >= busy_until:
            counts[event.name().removeprefix("archfit_ops::")] += 1
            busy_until = event.start_ns() + event.duration_ns()
    return result, counts


def both(ao, model, device="cpu"):
    """Frozen with and without fusion."""
    for parameter in model.parameters():
        if parameter.dim() == 1:  # norms start as ones and biases as zeros, which would hide them
            parameter.data += 0.2 * torch.randn_like(parameter)
    model = model.to(device, torch.bfloat16).eval()
    options = {} if hasattr(model, "config") else {"include": "*"}  # a bare block starts in float
    return ao.freeze(copy.deepcopy(model), **options), ao.freeze(model, **options, fuse=False)


def assert_agree(actual, expected, exactly=True):
    if exactly and actual.is_cpu:
        assert_same(actual, expected)
    assert relative_error(actual, expected) < 0.02


def spoil(module, arguments, *result):
    """Changes a tensor in the way that no version counter sees."""
    for tensor in (*arguments, *result):
        tensor = tensor[0] if isinstance(tensor, tuple) else tensor
        if isinstance(tensor, torch.Tensor):
            tensor.data[..., ::2] *= -1
