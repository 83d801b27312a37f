"""`from_pretrained`, which also opens checkpoints that name another library's quantizer."""

import copy
import importlib
import os
from typing import Any

from transformers import AutoConfig, PreTrainedConfig

from archfit_ops.hf.arguments import refuse_tensor_parallelism
from archfit_ops.hf.compressed import SAVED_SCHEME, differences_from_w8a8
from archfit_ops.hf.config import QUANT_METHOD, Int8Config

_HUB_ARGUMENTS = (
    "cache_dir",
    "force_download",
    "local_files_only",
    "proxies",
    "revision",
    "subfolder",
    "token",
    "trust_remote_code",
)


def from_pretrained(model_class: Any, name: str | os.PathLike[str], **kwargs: Any) -> Any:
    """Loads a float or int8 checkpoint as a frozen model.

    An int8 checkpoint, either ours or compressed-tensors' W8A8, is loaded as int8. A float one is
    frozen while it loads. Any other quantization scheme raises `ValueError`.

    Args:
        model_class: A transformers or diffusers class, such as `AutoModelForCausalLM` or
            `DiffusionPipeline`.
        name: A folder, or a model's name on the Hugging Face Hub.
        **kwargs: Arguments for `model_class.from_pretrained`. Pass an `Int8Config` as
            `quantization_config` to choose how a float checkpoint is frozen.

    Returns:
        The frozen model, or a pipeline whose `unet` or `transformer` is frozen.
    """
    refuse_tensor_parallelism(kwargs)
    if any(base.__module__.startswith("diffusers.") for base in model_class.__mro__):
        return importlib.import_module("archfit_ops.hf.diffusion").load(model_class, name, **kwargs)
    hub_arguments = {key: kwargs[key] for key in _HUB_ARGUMENTS if key in kwargs}
    # The class of a sub-model, such as CLIP's text encoder, reads only its own part of the config.
    reader = getattr(model_class, "config_class", None) or AutoConfig
    config = copy.deepcopy(kwargs.get("config")) or reader.from_pretrained(name, **hub_arguments)
    saved = getattr(config, "quantization_config", None) or getattr(
        config.get_text_config(decoder=True), "quantization_config", None
    )
    if not saved and name is not None and kwargs.get("config") is not None:
        # Only the folder's own config says whether its weights are transformed.
        in_folder, _ = PreTrainedConfig.get_config_dict(name, **hub_arguments)
        saved = in_folder.get("quantization_config")
        if saved and saved.get("quant_method") == QUANT_METHOD:
            saved = None  # in our own format, the tensors show which layers are int8
    if not saved:
        kwargs.setdefault("quantization_config", Int8Config())
    elif dict(saved).get("quant_method") != QUANT_METHOD:
        if differences := list(differences_from_w8a8(dict(saved))):
            raise ValueError(
                f"archfit-ops cannot run {name}: it has {'; '.join(differences)}. It runs "
                "compressed-tensors W8A8 with symmetric int8 weights by channel and dynamic inputs "
                "by token. Freeze this model's float original, or serve it with an engine that "
                "supports all of its scheme"
            )
        setattr(config, SAVED_SCHEME, dict(saved))
        config.quantization_config = Int8Config().to_dict()
        # transformers takes settings such as use_cache=False only when it reads the config itself.
        if "config" not in kwargs:
            for key in kwargs.keys() - {"dtype", "torch_dtype", "quantization_config"}:
                if hasattr(config, key):
                    setattr(config, key, kwargs.pop(key))
        kwargs["config"] = config
    return model_class.from_pretrained(name, **kwargs)
