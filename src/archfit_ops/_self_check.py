"""A short check that the installed operators give the right answers on this machine."""

from collections.abc import Iterator

import torch

from archfit_ops import _reference
from archfit_ops.operators.build import BUILD
from archfit_ops.operators.functional import (
    dequantize_int8,
    int8_conv2d,
    int8_linear,
    quantize_int8,
)


def _is_near(actual: torch.Tensor, expected: torch.Tensor) -> bool:
    return bool((actual.cpu() - expected).norm() < 0.03 * expected.norm())


def self_check(device: torch.device) -> Iterator[tuple[str, bool]]:
    """Yields each check's name, and whether it passed on this device.

    Results are compared exactly with `_reference`, and approximately with float arithmetic.
    """
    generator = torch.Generator().manual_seed(0)

    def sample(*shape: int) -> tuple[torch.Tensor, tuple[torch.Tensor, torch.Tensor]]:
        values = torch.randn(shape, generator=generator)
        return values, _reference.quantize(values, per_row=len(shape) == 2)

    def moved(*tensors: torch.Tensor) -> list[torch.Tensor]:
        return [tensor.to(device) for tensor in tensors]

    (x, x_int8), (w, w_int8) = sample(77, 200), sample(131, 200)
    q, scale = quantize_int8(x.to(device), "row")
    yield "quantize_int8", q.cpu().equal(x_int8[0]) and scale.cpu().equal(x_int8[1])
    yield "dequantize_int8", _is_near(dequantize_int8(q, scale), x)

    if {"nn.Linear", "nn.Conv2d"} & set(BUILD["options"]["ops"]):
        y = int8_linear(q, scale, w_int8[0].to(device), w_int8[1].to(device), None, torch.float32)
        exact = _reference.linear(*x_int8, *w_int8, None, torch.float32)
        yield "int8_linear", y.cpu().equal(exact) and _is_near(y, x @ w.T)

    if "nn.Conv2d" in BUILD["options"]["ops"]:
        (x, x_int8), (w, w_int8) = sample(2, 40, 9, 11), sample(24, 40, 3, 3)
        q, scale, w_q, w_scale = moved(*x_int8, *w_int8)
        y = int8_conv2d(q, scale, w_q, w_scale, out_dtype=torch.float32)
        exact = _reference.conv2d(*x_int8, *w_int8, None, (1, 1), (0, 0), (1, 1), torch.float32)
        yield "int8_conv2d", y.cpu().equal(exact) and _is_near(y, torch.conv2d(x, w))

    x, _ = sample(77, 224)
    q, scale = quantize_int8(x.to(device), "row", rotate=True)
    same_bits = q.cpu().equal(_reference.quantize_rotated(x)[0])
    yield "rotation", same_bits and _is_near(dequantize_int8(q, scale, rotate=True), x)
