"""Runs transformers' fused experts as two grouped int8 matmuls, on tokens sorted by expert.

Such a module has each projection of all its experts in one tensor. Its attributes say how those
tensors are laid out, and its methods compute the steps between and after the matmuls.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from archfit_ops._compat.transformers import apply_post_expert_norm, gate_of
from archfit_ops.layers.activations import activation_of
from archfit_ops.layers.bypassing import may_fuse
from archfit_ops.layers.forms import Form, form_of
from archfit_ops.layers.frozen import FrozenForm, int8_weight
from archfit_ops.layers.frozen_format import EXPERT_WEIGHTS, weight_names
from archfit_ops.layers.gradients import (
    needs_gradient,
    refuse_unsupported,
    wanted_gradients,
    with_gradient,
    without_gradient,
)
from archfit_ops.layers.quantize_inputs import compute_dtype, quantize_weight
from archfit_ops.operators.fakes import can_fuse_rows
from archfit_ops.operators.functional import dequantize_int8, quantize_int8
from archfit_ops.operators.registration import ANY_DEVICE, library, ops, register_fake

MOE_MODULE = "transformers.integrations.moe"  # the module that gives every such class its `forward`
KNOWN_FEATURES = ("has_gate", "has_bias", "has_post_expert_norm")

Projection = tuple[Tensor, Tensor, Tensor | None]  # the integers, their scales and the bias
_grouped_linear = ops.grouped_linear.default


def _grouped_grad_input(
    grad: Tensor, w_q: Tensor, w_scale: Tensor, boundaries: Tensor, rotate: bool
) -> Tensor:
    """Returns the gradient of a grouped matmul's input, dequantizing one expert at a time.

    It waits for the GPU, because it needs the number of rows of each expert.
    """
    parts = enumerate(grad.tensor_split(boundaries.tolist()))
    return torch.cat(
        [
            part @ dequantize_int8(w_q[i], w_scale[i], grad.dtype, rotate=rotate)
            for i, part in parts
            if len(part) or i == 0
        ]
    )


library.define(
    "grouped_grad_input(Tensor grad, Tensor w_q, Tensor w_scale, Tensor boundaries, bool rotate)"
    " -> Tensor",
    tags=[torch.Tag.cudagraph_unsafe] if hasattr(torch.Tag, "cudagraph_unsafe") else [],
)
library.impl("grouped_grad_input", _grouped_grad_input, ANY_DEVICE)
register_fake(
    "grouped_grad_input", lambda grad, w_q, *_: grad.new_empty((grad.shape[0], w_q.shape[2]))
)


class _GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        w_q: Tensor,
        w_scale: Tensor,
        boundaries: Tensor,
        dtype: torch.dtype,
        rotate: bool,
    ) -> Tensor:
        ctx.save_for_backward(w_q, w_scale, boundaries)
        ctx.rotate = rotate
        y: Tensor = _grouped_linear(
            *quantize_int8(x, "row", rotate=rotate), w_q, w_scale, None, boundaries, dtype
        )
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        wanted_gradients(ctx, 1)  # raises if a second derivative is wanted
        return ops.grouped_grad_input(grad, *ctx.saved_tensors, ctx.rotate), *[None] * 5


def _activate(experts: Any, y: Tensor) -> Tensor:
    activated: Tensor = gate_of(experts)(y) if experts.has_gate else experts.act_fn(y)
    return activated


def _quantized_activation(experts: Any, y: Tensor) -> tuple[Tensor, Tensor]:
    """Applies the gate or activation and quantizes the result, in one kernel where possible.

    Compiled code gets the separate operators, which the compiler fuses itself.
    """
    gate = gate_of(experts)
    is_usual = may_fuse() and (
        not experts.has_gate or getattr(gate, "__module__", None) == MOE_MODULE
    )
    if is_usual and (name := activation_of(experts.act_fn)):
        x, multiplier = y.chunk(2, dim=-1) if experts.has_gate else (y, None)
        if can_fuse_rows(x):
            q, scale = ops.activation_quantize.default(x, multiplier, name, experts.rotate)
            return q, scale
    return quantize_int8(_activate(experts, y), "row", rotate=experts.rotate)


def _expert_of_each_row(boundaries: Tensor, tokens: Tensor) -> Tensor:
    rows = torch.arange(tokens.shape[0], dtype=boundaries.dtype, device=boundaries.device)
    return torch.bucketize(rows, boundaries, right=True)


def _after_experts(experts: Any, y: Tensor, boundaries: Tensor, tokens: Tensor) -> Tensor:
    if getattr(experts, "has_post_expert_norm", False):
        y = apply_post_expert_norm(experts, y, _expert_of_each_row(boundaries, tokens))
    return y


def _take_rows(q: Tensor, tokens: Tensor) -> Tensor:
    """Gathers the int8 rows of these tokens.

    Inductor's gather is slow on single bytes, so compiled code gathers eight at a time.
    """
    if torch.compiler.is_compiling() and q.shape[1] % 8 == 0:
        return q.view(torch.int64).index_select(0, tokens).view(torch.int8)
    return q.index_select(0, tokens)


def _mix(
    experts: Any, up: Projection, down: Projection, x: Tensor, choices: Tensor, weights: Tensor
) -> Tensor:
    """Runs each token through its chosen experts, and returns the weighted sum of the results."""
    tokens, positions, boundaries = ops.sort_choices.default(choices, up[0].shape[0])
    dtype = compute_dtype(x)
    q, scale = quantize_int8(x, "row", rotate=experts.rotate)
    y = _grouped_linear(
        _take_rows(q, tokens), scale.index_select(0, tokens), *up, boundaries, dtype
    )
    y = _grouped_linear(*_quantized_activation(experts, y), *down, boundaries, dtype)
    mixed: Tensor = ops.mix_rows.default(
        _after_experts(experts, y, boundaries, tokens), positions, weights
    )
    return mixed


def _mix_with_gradients(
    experts: Any, up: Projection, down: Projection, x: Tensor, choices: Tensor, weights: Tensor
) -> Tensor:
    """Does what `_mix` does, in steps that autograd can follow."""
    tokens, positions, boundaries = ops.sort_choices.default(choices, up[0].shape[0])

    def project(rows: Tensor, w_q: Tensor, w_scale: Tensor, bias: Tensor | None) -> Tensor:
        y = with_gradient(
            _GroupedLinear, rows, w_q, w_scale, boundaries, compute_dtype(x), experts.rotate
        )
        return y if bias is None else y + bias[_expert_of_each_row(boundaries, tokens)].to(y.dtype)

    y = project(_activate(experts, project(x.index_select(0, tokens), *up)), *down)
    chosen = _after_experts(experts, y, boundaries, tokens)[positions.clamp_min(0)]
    return (chosen * weights.where(positions >= 0, 0).unsqueeze(-1)).sum(1)


def _forward(
    integers_of: Callable[[Any, str], tuple[Tensor, Tensor]],
    experts: Any,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
) -> Tensor:
    def projection(name: str) -> Projection:
        w_q, w_scale = integers_of(experts, name)
        bias = getattr(experts, f"{name}_bias") if experts.has_bias else None
        return w_q, w_scale.flatten(1), bias

    up, down = (projection(name) for name in weight_names(experts))
    sources = [hidden_states, top_k_weights, *experts.parameters()]
    refuse_unsupported(*sources)
    arguments = experts, up, down, hidden_states, top_k_index.long(), top_k_weights
    if any(needs_gradient(source) for source in sources):
        return _mix_with_gradients(*arguments).to(hidden_states.dtype)
    return without_gradient(_mix(*arguments), *sources).to(hidden_states.dtype)


def _quantized_now(experts: Any, name: str) -> tuple[Tensor, Tensor]:
    weight = getattr(experts, name)
    return quantize_weight(weight.mT if experts.is_transposed else weight, experts.rotate)


# TRIAL_EXPERTS quantizes float weights on each call, and gives them no gradient. Only `sensitivity`
# uses it.
TRIAL_EXPERTS = Form("trial experts", {"forward": functools.partial(_forward, _quantized_now)})
FROZEN_EXPERTS = FrozenForm(
    "frozen experts", functools.partial(_forward, int8_weight), weights=EXPERT_WEIGHTS
)


def frozen_experts(model: nn.Module) -> dict[str, Any]:
    modules = model.named_modules(remove_duplicate=False)
    return {name: module for name, module in modules if form_of(module) is FROZEN_EXPERTS}
