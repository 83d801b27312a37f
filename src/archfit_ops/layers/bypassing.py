"""Checks the process-wide conditions under which a fused operator may replace torch's calls."""

from operator import is_not, itemgetter
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch
from torch.nn import functional

from archfit_ops._compat.torch import FUNCTION_MODULES, has_global_hooks, is_eager_inference

# The modules that fusion bypasses would call these functions, so none of them may be patched.
_IN_BOTH = ("relu", "layer_norm", "rms_norm", "batch_norm", "max_pool2d")
_IN_FUNCTIONAL = (*_IN_BOTH, "relu6", "hardtanh", "gelu", "silu", "dropout", "conv2d")
_IN_TORCH = (*_IN_BOTH, "relu_", "tanh", "pow", "rsqrt")
_NAMES = [f"F.{name}" for name in _IN_FUNCTIONAL] + [f"torch.{name}" for name in _IN_TORCH]
_of_functional, _of_torch = itemgetter(*_IN_FUNCTIONAL), itemgetter(*_IN_TORCH)
_last_found_intact: list[object] = [object()] * len(_NAMES)


def is_torch_original(function: Any) -> bool:
    """Whether this is one of torch's own functions, and not a wrapper that copies its name."""
    if type(function) is FunctionType:
        return function.__globals__.get("__name__") in FUNCTION_MODULES
    return type(function) is BuiltinFunctionType and function.__module__ in FUNCTION_MODULES


def patched_function() -> str | None:
    """Returns a message that names a patched torch function, or None if all are intact.

    It also finds a function that was patched before this module was imported.
    """
    functions = _of_functional(vars(functional)) + _of_torch(vars(torch))
    if any(map(is_not, functions, _last_found_intact)):
        for name, function in zip(_NAMES, functions, strict=True):
            if not (is_torch_original(function) and name.endswith(f".{function.__name__}")):
                return f"{name} has been patched"
        _last_found_intact[:] = functions
    return None


def global_obstacle() -> str | None:
    """Returns why no module at all may be fused at the moment, or None."""
    return "there is a global hook" if has_global_hooks() else patched_function()


def may_fuse() -> bool:
    return is_eager_inference() and not global_obstacle()
