"""Saves a frozen transformers model, with a config that describes its layers as they are then.

The model's own config is never marked as quantized, since other models may share it.
"""

import contextlib
import copy
import functools
import os
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from archfit_ops._compat import transformers_loading
from archfit_ops.hf import compressed, conversions
from archfit_ops.hf.config import SAVED
from archfit_ops.layers.frozen import is_frozen
from archfit_ops.models.kinds import has_experts

_save_pretrained = PreTrainedModel.save_pretrained


def _save(
    model: Any, folder: Any, describe: Callable[[Any], dict[str, Any]], *args: Any, **kwargs: Any
) -> Any:
    """Saves a shallow copy of the model, with the `quantization_config` that `describe` gives.

    A sub-model, such as CLIP's text encoder, can be loaded alone from its own part of the config.
    So that part gets a `quantization_config` too.
    """
    copies: dict[int, Any] = {}
    config = copy.deepcopy(model.config, copies)
    for part in reversed([m for m in model.modules() if isinstance(m, PreTrainedModel)]):
        if id(part.config) in copies and any(map(is_frozen, part.modules())):
            copies[id(part.config)].quantization_config = describe(part)
    vars(config).pop("experts_implementation", None)
    is_own_format = config.quantization_config == SAVED
    if is_own_format or has_experts(model) or "transform_config" in config.quantization_config:
        config.experts_implementation = transformers_loading.IMPORT_GUARD
    quantizer = None
    if metadata := compressed.metadata(config.quantization_config):
        quantizer = transformers_loading.WithMetadata(kwargs["state_dict"], metadata)
    twin = transformers_loading.shallow_copy(model, config=config, hf_quantizer=quantizer)
    choose = conversions.for_own_format if is_own_format else conversions.for_compressed_tensors
    transformers_loading.set_conversions(twin, choose(model))
    with _leaving_no_stale_file(Path(folder), kwargs.get("variant")):
        return _save_pretrained(twin, folder, *args, **kwargs)


@contextlib.contextmanager
def _leaving_no_stale_file(folder: Path, variant: str | None) -> Iterator[None]:
    """Removes an earlier save's index or single weights file, if this save does not replace it.

    transformers removes only old shards, and would then load the old file in place of new shards.
    """
    part = f".{variant}" if variant else ""
    files = {folder / f"model{part}.safetensors", folder / f"model.safetensors.index{part}.json"}

    def versions() -> set[tuple[Path, int]]:
        return {(file, file.stat().st_mtime_ns) for file in files if file.is_file()}

    before = versions()
    yield
    if written := {file for file, _ in versions() - before}:
        for file in files - written:
            file.unlink(missing_ok=True)


def _is_plain_w8a8(model: Any) -> bool:
    """Whether `save_pretrained` can write the model in compressed-tensors' layout.

    It cannot if the model has sub-models, since it is unknown how their own classes name layers.
    """
    parts = (getattr(model.config, name, None) for name in model.config.sub_configs)
    has_towers = any(getattr(part, "model_type", None) for part in parts)
    is_rotated = any(module.rotate for module in model.modules() if is_frozen(module))
    return not (is_rotated or has_towers or compressed.obstacle(model))


@functools.wraps(_save_pretrained)
def save_pretrained(self: Any, save_directory: Any, *args: Any, **kwargs: Any) -> Any:
    if not any(map(is_frozen, self.modules())):
        return _save_pretrained(self, save_directory, *args, **kwargs)
    # The second positional argument would be `state_dict`.
    if not _is_plain_w8a8(self) or len(args) > 1:
        return _save(self, save_directory, lambda part: dict(SAVED), *args, **kwargs)
    state = kwargs.get("state_dict") or self.state_dict()
    kwargs["state_dict"] = compressed.plain_state(self, state)
    return _save(self, save_directory, compressed.quantization_config, *args, **kwargs)


def export_compressed_tensors(
    model: Any, folder: str | os.PathLike[str], *, rotate: bool = False, **kwargs: Any
) -> None:
    """Writes a frozen model as a compressed-tensors W8A8 checkpoint, for vLLM and SGLang.

    The model is not changed. Rotated weights are rounded again, which costs some accuracy.

    Args:
        model: A frozen transformers model. `ValueError` is raised if the layout cannot hold one of
            its frozen layers.
        folder: The folder to write the checkpoint to.
        rotate: False undoes the rotation, so that every reader can run the result. True is more
            accurate, but writes a `transform_config`, which vLLM applies and SGLang refuses.
        **kwargs: Arguments for `save_pretrained`.
    """
    if not isinstance(model, PreTrainedModel):
        raise TypeError(
            f"export_compressed_tensors takes a transformers model, not {type(model).__name__}; "
            "merge an adapter into the float model, and freeze that"
        )
    modules = model.named_modules(remove_duplicate=False)
    if not (frozen := {name: module for name, module in modules if is_frozen(module)}):
        raise ValueError("the model has no frozen layers; give it to freeze first")
    if problem := compressed.obstacle(model):
        raise ValueError(
            f"compressed-tensors' layout cannot hold this model: {problem}. Freeze the float "
            "model with such layers in skip, or use save_pretrained"
        )
    rotated: dict[str, Any] = {
        name: layer
        for name, layer in frozen.items()
        if layer.rotate and isinstance(layer, nn.Linear)
    }
    # vLLM refuses a transform on a layer that has a bias.
    sizes = {
        name: compressed.block_size(layer) if rotate and layer.bias is None else 1
        for name, layer in rotated.items()
    }
    state = compressed.plain_state(model, model.state_dict())
    for name, layer in rotated.items():
        del state[f"{name}.weight_rotation"]
        weights = compressed.exported_weight(layer.weight_int8, layer.weight_scale, sizes[name])
        state[f"{name}.weight"], state[f"{name}.weight_scale"] = weights
    if transformed := {rotated[name]: size for name, size in sizes.items() if size > 1}:
        if merged := conversions.merged_with_others(model, transformed):
            raise ValueError(
                f"this model's files merge layers into {merged}, and only some of them can be "
                "transformed; export with rotate=False"
            )
        warnings.warn(
            f"{folder} needs an engine that applies its transform_config, as vLLM and "
            "archfit_ops.hf.from_pretrained do. SGLang cannot, and refuses its config; "
            "for it, export with rotate=False",
            stacklevel=2,
        )
    if rotate and (plain := [name for name, size in sizes.items() if size == 1]):
        warnings.warn(
            f"{len(plain)} layers, such as {plain[0]}, are exported unrotated, which is less "
            "accurate: vLLM cannot transform a layer with a bias, or with an odd width",
            stacklevel=2,
        )
    describe = functools.partial(compressed.quantization_config, block_sizes=transformed)
    _save(model, folder, describe, state_dict=state, **kwargs)


def install() -> None:
    """Replaces transformers' `save_pretrained`.

    transformers has no hook that can change what it saves and leave the model as it is.
    """
    PreTrainedModel.save_pretrained = save_pretrained  # type: ignore[method-assign]
