"""Converts frozen experts to compressed-tensors' layout, where each is a Linear of its own."""

from typing import Any

import torch
from torch import Tensor

from archfit_ops._compat import transformers_loading
from archfit_ops.layers.frozen_format import weight_names


def as_linears(model: Any, key: str, w_q: Tensor, w_scale: Tensor) -> dict[str, Tensor]:
    """Returns a stacked weight and its scales under the names of the model's float files."""
    weights, scales = (
        transformers_loading.as_published(model, {key: each}) for each in (w_q, w_scale)
    )
    entries = {
        **weights,
        **{f"{name}_scale": scales[name].reshape(*weights[name].shape[:-1], 1) for name in weights},
    }
    return {
        name: tensor.clone(memory_format=torch.contiguous_format)
        for name, tensor in entries.items()
    }


def obstacle(model: Any, name: str, experts: Any) -> str | None:
    """Returns why compressed-tensors' layout cannot describe these frozen experts, or None."""
    for weight in weight_names(experts):
        w_q = experts.get_buffer(f"{weight}_int8").to("meta")
        saved = transformers_loading.as_published(model, {f"{name}.{weight}": w_q})
        are_linears = all(
            key.endswith(".weight") and t.shape[-1] == w_q.shape[-1] for key, t in saved.items()
        )
        if experts.is_transposed or experts.has_bias or not are_linears:
            return f"{name} holds experts that this model's files do not store as Linears"
    return None
