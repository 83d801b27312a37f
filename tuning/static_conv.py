"""Tuning functions for convolutions that write int8. Pointwise ones are static_linear's."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from tuning import conv, images
from tuning.layer_timing import bind_as_layers
from tuning.problems import LinearProblem, Output, describe_output, reference_ops


def inputs(pixels: int, channels: int, filters: int, taps: int) -> dict[str, Tensor]:
    operands = conv.inputs(pixels, channels, filters, taps)
    y = images.unwritten_int8(operands["y"])
    scale = torch.tensor(0.2 / math.sqrt(channels * taps), device="cuda")  # few results saturate
    return {**operands, "y": y, "scale": scale, **images.finish_inputs(y, out_scale=0.05)}


def linear_inputs(m: int, n: int, k: int) -> dict[str, Tensor]:
    return inputs(m, k, n, taps=1)


def reference(y: Tensor, **operands: Tensor) -> dict[str, Tensor]:
    arguments = images.finish_arguments(operands) | conv.geometry(operands["w_q"])
    return {"y": reference_ops.static_conv2d(**arguments)}


def _output(y: Tensor, scale: Tensor, w_scale: Tensor, bias: Tensor, **finish: Tensor) -> Output:
    output = describe_output(y, scale, w_scale, bias, rows_per_scale=y.numel())
    output.finish = images.describe_finish(finish)
    return output


def bind(
    function: Callable[..., int], q: Tensor, w_q: Tensor, y: Tensor, **rest: Tensor
) -> Callable[[], int]:
    return bind_as_layers(function, q, w_q, y, lambda w: conv.describe(q, w, y, _output(y, **rest)))


def bind_linear(
    function: Callable[..., int], q: Tensor, w_q: Tensor, y: Tensor, **rest: Tensor
) -> Callable[[], int]:
    shape = q.numel() // q.shape[1], *w_q.shape[:2]
    output = _output(y, **rest)
    return bind_as_layers(
        function, q, w_q, y, lambda w: LinearProblem(q.data_ptr(), w.data_ptr(), output, *shape)
    )
