"""Defines the operators that carry a module's run-time checks into exported programs and traces.

Stored programs name these operators, so their schemas must not change.
"""

from typing import Any, NoReturn

import torch
from torch import Tensor

from archfit_ops._compat.torch import assert_on_device, is_exporting
from archfit_ops.operators.registration import ANY_DEVICE, library, ops, register_fake

CHANGED = "its weights or statistics have changed since it was calibrated; calibrate again"
# With this dispatch key, an exported program records the call, while a compiler inlines it.
_INLINED = "CompositeImplicitAutograd"


def _checked(result: Tensor, match: Tensor) -> Tensor:
    """Asserts `match`, and returns `result`.

    The result passes through because a trace drops an assertion whose output nothing uses.
    """
    assert_on_device(match, CHANGED)
    return result


def _refuse_gradient(grad: Tensor) -> NoReturn:
    raise RuntimeError(
        "an int8 layer has no gradient in an exported program or a trace; call the model itself, "
        "or torch.compile it (after a custom autograd.Function, with torch 2.11 or later)"
    )


def _note_shapes(ctx: Any, inputs: tuple[Tensor, list[Tensor]], output: Tensor) -> None:
    ctx.shapes = [source.shape for source in inputs[1]]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor, list[Tensor]]:
    """Returns gradients that raise an error when they are computed.

    A compiler traces this function even if it never runs, so an operator does the raising. Every
    gradient depends on that operator, or the compiler would drop it.
    """
    refused = ops.refuse_gradient(grad)
    return refused, [refused.sum().expand(shape) for shape in ctx.shapes]


def _no_gradient(result: Tensor, sources: list[Tensor]) -> Tensor:
    """Returns `result`, linked to `sources` by a step whose backward pass raises.

    Autograd cannot follow integers, so it would otherwise silently omit this part of the gradient.
    """
    is_needed = torch.is_grad_enabled() and any(source.requires_grad for source in sources)
    # An export always gets the copy, since it may be decomposing an exported program.
    if result.is_floating_point() and (is_needed or is_exporting()):
        result = ops.copy_without_gradient(result, sources)
    return result


def _keep_largest(record: Tensor, values: Tensor) -> None:
    """Sets `record` to the elementwise maximum of itself and `values`."""
    with torch.inference_mode():  # the program may have been loaded in that mode
        record.clamp_min_(values)


library.define("checked(Tensor(a) result, Tensor match) -> Tensor(a)")
library.impl("checked", _checked, _INLINED)

library.define("no_gradient(Tensor(a) result, Tensor[] sources) -> Tensor(a)")
library.impl("no_gradient", _no_gradient, _INLINED)

library.define("copy_without_gradient(Tensor result, Tensor[] sources) -> Tensor")
library.impl("copy_without_gradient", lambda result, sources: result.clone(), ANY_DEVICE)
register_fake("copy_without_gradient", lambda result, sources: torch.empty_like(result))
torch.library.register_autograd(
    "archfit_ops::copy_without_gradient", _backward, setup_context=_note_shapes, lib=library
)

library.define("refuse_gradient(Tensor grad) -> Tensor")
library.impl("refuse_gradient", _refuse_gradient, ANY_DEVICE)
register_fake("refuse_gradient", torch.empty_like)

library.define("keep_largest(Tensor(a!) record, Tensor values) -> ()")
library.impl("keep_largest", _keep_largest, ANY_DEVICE)
library.impl("keep_largest", torch.library.fallthrough_kernel, "Autograd")
register_fake("keep_largest", lambda record, values: None)

checked, no_gradient = ops.checked.default, ops.no_gradient.default
keep_largest = ops.keep_largest.default
