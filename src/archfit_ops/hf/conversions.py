"""Which of transformers' conversions apply to frozen weights.

Many checkpoints name, merge or split weights differently from the model, and transformers converts
them while it loads and saves. In compressed-tensors' layout, a scale must be converted as its
weight is. In our own format, frozen weights keep the model's shapes and are only renamed.
"""

from collections.abc import Collection, Mapping, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from archfit_ops.hf import _transformers
from archfit_ops.layers.experts import frozen_experts
from archfit_ops.layers.frozen import is_frozen
from archfit_ops.layers.frozen_format import EXPERT_WEIGHTS, is_plain_int8, weight_names
from archfit_ops.models.kinds import has_experts

_SCALE, _ROTATION = "_scale", "_rotation"


def _leads_to(conversion: Any, names: Collection[str], suffixes: Sequence[str] = ("",)) -> bool:
    endings = tuple(name + suffix for name in names for suffix in suffixes)
    return all(target.removesuffix("$").endswith(endings) for target in conversion.target_patterns)


def _is_for_experts(conversion: Any) -> bool:
    return _leads_to(conversion, EXPERT_WEIGHTS, ("", _SCALE))


def _companions_of(conversion: Any) -> list[Any]:
    """A conversion that names a layer's `weight` leaves its scale and its rotation behind."""
    suffixes = (_SCALE, _ROTATION) if _leads_to(conversion, [".weight"]) else ()
    return [_transformers.with_suffix(conversion, suffix) for suffix in suffixes]


def _with_companions(conversions: Sequence[Any]) -> list[Any]:
    """Renamings apply in order, so each one's companions come right after it."""
    return [each for one in conversions for each in (one, *_companions_of(one))]


def _frozen_keys(model: Any) -> list[str]:
    modules = model.named_modules(remove_duplicate=False)
    return [f"{path}.{name}" for path, m in modules if is_frozen(m) for name in weight_names(m)]


def _others(model: Any, keys: Sequence[str]) -> list[Any]:
    """Leaves out the experts' conversions, those that reshape these keys, and those of scales."""
    return [
        each
        for each in _transformers.conversions_of(model)
        if not (_is_for_experts(each) or _transformers.reshapes(each, keys))
        if not _leads_to(each, [".weight"], (_SCALE, _ROTATION))
    ]


def for_own_format(model: Any) -> list[Any]:
    usual = () if frozen_experts(model) else _transformers.usual_conversions(model)
    return _with_companions([*_others(model, _frozen_keys(model)), *filter(_is_for_experts, usual)])


def for_compressed_tensors(model: Any) -> list[Any]:
    """A model that was loaded from our own format has not used those that reshape its weights."""
    keys = _frozen_keys(model)
    chosen = _others(model, keys) + [
        each
        for each in _transformers.usual_conversions(model)
        if _is_for_experts(each) or _transformers.reshapes(each, keys)
    ]
    return _with_companions(chosen)


def for_loading(conversions: Sequence[Any], shards: Sequence[Mapping[str, Tensor]]) -> list[Any]:
    """Returns the conversions that these files need, in place of a float checkpoint's."""
    int8 = {key: t for shard in shards for key, t in shard.items() if t.dtype == torch.int8}
    if not int8:
        return list(conversions)
    if any(key.endswith(EXPERT_WEIGHTS) and not is_plain_int8(t) for key, t in int8.items()):
        conversions = [each for each in conversions if not _is_for_experts(each)]
    stacking = [_transformers.with_suffix(c, _SCALE) for c in conversions if _is_for_experts(c)]
    return [*stacking, *_with_companions(conversions)]


def needs_our_loader(model: Any) -> bool:
    """In compressed-tensors' layout, transformers' own loader would not find all its scales."""
    modules = model.named_modules(remove_duplicate=False)
    scales = [f"{path}.weight{_SCALE}" for path, m in modules if isinstance(m, nn.Linear)]
    companions = chain.from_iterable(map(_companions_of, _transformers.usual_conversions(model)))
    return has_experts(model) or any(_transformers.changes(each, scales) for each in companions)


def obstacle(model: Any) -> str | None:
    """Says why the files cannot have a scale for each row of each int8 Linear, if they cannot."""
    state = {}
    for path, layer in model.named_modules(remove_duplicate=False):
        if isinstance(layer, nn.Linear):
            dtype = torch.int8 if is_frozen(layer) else torch.float32
            shape = layer.out_features, layer.in_features
            state[f"{path}.weight"] = torch.empty(shape, dtype=dtype, device="meta")
            if is_frozen(layer):
                state[f"{path}.weight{_SCALE}"] = torch.empty(shape[0], 1, device="meta")
    saved = _transformers.as_saved(model, state, for_compressed_tensors(model))
    for name in (key.removesuffix(_SCALE) for key in saved if key.endswith(_SCALE)):
        if name not in saved or saved[name + _SCALE].shape != (len(saved[name]), 1):
            return f"this model's files do not store {name} as a Linear's weight"
        if saved[name].dtype != torch.int8:
            return f"this model's files join int8 and float layers in {name}"
    return None
