"""The private interfaces by which transformers loads and saves models."""

import fnmatch
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from transformers import modeling_utils
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    ConversionOps,
    PrefixChange,
    WeightConverter,
    WeightRenaming,
    rename_source_key,
    revert_weight_conversion,
)
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
from transformers.modeling_utils import load_state_dict
from transformers.quantizers.base import HfQuantizer

__all__ = ["ConversionOps"]

# transformers only warns of an unknown `quant_method`, but it refuses an unknown
# `experts_implementation` in any model, and quotes it in the error. So saved configs name this
# implementation, which exists only once this module is imported.
IMPORT_GUARD = "int8 weights: import archfit_ops.hf to load them"
ALL_EXPERTS_FUNCTIONS.register(IMPORT_GUARD, ALL_EXPERTS_FUNCTIONS["grouped_mm"])


def remove_import_guard(model: Any) -> None:
    """Replaces `IMPORT_GUARD` in a loaded model's config with the default implementation."""
    if model.config._experts_implementation == IMPORT_GUARD:
        model.set_experts_implementation(model.get_correct_experts_implementation(None))
    vars(model.config).pop("experts_implementation", None)


def float_dtype(model: Any, key: str, usual: torch.dtype) -> torch.dtype:
    """Returns the dtype in which transformers would load the weight `key`.

    That is `usual`, except for the weights that it keeps wider than the rest, such as T5's `wo`.
    """
    plan: Mapping[str, torch.dtype] = model._get_dtype_plan(usual)
    return next((t for part, t in plan.items() if fnmatch.fnmatchcase(key, f"*{part}*")), usual)


def shallow_copy(model: Any, **changes: Any) -> Any:
    """Returns a model that shares `model`'s layers and weights, with these attributes changed."""
    twin = object.__new__(type(model))
    vars(twin).update(vars(model), **changes)
    return twin


def as_saved(
    model: Any, state: Mapping[str, Tensor], conversions: Sequence[Any] | None
) -> dict[str, Tensor]:
    """Returns the tensors as `save_pretrained` writes them when it undoes these conversions."""
    # A conversion may ask for a weight's shape, and a frozen weight is no parameter.
    twin = shallow_copy(
        model, _weight_conversions=conversions, get_parameter=lambda name: attrgetter(name)(model)
    )
    return dict(revert_weight_conversion(twin, dict(state)))


def as_published(model: Any, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Returns the tensors as the model's standard checkpoint names and shapes them.

    The result does not depend on which files this model was loaded from.
    """
    return as_saved(model, state, None)


def usual_conversions(model: Any) -> list[Any]:
    """Returns the conversions that load the model's standard checkpoint, except prefix changes."""
    usual = get_model_conversion_mapping(model, add_legacy=False)
    return [each for each in usual if not isinstance(each, PrefixChange)]


def conversions_of(model: Any) -> list[Any]:
    """Returns the conversions that `save_pretrained` would undo for this model."""
    used = getattr(model, "_weight_conversions", None)
    return usual_conversions(model) if used is None else list(used)


def set_conversions(model: Any, conversions: Sequence[Any]) -> None:
    model._weight_conversions = list(conversions)


def changes(conversion: Any, keys: Iterable[str]) -> bool:
    """Whether saving would undo the conversion for any of these state-dict keys."""
    reverse = conversion.reverse_transform()
    return any(reverse.rename_source_key(key)[1] is not None for key in keys)


def reshapes(conversion: Any, keys: Iterable[str]) -> bool:
    """Whether the conversion does more to any of these keys than rename it, such as merge it."""
    return isinstance(conversion, WeightConverter) and changes(conversion, keys)


def has_import_guard(config: Any) -> bool:
    names = ("experts_implementation", "_experts_implementation")
    return any(getattr(config, name, None) == IMPORT_GUARD for name in names)


def with_suffix(conversion: Any, suffix: str) -> Any:
    """Returns a copy of the conversion that applies to its keys with `suffix` appended."""
    sides = conversion._original_source_patterns, conversion._original_target_patterns
    patterns = ([pattern.removesuffix("$") + suffix for pattern in side] for side in sides)
    operations = [conversion.operations] if isinstance(conversion, WeightConverter) else []
    twin = type(conversion)(*patterns, *operations)
    twin.scope_prefix, twin.base_model_prefix = (
        conversion.scope_prefix,
        conversion.base_model_prefix,
    )
    return twin


class WithMetadata(HfQuantizer):
    """A dummy quantizer that makes `save_pretrained` put metadata into the files' headers.

    transformers takes such metadata only from a model's quantizer.
    """

    is_trainable = False

    def __init__(self, state: Mapping[str, Tensor], metadata: Mapping[str, str]) -> None:
        self.state, self.metadata = state, metadata

    def is_serializable(self) -> bool:
        return True

    def get_state_dict_and_metadata(self, *_: Any, **kwargs: Any) -> Any:
        return self.state, dict(self.metadata)


def read_header(file: str) -> dict[str, Tensor]:
    """Returns a checkpoint file's tensors on `meta`, so with shapes and dtypes but no values."""
    return load_state_dict(file, map_location="meta")


def as_loaded(
    model: Any,
    shards: Sequence[Mapping[str, Tensor]],
    known: dict[str, Tensor],
    key_mapping: dict[str, str] | None,
    adapt: Callable[[list[Any]], list[Any]],
) -> Iterator[tuple[str, Tensor]]:
    """Yields a checkpoint's entries under the names that they will be loaded as.

    The base model's prefix is added or dropped only for the keys that are in `known`. `adapt`
    gives the conversions that will be used in place of the model's usual ones.
    """
    return _renamed(model, shards, known, adapt(get_model_conversion_mapping(model, key_mapping)))


def _renamed(
    model: Any, shards: Sequence[Mapping[str, Tensor]], known: dict[str, Tensor], mapping: list[Any]
) -> Iterator[tuple[str, Tensor]]:
    renamings = [entry for entry in mapping if isinstance(entry, WeightRenaming)]
    converters = [entry for entry in mapping if isinstance(entry, WeightConverter)]
    targets = {source: c.target_patterns for c in converters for source in c.source_patterns}
    prefix = model.base_model_prefix
    saved = {key for shard in shards for key in shard}
    has_prefix = any(key.startswith(f"{prefix}.") for key in saved)
    for shard in shards:
        for key, tensor in shard.items():
            renamed, source = rename_source_key(key, renamings, converters, prefix, known)
            # If the files use the base model's prefix, a key without it belongs to the outer model.
            is_outer = has_prefix and renamed == f"{prefix}.{key}" and renamed not in saved
            if key in known and (is_outer or renamed not in known):
                renamed, source = key, None
            if source is None:
                yield renamed, tensor
            else:  # a fused tensor, which is split among several layers
                yield from (
                    (renamed.replace(targets[source][0], t), tensor) for t in targets[source]
                )


def before_choosing_a_quantizer(check: Callable[[Any], None]) -> None:
    """Makes every `from_pretrained` call `check(config)` before it changes the saved config."""
    module: Any = modeling_utils
    original = module.get_hf_quantizer

    @functools.wraps(original)
    def choose(config: Any, *args: Any, **kwargs: Any) -> Any:
        check(config)
        return original(config, *args, **kwargs)

    module.get_hf_quantizer = choose


def before_a_quantizer_loads(check: Callable[[Any, Any, Sequence[str]], None]) -> None:
    """Makes every `from_pretrained` that has a quantizer call `check(quantizer, model, files)`."""
    original = HfQuantizer.preprocess_model

    @functools.wraps(original)
    def preprocess(self: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        check(self, model, kwargs.get("checkpoint_files") or ())
        return original(self, model, *args, **kwargs)

    HfQuantizer.preprocess_model = preprocess  # type: ignore[method-assign]


def before_casting_int8(refuse: Callable[[Any, str], None], suffixes: tuple[str, ...]) -> None:
    """Makes `from_pretrained` call `refuse(model, key)` before it loads int8 into a float weight.

    transformers would cast the integers, or make up a random weight if the shapes differ. Only the
    keys that end with one of `suffixes` are checked.
    """

    def checked(original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def load(
            model: Any, state_dict: Any, load_config: Any = None, *args: Any, **kw: Any
        ) -> Any:
            # A quantizer that expects quantized weights may have its own use for a float parameter.
            if not getattr(getattr(load_config, "hf_quantizer", None), "pre_quantized", False):
                mapping = getattr(load_config, "weight_mapping", None) or []
                for key in _floats_given_int8(model, state_dict, mapping, suffixes):
                    refuse(model, key)
            given = [] if load_config is None else [load_config]  # an early ZeRO-3 loader has none
            return original(model, state_dict, *given, *args, **kw)

        return load

    for name in ("convert_and_load_state_dict_in_model", "_load_state_dict_into_zero3_model"):
        setattr(modeling_utils, name, checked(getattr(modeling_utils, name)))


def _floats_given_int8(
    model: Any, state: Mapping[str, Any], mapping: list[Any], suffixes: tuple[str, ...]
) -> Iterator[str]:
    """Yields the keys of the model's float tensors for which `state` has an int8 value."""
    nothing = torch.empty((), device="meta")
    if int8 := {k: nothing for k, v in state.items() if k.endswith(suffixes) and _is_int8(v)}:
        known = dict(model.state_dict())
        for key, _ in _renamed(model, [int8], known, mapping):
            if key in known and known[key].is_floating_point():
                yield key


def _is_int8(value: Any) -> bool:
    """Whether a tensor, or a safetensors slice that has not been read yet, is int8."""
    if hasattr(value, "get_dtype"):
        return bool(value.get_dtype() == "I8")
    return getattr(value, "dtype", None) == torch.int8
