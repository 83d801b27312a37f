"""Recognises the modules and functions whose activation a fused operator can apply."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from archfit_ops.layers.bypassing import is_torchs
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
# By the function and its keyword arguments. Working in place is the same on a new tensor.
_FUNCTIONS: dict[tuple[Any, ...], str] = {
    (torch.relu,): "relu",
    (functional.gelu,): "gelu",
    (functional.gelu, ("approximate", "none")): "gelu",
    (functional.gelu, ("approximate", "tanh")): "gelu_tanh",
    **{
        (getattr(functional, name), *options): name
        for name in ("relu", "silu")
        for options in ((), [("inplace", False)], [("inplace", True)])
    },
}
# What their names stand for when nothing is patched.
UNPATCHED_FUNCTIONS = {
    (owner, name): getattr(owner, name)
    for owner, names in {torch: ["relu"], functional: ["relu", "silu", "gelu"]}.items()
    for name in names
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


def activation_in_call(act: Any, options: Mapping[str, Any]) -> str | None:
    """The same for `act(x, **options)`, where `act` may be one of torch's functions."""
    if isinstance(act, nn.Module):
        return None if options else activation_of(act)
    # One of them may have been patched before this module was imported.
    return _FUNCTIONS.get((act, *options.items())) if is_torchs(act) else None
