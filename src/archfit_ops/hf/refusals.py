"""Stops transformers' own `from_pretrained` where it would return a model that computes garbage."""

from collections.abc import Sequence
from typing import Any

from archfit_ops._compat import transformers_loading
from archfit_ops.hf.compressed import is_rotated_export, transforms_in
from archfit_ops.hf.quantizer import Int8Quantizer
from archfit_ops.layers.frozen_format import EXPERT_WEIGHTS
from archfit_ops.models.kinds import has_experts

_HOW_TO_LOAD = "load it with archfit_ops.hf.from_pretrained(model_class, folder)"
_ROTATED = (
    "this checkpoint was exported with rotate=True, and transformers' own loader ignores "
    f"its transform_config; {_HOW_TO_LOAD}, or export it with rotate=False"
)


def _refuse_float_layer(model: Any, key: str) -> None:
    raise ValueError(
        f"{key} is int8 in this checkpoint, but the config does not say so, and this "
        f"{type(model).__name__} would have a float layer there; {_HOW_TO_LOAD}"
    )


def _refuse_rotated_export(config: Any) -> None:
    """Raises if this is the config of our own export with `rotate=True`.

    Other tools' transforms are let through, since their users may apply them afterwards.
    """
    if is_rotated_export(getattr(config, "quantization_config", None)):
        raise ValueError(_ROTATED)


def _refuse_other_quantizers(quantizer: Any, model: Any, files: Sequence[str]) -> None:
    """Raises if another library's quantizer is about to misread one of our checkpoints."""
    if isinstance(quantizer, Int8Quantizer):
        return
    if transforms_in(files):
        raise ValueError(_ROTATED)
    # transformers' loader fails on most int8 mixtures of experts, and gives the rest random
    # experts.
    if transformers_loading.has_import_guard(model.config) and has_experts(model):
        raise ValueError(
            f"transformers' own loader cannot read this mixture of experts; {_HOW_TO_LOAD}"
        )


def install() -> None:
    transformers_loading.before_casting_int8(_refuse_float_layer, ("weight", *EXPERT_WEIGHTS))
    transformers_loading.before_choosing_a_quantizer(_refuse_rotated_export)
    transformers_loading.before_a_quantizer_loads(_refuse_other_quantizers)
