"""Defines `cached_linear` and `cached_conv2d`, which programs exported by release 0.1 call.

Despite their names, they cache nothing: they quantize their float weight on every call.
"""

from typing import Any

import torch
from torch import Tensor

from archfit_ops.layers.quantize_inputs import quantize_weight
from archfit_ops.operators.registration import ANY_DEVICE, FAKES, library, ops, register_fake


def _define(name: str, rest_of_schema: str) -> None:
    product, fake = getattr(ops, name).default, FAKES[name]

    def run(q: Tensor, scale: Tensor, weight: Tensor, *rest: Any) -> Any:
        return product(q, scale, *quantize_weight(weight), *rest)

    def run_fake(q: Tensor, scale: Tensor, weight: Tensor, *rest: Any) -> Any:
        w_q = weight.new_empty(weight.shape, dtype=torch.int8)
        return fake(q, scale, w_q, scale.new_empty(weight.shape[0]), *rest)

    cached = f"cached_{name}"
    library.define(f"{cached}(Tensor q, Tensor scale, Tensor weight, {rest_of_schema}) -> Tensor")
    library.impl(cached, run, ANY_DEVICE)
    library.impl(cached, torch.library.fallthrough_kernel, "Autograd")
    register_fake(cached, run_fake)


_define("linear", "Tensor? bias, ScalarType out_dtype")
_define(
    "conv2d", "Tensor? bias, int[2] stride, int[2] padding, int[2] dilation, ScalarType out_dtype"
)
