"""How frozen experts are named in a checkpoint's files.

Most float checkpoints have a Linear for each expert, which transformers stacks while it loads and
splits while it saves. compressed-tensors' layout does the same, so there the scales must be stacked
too. Our own format keeps the experts stacked, so there nothing may touch them.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from archfit_ops.hf import _transformers
from archfit_ops.layers.frozen_format import EXPERT_WEIGHTS, is_plain_int8, weight_names

_SCALES = tuple(f"{name}_scale" for name in EXPERT_WEIGHTS)


def _is_for_experts(conversion: Any) -> bool:
    targets = (target.removesuffix("$") for target in conversion.target_patterns)
    return all(target.endswith(EXPERT_WEIGHTS + _SCALES) for target in targets)


def without_experts(conversions: Sequence[Any]) -> list[Any]:
    return [conversion for conversion in conversions if not _is_for_experts(conversion)]


def with_experts(conversions: Sequence[Any], usual: Sequence[Any]) -> list[Any]:
    """A model that was loaded from our own format has not used the experts' conversions."""
    return [*without_experts(conversions), *filter(_is_for_experts, usual)]


def for_loading(conversions: Sequence[Any], shards: Sequence[Mapping[str, Tensor]]) -> list[Any]:
    """Returns the conversions that these files need, in place of a float checkpoint's."""
    int8 = {key: t for shard in shards for key, t in shard.items() if t.dtype == torch.int8}
    if any(key.endswith(EXPERT_WEIGHTS) and not is_plain_int8(t) for key, t in int8.items()):
        return without_experts(conversions)
    of_experts = filter(_is_for_experts, conversions) if int8 else ()
    return [*(_transformers.with_suffix(each, "_scale") for each in of_experts), *conversions]


def as_linears(model: Any, key: str, w_q: Tensor, w_scale: Tensor) -> dict[str, Tensor]:
    """Returns a stacked weight and its scales under the names of the model's float files."""
    weights, scales = (_transformers.as_published(model, {key: each}) for each in (w_q, w_scale))
    entries = {
        **weights,
        **{f"{name}_scale": scales[name].reshape(*weights[name].shape[:-1], 1) for name in weights},
    }
    return {
        name: tensor.clone(memory_format=torch.contiguous_format)
        for name, tensor in entries.items()
    }


def obstacle(model: Any, name: str, experts: Any) -> str | None:
    """Says why compressed-tensors' layout cannot describe these frozen experts, if it cannot."""
    for weight in weight_names(experts):
        w_q = experts.get_buffer(f"{weight}_int8").to("meta")
        saved = _transformers.as_published(model, {f"{name}.{weight}": w_q})
        are_linears = all(
            key.endswith(".weight") and t.shape[-1] == w_q.shape[-1] for key, t in saved.items()
        )
        if experts.is_transposed or experts.has_bias or not are_linears:
            return f"{name} holds experts that this model's files do not store as Linears"
    return None
