"""Loads and saves frozen diffusers models. Importing this module registers that with diffusers."""

import functools
import os
import warnings
from typing import Any

import torch
from diffusers.configuration_utils import FrozenDict
from diffusers.models.model_loading_utils import load_state_dict
from diffusers.models.modeling_utils import ModelMixin
from diffusers.quantizers import auto
from diffusers.quantizers.base import DiffusersQuantizer
from diffusers.quantizers.pipe_quant_config import PipelineQuantizationConfig
from torch import Tensor, nn

from archfit_ops._compat.diffusers import copy_with_config
from archfit_ops._compat.torch import buffer_dict
from archfit_ops.fusion.static import storage
from archfit_ops.hf.arguments import loading_arguments, refuse_offloading, refuse_tensor_parallelism
from archfit_ops.hf.checkpoint import CheckpointLoader
from archfit_ops.hf.config import QUANT_METHOD, SAVED, Int8Config
from archfit_ops.layers.frozen import is_frozen
from archfit_ops.models.selection import Layer

_STORED_AS_IS = ("weight_scale", "weight_rotation", *storage.ENTRIES)
_save_pretrained = ModelMixin.save_pretrained


class Int8DiffusersQuantizer(DiffusersQuantizer):
    """Freezes a diffusers model while it loads. Pickled models name this class."""

    use_keep_in_fp32_modules = True
    is_serializable = is_trainable = is_compileable = True
    supports_parallel_loading = False
    quantization_config: Any
    _loading: CheckpointLoader

    def validate_environment(self, *_: Any, device_map: Any = None, **kwargs: Any) -> None:
        refuse_offloading(device_map)

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        arguments = loading_arguments()
        refuse_tensor_parallelism(arguments)
        wide, files = kwargs["keep_in_fp32_modules"] or (), arguments["resolved_model_file"]

        def float_dtype(layer: Layer) -> torch.dtype:
            is_wide = any(part in wide for part in layer.name.split("."))
            return torch.float32 if is_wide else layer.module.weight.dtype

        # The files are mapped into memory, so this reads only their headers.
        shards = (
            [arguments["state_dict"]] if arguments["state_dict"] else map(load_state_dict, files)
        )
        entries = ((key, value.to("meta")) for shard in shards for key, value in shard.items())
        self._loading = CheckpointLoader(model, self.quantization_config, entries, float_dtype)
        self.pre_quantized = self._loading.is_int8

    def check_if_quantized_param(
        self, model: Any, param_value: Tensor, param_name: str, state_dict: Any, **kwargs: Any
    ) -> bool:
        if self.pre_quantized and param_name.rpartition(".")[2] in _STORED_AS_IS:
            return True
        return param_name in self._loading.by_key

    def check_quantized_param_shape(self, name: str, own: Tensor, saved: Tensor) -> None:
        raise ValueError(
            f"{name} is {list(saved.shape)} in the checkpoint, but the model needs "
            f"{list(own.shape)}; use the config that belongs to the checkpoint"
        )

    def create_quantized_param(  # type: ignore[override]
        self,
        model: Any,
        value: Tensor,
        key: str,
        device: Any,
        state_dict: Any,
        *_: Any,
        **kwargs: Any,
    ) -> None:
        if not self.pre_quantized:
            self._loading.take_float_weight(key, value.to(device))
            return
        path, _dot, name = key.rpartition(".")
        # diffusers has cast `value` to the model's dtype, so the saved tensor is used instead.
        module, saved = model.get_submodule(path), state_dict[key].to(device)
        setattr(module, name, saved if name in buffer_dict(module) else nn.Parameter(saved, False))

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        # The model keeps its quantizer, which must not hold on to the loader.
        loading = vars(self).pop("_loading")
        loading.make_layers_frozen()
        loading.finish(model)
        # Frozen layers can be cast, but diffusers refuses to cast a quantized model.
        model.is_quantized = False
        return model


@functools.wraps(_save_pretrained)
def _save_with_true_config(self: Any, *args: Any, **kwargs: Any) -> Any:
    if not any(map(is_frozen, self.modules())):
        return _save_pretrained(self, *args, **kwargs)
    config = FrozenDict({**self.config, "quantization_config": dict(SAVED)})
    return _save_pretrained(copy_with_config(self, config), *args, **kwargs)


def load(model_class: Any, name: str | os.PathLike[str], **kwargs: Any) -> Any:
    """Loads a diffusers model or pipeline in frozen form.

    In a pipeline, only the denoiser is frozen by default, since it takes nearly all of the time.
    """
    config = kwargs.pop("quantization_config", None) or Int8Config()
    is_pipeline = any("Pipeline" in base.__name__ for base in model_class.__mro__)
    if is_pipeline and isinstance(config, Int8Config):
        config = PipelineQuantizationConfig(quant_mapping={"unet": config, "transformer": config})
    with warnings.catch_warnings():
        # diffusers gives this warning when the checkpoint is int8 already.
        warnings.filterwarnings("ignore", "You passed `quantization_config`")
        return model_class.from_pretrained(name, quantization_config=config, **kwargs)


auto.AUTO_QUANTIZER_MAPPING[QUANT_METHOD] = Int8DiffusersQuantizer
auto.AUTO_QUANTIZATION_CONFIG_MAPPING[QUANT_METHOD] = Int8Config
ModelMixin.save_pretrained = _save_with_true_config  # type: ignore[method-assign]
