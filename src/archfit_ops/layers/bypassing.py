"""Whether a fused step may stand in for torch's own calls now, whichever modules make them."""

from operator import attrgetter
from types import BuiltinFunctionType, FunctionType

import torch
from torch.nn import functional

from archfit_ops._torch import has_global_hooks, is_eager_inference

# What the bypassed modules would call.
_IN_FUNCTIONAL = (
    *("relu", "relu6", "gelu", "silu", "dropout"),
    *("layer_norm", "rms_norm", "batch_norm", "conv2d", "max_pool2d"),
)
_IN_TORCH = ("relu", "relu_", "tanh", "pow", "rsqrt", "layer_norm", "rms_norm", "batch_norm")
_of_functional, _of_torch = attrgetter(*_IN_FUNCTIONAL), attrgetter(*_IN_TORCH)
_last_found_intact: list[object] = []


def is_torchs(function: object) -> bool:
    if isinstance(function, FunctionType):
        home = function.__globals__.get("__name__")  # a wrapper may have copied `__module__`
    else:
        home = function.__module__ if isinstance(function, BuiltinFunctionType) else None
    return str(home).partition(".")[0] == "torch"


def patched_function() -> str | None:
    """Returns the name of one that somebody has replaced, before this module's import or after."""
    functions = [*_of_functional(functional), *_of_torch(torch)]
    if functions != _last_found_intact:
        for name, function in zip(_IN_FUNCTIONAL + _IN_TORCH, functions, strict=True):
            if not is_torchs(function) or function.__name__ != name:
                return name
        _last_found_intact[:] = functions
    return None


def obstacle_everywhere() -> str | None:
    if has_global_hooks():
        return "there is a global hook"
    return (name := patched_function()) and f"torch's {name} has been patched"


def may_fuse() -> bool:
    return is_eager_inference() and not obstacle_everywhere()
