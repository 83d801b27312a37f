"""What a child module is right now. Hooks and adapters come and go, so every call asks again."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from archfit_ops.layers.activations import activation_in_call
from archfit_ops.layers.forms import form_of, is_unobserved, is_unpatched
from archfit_ops.layers.linear import FROZEN_LINEARS, multiply_alone, operands
from archfit_ops.layers.scope import scope
from archfit_ops.operators.fakes import HALF_DTYPES, MAX_FUSED_ROW, can_fuse_rows, can_fuse_width
from archfit_ops.operators.functional import quantize_int8
from archfit_ops.operators.registration import ops

EXCLUDED = "_archfit_left_alone"  # on a module that the caller kept from being fused: how
CANNOT_FUSE = "is in float, in training or in skip, or has a hook or an adapter"
NO_OPS_IN_INFERENCE = (nn.Dropout, nn.Identity)
_PLAIN_TENSORS = (nn.Parameter, Tensor)
_linear = ops.linear.default
_sibling_linears = ops.sibling_linears.default


def is_frozen_linear(module: Any) -> bool:
    return form_of(module) in FROZEN_LINEARS and is_unobserved(module)


def is_excluded(module: Any) -> bool:
    return EXCLUDED in getattr(module, "__dict__", ())


def fusable_activation(act: Any, options: Mapping[str, Any] = {}) -> str | None:
    kind = activation_in_call(act, options)
    return kind if kind and not is_excluded(act) else None


def is_no_op(module: Any) -> bool:
    does_nothing = type(module) is nn.Dropout and not (module.training and module.p > 0)
    does_nothing = does_nothing or type(module) is nn.Identity
    return does_nothing and is_unobserved(module) and is_unpatched(type(module))


def fits_norm(x: Any, weight: Any, bias: Any = None) -> bool:
    """Whether the norm operators take these as they are."""
    if type(x) is not Tensor or not can_fuse_rows(x):
        return False
    dtype, row = x.dtype, (x.shape[-1],)
    for vector in (weight,) if bias is None else (weight, bias):
        if type(vector) not in _PLAIN_TENSORS or vector.dtype is not dtype or vector.shape != row:
            return False
    return True


def row_obstacle(dtype: torch.dtype, width: int | None) -> str | None:
    if dtype not in HALF_DTYPES:
        return f"it is {dtype}, and fused norms and activations need float16 or bfloat16"
    if width is not None and not can_fuse_width(width):
        return f"its width of {width} is not a multiple of 32 up to {MAX_FUSED_ROW}"
    return None


def first_obstacle(of_each_step: Iterable[str | None]) -> str | None:
    problems = list(of_each_step)
    first = next(filter(None, problems), None)
    return f"{first}; its other steps are fused" if first and not all(problems) else first


def is_plain_tensor(x: Any) -> bool:
    """A tensor that the operators have kernels for."""
    return type(x) is Tensor and (x.is_cuda or x.is_cpu) and not x.is_nested


def quantized(x: Tensor, layer: Any) -> tuple[Tensor, Tensor]:
    """Quantizes the input of a frozen Linear, unless a norm has done so already."""
    handed, scope.handed_over = scope.handed_over, None
    if handed and handed.source is x and handed.reader is layer:
        return handed.q, handed.scale
    return quantize_int8(x, "row", rotate=layer.rotate)


def run_linear(layer: Any, x: Tensor) -> Tensor:
    """What calling a frozen Linear gives."""
    return (
        multiply(layer, *quantized(x, layer), x) if scope.handed_over else multiply_alone(layer, x)
    )


def multiply(layer: Any, q: Tensor, scale: Tensor, like: Tensor) -> Tensor:
    y: Tensor = _linear(q, scale, *operands(layer), like.dtype)
    return y


def multiply_all(layers: list[Any], q: Tensor, scale: Tensor, like: Tensor) -> list[Tensor]:
    ys: list[Tensor] = _sibling_linears(
        q, scale, *zip(*map(operands, layers), strict=True), like.dtype
    )
    return ys
