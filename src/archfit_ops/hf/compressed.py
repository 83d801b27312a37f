"""Converts to and from compressed-tensors' W8A8 layout, which vLLM, SGLang and transformers read.

That layout's Hadamard transform does not flip signs, as our rotation does. So a weight that goes
from one to the other is rounded again.
"""

import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn

from archfit_ops._compat import transformers_loading
from archfit_ops._compat.torch import buffer_dict
from archfit_ops._reference import ROTATION_BLOCK
from archfit_ops.hf import conversions, experts
from archfit_ops.layers.experts import FROZEN_EXPERTS, frozen_experts
from archfit_ops.layers.forms import form_of
from archfit_ops.layers.frozen import is_frozen, take_frozen_form
from archfit_ops.layers.frozen_format import EXPERT_WEIGHTS, ROTATION, weight_names
from archfit_ops.layers.linear import FROZEN_LINEAR
from archfit_ops.operators.functional import dequantize_int8, quantize_int8

# While a model loads, this attribute of its config holds the checkpoint's `quantization_config`.
SAVED_SCHEME = "_archfit_scheme"
_TRANSFORM_GROUP = "blocks_of_"  # the prefix of the names of an export's transforms
# An export with transforms has this extra config group. SGLang, which would ignore the transforms
# and compute wrong results, raises for it because it has no weights. vLLM skips it because its one
# target ends in "Attention". No module has that class, so the group changes nothing else.
_TRANSFORM_GUARD = {"targets": ["NeedsTransformConfigAttention"], "weights": None}
_WEIGHTS = {
    "num_bits": 8,
    "type": "int",
    "symmetric": True,
    "strategy": "channel",
    "dynamic": False,
}
_INPUTS = _WEIGHTS | {"strategy": "token", "dynamic": True}
_INT8_FORMATS = ("int-quantized", "naive-quantized")
# What compressed-tensors assumes for a key that is absent.
_DEFAULTS = {"num_bits": 8, "type": "int", "symmetric": True, "dynamic": False}


def obstacle(model: nn.Module) -> str | None:
    """Returns why compressed-tensors' layout cannot describe this model, or None if it can."""
    for name, module in model.named_modules():
        if form_of(module) is FROZEN_EXPERTS:
            if problem := experts.obstacle(model, name, module):
                return problem
        elif is_frozen(module) and form_of(module) is not FROZEN_LINEAR:
            return f"{name} is a frozen {type(module).__name__}, and it covers nn.Linear only"
        if hasattr(module, "base_layer") and is_frozen(module.base_layer):
            return f"{name} has an adapter, which is saved by itself"
        if any(key.startswith("static_") for key in buffer_dict(module)):
            return "the model is calibrated"
    return conversions.obstacle(model)


def plain_state(model: nn.Module, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Returns `state` with frozen weights in float shapes, and experts as unrotated Linears."""
    modules = model.named_modules(remove_duplicate=False)
    frozen = {f"{name}.weight" for name, module in modules if is_frozen(module)}
    plain = {key: value.flatten(1) if key in frozen else value for key, value in state.items()}
    for path, module in frozen_experts(model).items():
        for key in (f"{path}.{name}" for name in weight_names(module) if f"{path}.{name}" in plain):
            w_q, w_scale = plain.pop(key).flatten(1, -2), plain.pop(f"{key}_scale")
            if plain.pop(f"{key}_rotation", None) is not None:
                each = (exported_weight(*pair, 1) for pair in zip(w_q, w_scale, strict=True))
                w_q, w_scale = map(torch.stack, zip(*each, strict=True))
            plain |= experts.as_linears(model, key, w_q.cpu(), w_scale.cpu())
    return plain


def _names(model: Any, weights: Mapping[str, Tensor]) -> list[str]:
    """Returns every name by which a reader may look up the layers that own these weights.

    transformers matches the names in the model, and vLLM and SGLang match those in the files. In
    the files, a mixture's experts are separate layers.
    """
    owners = [key.removesuffix(".weight") for key in weights if key.endswith(".weight")]
    linears = [name for name in owners if isinstance(model.get_submodule(name), nn.Linear)]
    on_meta = {key: value.to("meta") for key, value in weights.items()}
    stacked = {key: value for key, value in on_meta.items() if key.endswith(EXPERT_WEIGHTS)}
    saved = transformers_loading.as_saved(model, on_meta, conversions.for_compressed_tensors(model))
    in_files = [
        key.removesuffix(".weight")
        for key, value in (saved | transformers_loading.as_published(model, stacked)).items()
        if key.endswith(".weight") and value.dim() == 2
    ]
    # The files may be loaded with a head that this model lacks, or without the one that it has.
    prefix, has_head = f"{model.base_model_prefix}.", model.base_model is not model
    others = [name.removeprefix(prefix) if has_head else prefix + name for name in linears]
    return list(dict.fromkeys([*linears, *in_files, *others]))


def quantization_config(model: Any, block_sizes: Mapping[nn.Module, int] = {}) -> dict[str, Any]:
    """Returns the compressed-tensors `quantization_config` that describes a frozen model.

    `block_sizes` maps each layer whose input is transformed to the size of its Hadamard blocks.
    """
    modules = dict(model.named_modules(remove_duplicate=False))
    in_float = {
        key: value
        for key, value in model.named_parameters(remove_duplicate=False)
        if not isinstance(modules[key.rpartition(".")[0]], nn.Embedding)
    }
    ignore = _names(model, in_float) + (["lm_head"] if model.base_model is model else [])
    transforms = {}
    for size in sorted({block_sizes[m] for m in modules.values() if m in block_sizes}):
        layers = {name: m for name, m in modules.items() if block_sizes.get(m) == size}
        targets = _names(model, {f"{name}.weight": m.weight_int8 for name, m in layers.items()})
        steps = [
            {"targets": targets, "location": "input", "inverse": False},
            {"targets": targets, "location": "weight_input", "inverse": True},
        ]
        scheme = {"type": "hadamard", "head_dim": size, "apply": steps}
        transforms[f"{_TRANSFORM_GROUP}{size}"] = scheme
    group = {"targets": ["Linear"], "weights": dict(_WEIGHTS), "input_activations": dict(_INPUTS)}
    guard = {"needs_transform_config": dict(_TRANSFORM_GUARD)} if transforms else {}
    return {
        "quant_method": "compressed-tensors",
        "format": "int-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": group, **guard},
        "ignore": ignore,
        **({"transform_config": {"config_groups": transforms}} if transforms else {}),
    }


def metadata(config: Mapping[str, Any]) -> dict[str, str]:
    """Returns the metadata for each safetensors file's header: the `transform_config`, if any."""
    return {key: json.dumps(config[key]) for key in config.keys() & {"transform_config"}}


def transforms_in(files: Sequence[str]) -> Any:
    """Returns the `transform_config` in the files' headers, or None. Raises if they disagree."""

    def in_header(name: str) -> str:
        if not str(name).endswith(".safetensors"):
            return "null"
        with safe_open(name, "pt") as file:
            return str((file.metadata() or {}).get("transform_config", "null"))

    if len(found := set(map(in_header, files))) > 1:
        raise ValueError(f"{files[0]} and the other shards are of different exports; export again")
    return json.loads(found.pop()) if found else None


def is_rotated_export(config: Any) -> bool:
    """Whether this `quantization_config` is one that an export with `rotate=True` wrote."""
    if not isinstance(config, Mapping):
        return False
    groups = (config.get("transform_config") or {}).get("config_groups") or ()
    has_guard = _TRANSFORM_GUARD in (config.get("config_groups") or {}).values()
    return has_guard or any(name.startswith(_TRANSFORM_GROUP) for name in groups)


def transforms_to_undo(config: Mapping[str, Any], files: Sequence[str]) -> Any:
    """Returns the `transform_config` that the checkpoint's weights were saved with, or None.

    The files' headers take precedence, since another config may have been saved over the export's.
    """
    in_files = transforms_in(files)
    if files and not in_files and is_rotated_export(config):
        raise ValueError(
            f"the config is that of an export with rotate=True, but {files[0]} is not; "
            "remove that file if an earlier save left it behind, or export again"
        )
    return in_files or config.get("transform_config")


def block_size(layer: Any) -> int:
    """Returns the largest block size up to 64 that divides the layer's input width.

    All the blocks of a compressed-tensors transform must have one size.
    """
    return math.gcd(layer.in_features, ROTATION_BLOCK)


def _transformed(x: Tensor, size: int) -> Tensor:
    """Multiplies each block by Sylvester's normalized Hadamard matrix, which is its own inverse."""
    matrix = x.new_ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(x.new_tensor([[1, 1], [1, -1]]), matrix)
    blocks: Tensor = x.unflatten(-1, (-1, size))
    return (blocks.double() @ matrix.double() / math.sqrt(size)).flatten(-2).float()


def exported_weight(w_q: Tensor, w_scale: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Undoes a weight's rotation, transforms it in blocks of `size`, and quantizes it again.

    Returns the integers and scales on the CPU. A size of 1 means no transform.
    """
    values = dequantize_int8(w_q, w_scale.view(-1), rotate=True)
    w_q, w_scale = quantize_int8(_transformed(values, size), "row")
    return w_q.cpu(), w_scale[:, None].cpu()


def _matches(name: str, module: nn.Module, patterns: str | Iterable[str]) -> bool:
    classes = {cls.__name__ for cls in type(module).__mro__}
    return any(
        re.match(pattern[3:], name) if pattern.startswith("re:") else pattern in {name, *classes}
        for pattern in ([patterns] if isinstance(patterns, str) else patterns)
    )


def undo_transforms(model: Any, config: Mapping[str, Any] | None) -> None:
    """Replaces the checkpoint's Hadamard transform with our rotation in each layer that has one."""
    groups, prefix = (config or {}).get("config_groups") or {}, f"{model.base_model_prefix}."
    for name, layer in model.named_modules() if groups else ():
        names = (name, name.removeprefix(prefix), prefix + name)  # with and without a head
        sizes = [
            group["head_dim"]
            for group in groups.values()
            for step in group["apply"]
            if step["location"] == "input"
            if any(_matches(each, layer, step["targets"]) for each in names)
            if not any(_matches(each, layer, step.get("ignore") or ()) for each in names)
        ]
        if not sizes:
            continue
        if form_of(layer) is not FROZEN_LINEAR or len(sizes) > 1:
            raise ValueError(
                f"cannot load {name}: only an int8 Linear can have a transform, and only one"
            )
        values = dequantize_int8(layer.weight_int8, layer.weight_scale.view(-1))
        w_q, w_scale = quantize_int8(_transformed(values, sizes[0]), "row", rotate=True)
        layer.weight_int8, layer.weight_scale = w_q, w_scale[:, None]
        layer.weight_rotation, layer.rotate = w_q.new_tensor(ROTATION, dtype=torch.int32), True
        take_frozen_form(layer, FROZEN_LINEAR)


def _is_plain_hadamard(group: Mapping[str, Any]) -> bool:
    """Whether the group only transforms blocks of Linears' inputs, and inverts that in weights."""
    size = group.get("head_dim") or 0
    is_fixed = group.get("type") == "hadamard" and not group.get("randomize")
    places = {step.get("location") for step in group.get("apply") or ()}
    return is_fixed and size.bit_count() == 1 and places == {"input", "weight_input"}


def differences_from_w8a8(config: Mapping[str, Any]) -> Iterator[str]:
    """Yields a phrase for each way in which a `quantization_config` is not the supported W8A8."""
    if config.get("quant_method") != "compressed-tensors":
        yield f"quant_method={config.get('quant_method')}"
        return
    if config.get("format") not in _INT8_FORMATS:
        yield f"format={config.get('format')}"
    if config.get("kv_cache_scheme"):
        yield "a kv_cache_scheme"
    transforms = (config.get("transform_config") or {}).get("config_groups") or {}
    if not all(map(_is_plain_hadamard, transforms.values())):
        yield "a transform_config that is more than a Hadamard transform of blocks of the inputs"
    if (sparsity := (config.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        yield f"sparsity format={sparsity}"
    if not config.get("config_groups"):
        yield "no config_groups"
    for group in (config.get("config_groups") or {}).values():
        if group == _TRANSFORM_GUARD:
            continue
        if not isinstance(group, Mapping):
            yield f"a config group without a scheme, {group}"
            continue
        if group.get("output_activations"):
            yield "quantized output_activations"
        for part, scheme in (("weights", _WEIGHTS), ("input_activations", _INPUTS)):
            if not group.get(part):
                yield f"unquantized {part}"
                continue
            given = _DEFAULTS | group[part]
            if wrong := [f"{k}={given.get(k)}" for k, v in scheme.items() if given.get(k) != v]:
                yield f"{part} with {', '.join(wrong)}"
