"""Stops transformers' own `from_pretrained` where it would return a model that computes garbage."""

from collections.abc import Mapping
from typing import Any

from archfit_ops.hf import _transformers
from archfit_ops.hf.compressed import TRANSFORM_GROUP

_STEP = "load it with archfit_ops.hf.from_pretrained(model_class, folder)"


def _refuse_float_layer(model: Any, key: str) -> None:
    raise ValueError(
        f"{key} is int8 in this checkpoint, but the config does not say so, and this "
        f"{type(model).__name__} would have a float layer there; {_STEP}"
    )


def _refuse_rotated_export(config: Any) -> None:
    """Other tools' transforms are let through, since their users may apply them afterwards."""
    saved = getattr(config, "quantization_config", None)
    transforms = saved.get("transform_config") if isinstance(saved, Mapping) else None
    groups = transforms.get("config_groups") if isinstance(transforms, Mapping) else None
    if any(name.startswith(TRANSFORM_GROUP) for name in groups or ()):
        raise ValueError(
            "this checkpoint was exported with rotate=True, and transformers' own loader ignores "
            f"its transform_config; {_STEP}, or export it with rotate=False"
        )


def install() -> None:
    _transformers.before_casting_int8(_refuse_float_layer)
    _transformers.before_choosing_a_quantizer(_refuse_rotated_export)
