"""Opens compressed-tensors checkpoints, which transformers hands to a quantizer of its own."""

import copy
import os
from collections.abc import Iterator, Mapping
from typing import Any

from transformers import AutoConfig

from archfit_ops.hf.quantizer import Int8Config
from archfit_ops.models.saved_config import INPUT_SCHEME, QUANT_METHOD, WEIGHT_SCHEME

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
_INT8_FORMATS = ("int-quantized", "naive-quantized")
# What compressed-tensors assumes for a key that is absent.
_DEFAULTS = {"num_bits": 8, "type": "int", "symmetric": True, "dynamic": False}


def from_pretrained(model_class: Any, name: str | os.PathLike[str], **kwargs: Any) -> Any:
    """`model_class.from_pretrained(name, **kwargs)`, with a frozen model as the result.

    An int8 checkpoint, ours or compressed-tensors' W8A8, runs as it is. A float one is frozen while
    it loads, by `quantization_config` if that is given. Any other scheme raises `ValueError`.
    """
    hub_arguments = {key: kwargs[key] for key in _HUB_ARGUMENTS if key in kwargs}
    config = copy.deepcopy(kwargs.get("config")) or AutoConfig.from_pretrained(
        name, **hub_arguments
    )
    saved = getattr(config, "quantization_config", None) or getattr(
        config.get_text_config(decoder=True), "quantization_config", None
    )
    if not saved:
        kwargs.setdefault("quantization_config", Int8Config())
    elif dict(saved).get("quant_method") != QUANT_METHOD:
        if differences := list(_differences_from_w8a8(dict(saved))):
            raise ValueError(
                f"archfit-ops cannot run {name}: it has {'; '.join(differences)}. It runs "
                "compressed-tensors W8A8 with symmetric int8 weights by channel and dynamic inputs "
                "by token. Load this one with transformers alone, or freeze its float original"
            )
        config.quantization_config = Int8Config().to_dict()
        # transformers takes settings such as use_cache=False only when it reads the config itself.
        if "config" not in kwargs:
            for key in kwargs.keys() - {"dtype", "torch_dtype", "quantization_config"}:
                if hasattr(config, key):
                    setattr(config, key, kwargs.pop(key))
        kwargs["config"] = config
    return model_class.from_pretrained(name, **kwargs)


def _differences_from_w8a8(config: Mapping[str, Any]) -> Iterator[str]:
    if config.get("quant_method") != "compressed-tensors":
        yield f"quant_method={config.get('quant_method')}"
        return
    if config.get("format") not in _INT8_FORMATS:
        yield f"format={config.get('format')}"
    yield from (f"a {key}" for key in ("kv_cache_scheme", "transform_config") if config.get(key))
    if (sparsity := (config.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        yield f"sparsity format={sparsity}"
    if not config.get("config_groups"):
        yield "no config_groups"
    for group in (config.get("config_groups") or {}).values():
        if not isinstance(group, Mapping):
            yield f"a config group without a scheme, {group}"
            continue
        if group.get("output_activations"):
            yield "quantized output_activations"
        for part, scheme in (("weights", WEIGHT_SCHEME), ("input_activations", INPUT_SCHEME)):
            if not group.get(part):
                yield f"unquantized {part}"
                continue
            given = _DEFAULTS | group[part]
            if wrong := [f"{k}={given.get(k)}" for k, v in scheme.items() if given.get(k) != v]:
                yield f"{part} with {', '.join(wrong)}"
