"""Quantized weights for evaluation, made once and again only when the weight changes.

They belong to the weight's storage, not to a module, so tied weights share one copy and no state
dict or pickle holds it.
"""

import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from archfit_ops import _fakes
from archfit_ops._operators import library, ops, register_fake
from archfit_ops.functional import quantize_int8
from archfit_ops.layers.quantize_inputs import quantize_samples


@dataclass
class _Entry:
    q: Tensor
    scale: Tensor
    version: int | None


_cache: weakref.WeakKeyDictionary[Any, dict[tuple[Any, ...], _Entry]] = weakref.WeakKeyDictionary()


def quantize_weight(weight: Tensor) -> tuple[Tensor, Tensor]:
    """One scale for each output."""
    return quantize_samples(weight) if weight.dim() == 4 else quantize_int8(weight, "row")


def cached_weight(weight: Tensor) -> tuple[Tensor, Tensor]:
    views = _cache.setdefault(weight.untyped_storage(), {})
    view = (weight.storage_offset(), weight.shape, weight.stride(), weight.dtype)
    version = 0 if weight.is_inference() else weight._version
    entry = views.get(view)
    if entry is not None and entry.version == version:
        return entry.q, entry.scale
    if weight.is_cuda and torch.cuda.is_current_stream_capturing():
        return quantize_weight(weight)  # it holds nothing until the graph is replayed
    with torch.inference_mode(False):
        q, scale = quantize_weight(weight.detach())
        if entry is not None:  # in place, because a CUDA graph may hold these addresses
            q, scale = entry.q.copy_(q), entry.scale.copy_(scale)
    views[view] = _Entry(q, scale, version)
    _watch_optimizers()
    return q, scale


def mark_stale(weight: Tensor) -> None:
    """For changes that torch does not count: through `.data`, or by a fused optimizer."""
    for entry in _cache.get(weight.untyped_storage(), {}).values():
        entry.version = None


def _after_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if torch.compiler.is_compiling() or not _cache:
        return
    for group in optimizer.param_groups:
        for weight in group["params"]:
            has_storage = weight.layout == torch.strided and (weight.is_cuda or weight.is_cpu)
            if has_storage and weight.grad is not None:
                mark_stale(weight)


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_post_hook(_after_step)


def _with_float_weight(name: str, rest: str) -> Callable[..., Tensor]:
    """Returns `f(cached, q, scale, weight, ...)` for the operator of this name."""
    product, fake = getattr(ops, name).default, getattr(_fakes, name)

    def run_cached(q: Tensor, scale: Tensor, weight: Tensor, *others: Any) -> Any:
        return product(q, scale, *cached_weight(weight), *others)

    def run_fake(q: Tensor, scale: Tensor, weight: Tensor, *others: Any) -> Any:
        w_q = weight.new_empty(weight.shape, dtype=torch.int8)
        return fake(q, scale, w_q, scale.new_empty(weight.shape[0]), *others)

    # torch.compile cannot trace the cache, so to it the lookup is part of an operator.
    library.define(f"cached_{name}(Tensor q, Tensor scale, Tensor weight, {rest}) -> Tensor")
    library.impl(f"cached_{name}", run_cached, "CompositeExplicitAutograd")
    library.impl(f"cached_{name}", torch.library.fallthrough_kernel, "Autograd")
    register_fake(f"cached_{name}", run_fake)
    opaque = getattr(ops, f"cached_{name}").default

    def run(cached: bool, q: Tensor, scale: Tensor, weight: Tensor, *others: Any) -> Any:
        if not cached:
            return product(q, scale, *quantize_weight(weight), *others)
        if torch.compiler.is_compiling():
            return opaque(q, scale, weight, *others)
        return run_cached(q, scale, weight, *others)

    return run


linear = _with_float_weight("linear", "Tensor? bias, ScalarType out_dtype")
conv2d = _with_float_weight(
    "conv2d", "Tensor? bias, int[2] stride, int[2] padding, int[2] dilation, ScalarType out_dtype"
)


def about_to_change(weight: Tensor) -> None:
    """Its gradient is being computed, so an optimizer may follow, even in evaluation mode."""
    if not torch.compiler.is_compiling():
        mark_stale(weight)


class CachesWeight(torch.nn.Module):
    weight: Tensor

    def _may_cache(self) -> bool:
        # A compiled backward pass cannot call about_to_change.
        compiles_training = torch.compiler.is_compiling() and torch.is_grad_enabled()
        return not (self.training or (compiles_training and self.weight.requires_grad))

    def train(self, mode: bool = True) -> Any:
        mark_stale(self.weight)
        return super().train(mode)
