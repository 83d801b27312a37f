"""Checks whether child modules can be fused, and runs frozen Linears without calling them.

Hooks and adapters can be added or removed at any time, so the checks run on every call.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from archfit_ops.layers.activations import activation_in_call
from archfit_ops.layers.forms import can_bypass, form_of, is_unpatched
from archfit_ops.layers.linear import FROZEN_LINEARS, operands, unfused_linear
from archfit_ops.layers.scope import scope
from archfit_ops.operators.fakes import HALF_DTYPES, MAX_FUSED_ROW, can_fuse_rows, can_fuse_width
from archfit_ops.operators.functional import quantize_int8
from archfit_ops.operators.registration import ops

# This attribute holds the reason why the caller excluded a module from fusion.
EXCLUDED = "_archfit_left_alone"
CANNOT_FUSE = "is in float, in training mode or listed in skip, or has a hook or an adapter"
NO_OPS_IN_INFERENCE = (nn.Dropout, nn.Identity)
_PLAIN_TENSORS = (nn.Parameter, Tensor)
_linear = ops.linear.default
_sibling_linears = ops.sibling_linears.default


def is_frozen_linear(module: Any) -> bool:
    """Returns whether the module is a frozen Linear with no hook or replaced `forward`."""
    return form_of(module) in FROZEN_LINEARS and can_bypass(module)


def is_excluded(module: Any) -> bool:
    return EXCLUDED in getattr(module, "__dict__", ())


def fusable_activation(act: Any, options: Mapping[str, Any] = {}) -> str | None:
    """Returns the kernels' name for an activation module or function, or None if unfusable."""
    kind = activation_in_call(act, options)
    return kind if kind and not is_excluded(act) else None


def is_no_op(module: Any) -> bool:
    """Returns whether the module is an Identity or an inactive Dropout that can be skipped."""
    does_nothing = type(module) is nn.Dropout and not (module.training and module.p > 0)
    does_nothing = does_nothing or type(module) is nn.Identity
    return does_nothing and can_bypass(module) and is_unpatched(type(module))


def fits_norm(x: Any, weight: Any, bias: Any = None) -> bool:
    """Returns whether the fused norm operators accept these tensors without a conversion."""
    if type(x) is not Tensor or not can_fuse_rows(x):
        return False
    dtype, row = x.dtype, (x.shape[-1],)
    for vector in (weight,) if bias is None else (weight, bias):
        if type(vector) not in _PLAIN_TENSORS or vector.dtype is not dtype or vector.shape != row:
            return False
    return True


def row_obstacle(dtype: torch.dtype, width: int | None) -> str | None:
    """Returns why the fused kernels cannot take rows of this dtype and width, or None."""
    if dtype not in HALF_DTYPES:
        return f"it is {dtype}, and fused norms and activations need float16 or bfloat16"
    if width is not None and not can_fuse_width(width):
        return f"its width of {width} is not a multiple of 32 up to {MAX_FUSED_ROW}"
    return None


def first_obstacle(of_each_step: Iterable[str | None]) -> str | None:
    """Returns the first obstacle among a module's steps, and says so if other steps are fused."""
    problems = list(of_each_step)
    first = next(filter(None, problems), None)
    return f"{first}; its other steps are fused" if first and not all(problems) else first


def is_plain_tensor(x: Any) -> bool:
    """Returns whether `x` is a CPU or CUDA tensor that is neither nested nor of a subclass."""
    return type(x) is Tensor and (x.is_cuda or x.is_cpu) and not x.is_nested


def quantized(x: Tensor, layer: Any) -> tuple[Tensor, Tensor]:
    """Quantizes the input of a frozen Linear, unless a norm has done so already."""
    handed, scope.prequantized = scope.prequantized, None
    if handed and handed.source is x and handed.reader is layer:
        return handed.q, handed.scale
    return quantize_int8(x, "row", rotate=layer.rotate)


def run_linear(layer: Any, x: Tensor) -> Tensor:
    """Returns a frozen Linear's result, reusing the input that a norm has quantized, if any."""
    return (
        multiply(layer, *quantized(x, layer), x) if scope.prequantized else unfused_linear(layer, x)
    )


def multiply(layer: Any, q: Tensor, scale: Tensor, like: Tensor) -> Tensor:
    """Runs a frozen Linear on a quantized input, and returns the result in `like`'s dtype."""
    y: Tensor = _linear(q, scale, *operands(layer), like.dtype)
    return y


def multiply_all(layers: list[Any], q: Tensor, scale: Tensor, like: Tensor) -> list[Tensor]:
    """Runs several frozen Linears side by side on one quantized input."""
    ys: list[Tensor] = _sibling_linears(
        q, scale, *zip(*map(operands, layers), strict=True), like.dtype
    )
    return ys
