"""The private interfaces of Inductor that this package uses. Importing this module is slow."""

from typing import TYPE_CHECKING, Any

import torch
from torch._inductor import config

__all__ = ["CustomGraphPass", "post_grad_passes", "register_fallback", "set_post_grad_pass"]

if TYPE_CHECKING or torch.__version__ >= "2.6":
    from torch._inductor.custom_graph_pass import CustomGraphPass
else:
    # Before 2.6, torch pickles the pass into its cache key, which thus includes the pass's digest.
    CustomGraphPass = object


def post_grad_passes() -> list[Any]:
    """Returns the custom passes that Inductor runs after its own passes over the ATen graph."""
    present: Any = config.post_grad_custom_post_pass
    return list(present) if isinstance(present, list | tuple) else [present] if present else []


def set_post_grad_pass(graph_pass: CustomGraphPass) -> None:
    config.post_grad_custom_post_pass = graph_pass


def register_fallback(operator: Any) -> None:
    """Tells Inductor to call the operator as it is, on tensors with the strides that it traced."""
    from torch._inductor.lowering import constrain_to_fx_strides, make_fallback

    make_fallback(operator, constrain_to_fx_strides)
