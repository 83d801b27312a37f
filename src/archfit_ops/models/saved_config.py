"""The `quantization_config` that tells a reader of `save_pretrained`'s files that they are int8."""

import importlib.util
from collections.abc import Iterator
from typing import Any

from torch import nn

from archfit_ops.layers import Frozen, FrozenLinear
from archfit_ops.layers.frozen_format import FORMAT
from archfit_ops.models.kinds import inherits_from

# transformers prints a method that it does not know, so this one is the module to import.
QUANT_METHOD = "archfit_ops.hf"
# It then loads the integers as floats. But it does refuse an `experts_implementation` that it does
# not know, in any model, and quotes it. So our configs name this one, which that module registers.
IMPORT_GUARD = f"int8 weights: import {QUANT_METHOD} to load them"
WEIGHT_SCHEME = {
    "num_bits": 8,
    "type": "int",
    "symmetric": True,
    "strategy": "channel",
    "dynamic": False,
}
INPUT_SCHEME = WEIGHT_SCHEME | {"strategy": "token", "dynamic": True}


def update_saved_config(model: nn.Module) -> None:
    """Makes each transformers config in `model` say that it has frozen layers."""
    for owner in _outermost_with_config(model):
        frozen = [module for module in owner.modules() if isinstance(module, Frozen)]
        if not frozen:
            continue
        # The standard layout lists the float layers, which a mere part of a model does not know.
        is_whole = inherits_from(owner, "transformers.modeling_utils.PreTrainedModel")
        if is_whole and all(type(m) is FrozenLinear and not m.rotate for m in frozen):
            owner.config.quantization_config = _standard(owner)
            vars(owner.config).pop("experts_implementation", None)
        else:
            owner.config.quantization_config = {"quant_method": QUANT_METHOD, "format": FORMAT}
            owner.config.experts_implementation = IMPORT_GUARD
        if importlib.util.find_spec("transformers.core_model_loading"):  # version 5
            importlib.import_module(QUANT_METHOD)  # so that this process can load what it saves


def _outermost_with_config(module: nn.Module) -> Iterator[Any]:
    """Models, or parts of one, such as its attention layers, which hold the same config."""
    config = vars(module).get("config")
    if inherits_from(config, "transformers.configuration_utils.PreTrainedConfig") or inherits_from(
        module, "transformers.modeling_utils.PreTrainedModel"
    ):
        yield module
    else:
        for child in module.children():
            yield from _outermost_with_config(child)


def _standard(model: Any) -> dict[str, Any]:
    """compressed-tensors' W8A8, which other libraries run too."""
    in_float = [
        name.removesuffix(".base_layer")  # the name that it has without peft's wrapper
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear) and not isinstance(module, Frozen)
    ]
    if model.base_model is model:  # it shares its config with any model that adds a head to it
        in_float += [*(f"{model.base_model_prefix}.{name}" for name in in_float), "lm_head"]
    group = {
        "targets": ["Linear"],
        "weights": dict(WEIGHT_SCHEME),
        "input_activations": dict(INPUT_SCHEME),
    }
    return {
        "quant_method": "compressed-tensors",
        "format": "int-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": in_float,
    }
