"""The transformers quantizer: freezes each weight as it is read, or loads int8 ones as they are."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.quantizers.auto import register_quantizer
from transformers.quantizers.base import HfQuantizer

from archfit_ops._compat import transformers_loading
from archfit_ops.fusion.static import storage
from archfit_ops.hf import conversions
from archfit_ops.hf.arguments import loading_arguments, refuse_offloading, refuse_tensor_parallelism
from archfit_ops.hf.checkpoint import CheckpointLoader
from archfit_ops.hf.compressed import SAVED_SCHEME, transforms_to_undo, undo_transforms
from archfit_ops.hf.config import QUANT_METHOD, Int8Config
from archfit_ops.layers.frozen_format import EXPERT_WEIGHTS
from archfit_ops.models.freeze_layers import weights_of
from archfit_ops.models.selection import Layer

# Pickled models look these two classes up in this module.
__all__ = ["Int8Config", "Int8Quantizer"]


class _FreezeOnLoad(transformers_loading.ConversionOps):
    def __init__(self, loading: CheckpointLoader) -> None:
        self.loading = loading

    def convert(self, input_dict: dict[str, Any], *_: Any, **kwargs: Any) -> dict[str, Any]:
        """Takes the weights to freeze, and returns the rest for transformers to load."""
        taken = input_dict.keys() & self.loading.by_key.keys()
        for key in taken:
            loaded = input_dict[key]
            self.loading.take_float_weight(key, loaded[0] if isinstance(loaded, list) else loaded)
            kwargs["missing_keys"].discard(key)
        return {key: value for key, value in input_dict.items() if key not in taken}


def _possible_keys(model: Any) -> dict[str, Tensor]:
    """Returns every key that an int8 checkpoint of this model may have."""
    known, nothing = dict(model.state_dict()), torch.empty((), device="meta")
    for layer in [key.removesuffix("weight") for key in known if key.endswith(".weight")]:
        known |= {
            layer + name: nothing for name in ("weight_scale", "weight_rotation", "input_scale")
        }
    for weight in [key for key in known if key.endswith(EXPERT_WEIGHTS)]:
        known |= {weight + part: nothing for part in ("_scale", "_rotation")}
    for path, _ in model.named_modules():
        known |= {f"{path}.{name}".removeprefix("."): nothing for name in storage.ENTRIES}
    return known


@register_quantizer(QUANT_METHOD)
class Int8Quantizer(HfQuantizer):
    quantization_config: Int8Config
    pre_quantized: bool
    _loading: CheckpointLoader

    def validate_environment(self, *_: Any, device_map: Any = None, **kwargs: Any) -> None:
        refuse_offloading(device_map)

    def _process_model_before_weight_loading(
        self, model: Any, checkpoint_files: Sequence[str] | None = None, **kwargs: Any
    ) -> None:
        arguments = loading_arguments()
        refuse_tensor_parallelism(arguments)
        transformers_loading.remove_import_guard(model)

        def float_dtype(layer: Layer) -> torch.dtype:
            name, weight = weights_of(layer.module).popitem()
            return transformers_loading.float_dtype(model, f"{layer.name}.{name}", weight.dtype)

        shards = list(map(transformers_loading.read_header, checkpoint_files or ()))
        shards = shards or [{k: v.to("meta") for k, v in (arguments["state_dict"] or {}).items()}]
        self._adapt = functools.partial(conversions.for_loading, shards=shards)
        entries = transformers_loading.as_loaded(
            model, shards, _possible_keys(model), arguments["key_mapping"], self._adapt
        )
        tied = {*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()}
        scheme = vars(model.config).pop(SAVED_SCHEME, {})
        self._transforms = transforms_to_undo(scheme, checkpoint_files or ())
        self._loading = CheckpointLoader(
            model, self.quantization_config, entries, float_dtype, tied
        )
        self.pre_quantized = self._loading.is_int8

    def update_weight_conversions(self, weight_conversions: Any, *_: Any) -> Any:
        return vars(self).pop("_adapt", list)(weight_conversions)

    def param_needs_quantization(self, model: Any, param_name: str, **kwargs: Any) -> bool:
        is_loading_floats = hasattr(self, "_loading") and not self.pre_quantized
        return is_loading_floats and param_name in self._loading.by_key

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        is_int8 = hasattr(self, "_loading") and param_name in self._loading.by_key
        return 1 if is_int8 else param.element_size()

    def get_quantize_ops(self) -> transformers_loading.ConversionOps:
        return _FreezeOnLoad(self._loading)

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        # The model keeps its quantizer, which must not hold on to the loader.
        loading = vars(self).pop("_loading")
        loading.make_layers_frozen()
        undo_transforms(model, vars(self).pop("_transforms"))
        loading.finish(model)
        return model

    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True

    @property
    def is_compileable(self) -> bool:
        return True
