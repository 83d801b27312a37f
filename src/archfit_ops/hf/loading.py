"""`from_pretrained` for any checkpoint, even one that the library would not hand to us."""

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
    """`model_class.from_pretrained(name, **kwargs)`, with a frozen model as the result.

    An int8 checkpoint, ours or compressed-tensors' W8A8, runs as it is. A float one is frozen while
    it loads, by `quantization_config` if that is given. Any other scheme raises `ValueError`.
    """
    refuse_tensor_parallelism(kwargs)
    if any(base.__module__.startswith("diffusers.") for base in model_class.__mro__):
        return importlib.import_module("archfit_ops.hf.diffusion").load(model_class, name, **kwargs)
    hub_arguments = {key: kwargs[key] for key in _HUB_ARGUMENTS if key in kwargs}
    reader = getattr(model_class, "config_class", None) or AutoConfig  # a tower reads its own part
    config = copy.deepcopy(kwargs.get("config")) or reader.from_pretrained(name, **hub_arguments)
    saved = getattr(config, "quantization_config", None) or getattr(
        config.get_text_config(decoder=True), "quantization_config", None
    )
    if not saved and name is not None and kwargs.get("config") is not None:
        # Only the folder's own config says whether its weights are transformed.
        in_folder, _ = PreTrainedConfig.get_config_dict(name, **hub_arguments)
        saved = in_folder.get("quantization_config")
        if saved and saved.get("quant_method") == QUANT_METHOD:
            saved = None  # the tensors say all the rest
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
