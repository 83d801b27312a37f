"""Reads from a checkpoint's headers which layers it holds as int8."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.modeling_utils import load_state_dict

from archfit_ops.layers.frozen_format import is_quantization_entry


def int8_layers(model: Any, files: Sequence[str]) -> dict[str, dict[str, Tensor]]:
    """For each such layer of the model, by name, its entries as meta tensors."""
    by_layer: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in _renamed_entries(model, files):
        layer, _, name = key.rpartition(".")
        by_layer[layer][name] = tensor
    modules = dict(model.named_modules(remove_duplicate=False))
    return {
        layer: {name: tensor for name, tensor in entries.items() if is_quantization_entry(name)}
        for layer, entries in by_layer.items()
        if layer in modules and _is_quantized(entries)
    }


def _is_quantized(entries: dict[str, Tensor]) -> bool:
    has_int8 = any(tensor.dtype == torch.int8 for tensor in entries.values())
    return has_int8 or "weight_scale" in entries


def _renamed_entries(model: Any, files: Sequence[str]) -> Iterator[tuple[str, Tensor]]:
    """Under the names that transformers will load them as, which may differ from the files'."""
    mapping = get_model_conversion_mapping(model)
    renamings = [entry for entry in mapping if isinstance(entry, WeightRenaming)]
    converters = [entry for entry in mapping if isinstance(entry, WeightConverter)]
    targets = {source: c.target_patterns for c in converters for source in c.source_patterns}
    # The renaming adds or drops the base model's prefix only for keys that it finds in here.
    known = dict(model.state_dict())
    for key in [key for key in known if key.endswith(".weight")]:
        layer = key.removesuffix("weight")
        for name in ("weight_scale", "weight_rotation", "input_scale"):
            known[layer + name] = known[key]

    for file in files:
        for key, tensor in load_state_dict(file, map_location="meta").items():
            prefix = model.base_model_prefix
            renamed, source = rename_source_key(key, renamings, converters, prefix, known)
            if renamed not in known and key in known:
                renamed, source = key, None
            if source is None:
                yield renamed, tensor
            else:  # a fused tensor, which is split among several layers
                yield from (
                    (renamed.replace(targets[source][0], t), tensor) for t in targets[source]
                )
