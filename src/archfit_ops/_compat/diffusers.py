"""The private interfaces of diffusers that this package uses. diffusers is not imported."""

from collections.abc import Mapping
from typing import Any


def copy_with_config(model: Any, config: Mapping[str, Any]) -> Any:
    """Returns a model that shares `model`'s layers, but has this config and no quantizer."""
    twin = object.__new__(type(model))
    vars(twin).update(vars(model), _internal_dict=config, hf_quantizer=None)
    return twin
