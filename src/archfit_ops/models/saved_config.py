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
WEIGHT_SCHEME = {
    "num_bits": 8,
    "type": "int",
    "symmetric": True,
    "strategy": "channel",
    "dynamic": False,
}
INPUT_SCHEME = WEIGHT_SCHEME | {"strategy": "token", "dynamic": True}


def update_saved_config(model: nn.Module) -> None:
    """Makes the config of each transformers model in `model` say that it has frozen layers."""
    for pretrained in _outermost_pretrained(model):
        frozen = [module for module in pretrained.modules() if isinstance(module, Frozen)]
        if frozen:
            is_standard = all(type(m) is FrozenLinear and not m.rotate for m in frozen)
            own = {"quant_method": QUANT_METHOD, "format": FORMAT}
            pretrained.config.quantization_config = _standard(pretrained) if is_standard else own
            if importlib.util.find_spec("transformers.core_model_loading"):  # version 5
                importlib.import_module(QUANT_METHOD)  # so that this process can load what it saves


def _outermost_pretrained(module: nn.Module) -> Iterator[Any]:
    if inherits_from(module, "transformers.modeling_utils.PreTrainedModel"):
        yield module
    else:
        for child in module.children():
            yield from _outermost_pretrained(child)


def _standard(model: Any) -> dict[str, Any]:
    """compressed-tensors' W8A8, which other libraries run too."""
    in_float = [
        name.removesuffix(".base_layer")  # the name that it has without peft's wrapper
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear) and not isinstance(module, Frozen)
    ]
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
        # A model without a head shares its config with the one that adds it.
        "ignore": [*in_float, "lm_head"] if model.base_model is model else in_float,
    }
