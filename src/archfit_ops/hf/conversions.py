"""Chooses which of transformers' weight conversions apply to frozen weights.

Many checkpoints name, merge or split weights differently from the model, and transformers converts
them while it loads and saves. In compressed-tensors' layout, a scale must be converted as its
weight is. In our own format, frozen weights keep the model's shapes and are only renamed.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from archfit_ops._compat import transformers_loading
from archfit_ops.layers.experts import frozen_experts
from archfit_ops.layers.frozen import is_frozen
from archfit_ops.layers.frozen_format import EXPERT_WEIGHTS, is_plain_int8, weight_names
from archfit_ops.models.kinds import has_experts

_SCALE, _ROTATION = "_scale", "_rotation"


def _targets_end_with(
    conversion: Any, names: Collection[str], suffixes: Sequence[str] = ("",)
) -> bool:
    """Whether every target of the conversion ends with one of `names` plus one of `suffixes`."""
    endings = tuple(name + suffix for name in names for suffix in suffixes)
    return all(target.removesuffix("$").endswith(endings) for target in conversion.target_patterns)


def _is_for_experts(conversion: Any) -> bool:
    return _targets_end_with(conversion, EXPERT_WEIGHTS, ("", _SCALE))


def _is_for_scale_or_rotation(conversion: Any) -> bool:
    return _targets_end_with(conversion, [".weight"], (_SCALE, _ROTATION))


def _for_scale_and_rotation(conversion: Any) -> list[Any]:
    """Returns copies of a `weight`'s conversion for that weight's scale and rotation.

    The conversion itself matches only the weight's key.
    """
    suffixes = (_SCALE, _ROTATION) if _targets_end_with(conversion, [".weight"]) else ()
    return [transformers_loading.with_suffix(conversion, suffix) for suffix in suffixes]


def _with_scales_and_rotations(conversions: Iterable[Any]) -> list[Any]:
    """Puts each conversion's copies for the scale and rotation right after it, as order matters."""
    return [each for one in conversions for each in (one, *_for_scale_and_rotation(one))]


def _frozen_keys(model: Any) -> list[str]:
    modules = model.named_modules(remove_duplicate=False)
    return [f"{path}.{name}" for path, m in modules if is_frozen(m) for name in weight_names(m)]


def for_own_format(model: Any) -> list[Any]:
    """Returns the conversions to undo when saving: those that leave frozen weights whole."""
    keys, keeps_experts_stacked = _frozen_keys(model), bool(frozen_experts(model))
    return _with_scales_and_rotations(
        each
        for each in transformers_loading.conversions_of(model)
        if not (transformers_loading.reshapes(each, keys) or _is_for_scale_or_rotation(each))
        if not (keeps_experts_stacked and _is_for_experts(each))
    )


def for_compressed_tensors(model: Any) -> list[Any]:
    """Returns the conversions to undo when saving: those that lead to the float files' names."""
    keys, usual = _frozen_keys(model), transformers_loading.usual_conversions(model)
    # A model that was loaded from our own format has not used those that reshape its weights.
    if has_experts(model) or any(transformers_loading.reshapes(each, keys) for each in usual):
        return _with_scales_and_rotations(usual)
    return for_own_format(model)


def for_loading(conversions: Sequence[Any], shards: Sequence[Mapping[str, Tensor]]) -> list[Any]:
    """Adapts a float checkpoint's conversions to these shards, which may hold int8 weights."""
    int8 = {key: t for shard in shards for key, t in shard.items() if t.dtype == torch.int8}
    if not int8:
        return list(conversions)
    if any(key.endswith(EXPERT_WEIGHTS) and not is_plain_int8(t) for key, t in int8.items()):
        conversions = [each for each in conversions if not _is_for_experts(each)]
    stacking = [
        transformers_loading.with_suffix(c, _SCALE) for c in conversions if _is_for_experts(c)
    ]
    return [*stacking, *_with_scales_and_rotations(conversions)]


def _linears(model: Any) -> dict[str, nn.Linear]:
    modules = model.named_modules(remove_duplicate=False)
    return {f"{path}.weight": m for path, m in modules if isinstance(m, nn.Linear)}


def _in_files(model: Any, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return transformers_loading.as_saved(model, state, for_compressed_tensors(model))


def _meta_weight(layer: nn.Linear, dtype: torch.dtype = torch.int8) -> Tensor:
    return torch.empty(layer.out_features, layer.in_features, dtype=dtype, device="meta")


def merged_with_others(model: Any, chosen: Collection[nn.Module]) -> str | None:
    """Returns a saved weight's name if it merges `chosen` Linears with others, or else None."""

    def holding(are_chosen: bool) -> set[str]:
        """Returns the names of the saved weights that hold rows of the chosen Linears, or others.

        Only those Linears are given float weights, and a merged tensor is float if any part is.
        """
        state = {
            key: _meta_weight(
                layer, torch.float32 if (layer in chosen) == are_chosen else torch.int8
            )
            for key, layer in _linears(model).items()
        }
        return {name for name, t in _in_files(model, state).items() if t.is_floating_point()}

    return min(holding(True) & holding(False), default=None)


def obstacle(model: Any) -> str | None:
    """Returns why the files cannot hold a scale for each row of each frozen Linear, or None."""
    frozen = {key: layer for key, layer in _linears(model).items() if is_frozen(layer)}
    if name := merged_with_others(model, set(frozen.values())):
        return f"its files merge frozen and skipped layers into {name}, so skip all or none"
    state = {key: _meta_weight(layer) for key, layer in frozen.items()}
    saved = _in_files(model, state | {key + _SCALE: t[:, :1] for key, t in state.items()})
    for name in (key for key in saved if not key.endswith(_SCALE)):
        scale = saved.get(name + _SCALE)
        if not name.endswith(".weight") or scale is None or scale.shape != (len(saved[name]), 1):
            return f"its files store a frozen Linear as {name}, which is no Linear's weight"
    return None
