"""Recognises the modules and functions whose activation a fused operator can apply."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from archfit_ops.layers.bypassing import is_torch_original
from archfit_ops.layers.forms import can_bypass, is_unpatched

_ACTIVATIONS: dict[str, str | None] = {
    "torch.nn.modules.activation.ReLU": "relu",
    "torch.nn.modules.activation.SiLU": "silu",
    "timm.layers.activations.GELU": "gelu",
    "timm.layers.activations.GELUTanh": "gelu_tanh",
    "transformers.activations.SiLUActivation": "silu",
    "transformers.activations.GELUTanh": "gelu_tanh",
    "transformers.activations.NewGELUActivation": "gelu_tanh",
}
# A key is a function and its keyword arguments. `inplace` makes no difference, since the input is a
# new tensor.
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
# This maps (module, name) to the function that the name referred to when this file was imported.
UNPATCHED_FUNCTIONS = {
    (owner, name): getattr(owner, name)
    for owner, names in {torch: ["relu"], functional: ["relu", "silu", "gelu"]}.items()
    for name in names
}


def activation_of(module: Any) -> str | None:
    """Returns the operators' name for this activation module, or None if it cannot be fused."""
    cls = type(module)
    name = f"{cls.__module__}.{cls.__name__}"
    if cls is nn.GELU:
        kind = {"none": "gelu", "tanh": "gelu_tanh"}.get(module.approximate)
    elif name == "transformers.activations.GELUActivation":
        kind = "gelu" if module.act is functional.gelu else None
    else:
        kind = _ACTIVATIONS.get(name)
    return kind if kind and can_bypass(module) and is_unpatched(cls) else None


def activation_in_call(act: Any, options: Mapping[str, Any]) -> str | None:
    """Returns the operators' name for `act(x, **options)`, or None if it cannot be fused.

    `act` may be a module, or one of torch's functions.
    """
    if isinstance(act, nn.Module):
        return None if options else activation_of(act)
    # A function in `_FUNCTIONS` may have been patched before this module was imported.
    return _FUNCTIONS.get((act, *options.items())) if is_torch_original(act) else None
