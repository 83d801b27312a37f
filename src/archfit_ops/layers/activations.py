"""Recognises the modules whose activation a fused operator can apply."""

from typing import Any

from torch import nn
from torch.nn import functional

from archfit_ops.layers.forms import is_unobserved, is_unpatched

_ACTIVATIONS: dict[str, str | None] = {
    "torch.nn.modules.activation.ReLU": "relu",
    "torch.nn.modules.activation.SiLU": "silu",
    "timm.layers.activations.GELU": "gelu",
    "timm.layers.activations.GELUTanh": "gelu_tanh",
    "transformers.activations.SiLUActivation": "silu",
    "transformers.activations.GELUTanh": "gelu_tanh",
    "transformers.activations.NewGELUActivation": "gelu_tanh",
}


def activation_of(module: Any) -> str | None:
    """Returns the module's name among the operators' activations."""
    cls = type(module)
    name = f"{cls.__module__}.{cls.__name__}"
    if cls is nn.GELU:
        kind = {"none": "gelu", "tanh": "gelu_tanh"}.get(module.approximate)
    elif name == "transformers.activations.GELUActivation":
        kind = "gelu" if module.act is functional.gelu else None
    else:
        kind = _ACTIVATIONS.get(name)
    return kind if kind and is_unobserved(module) and is_unpatched(cls) else None
