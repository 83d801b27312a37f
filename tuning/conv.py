"""Tuning functions for the int8 convolution."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tuning.images import batch_shape, squarest
from tuning.layer_timing import bind_as_layers
from tuning.problems import (
    ConvProblem,
    Output,
    Window,
    describe_output,
    random_int8,
    reference_ops,
    scaling_inputs,
)


def inputs(pixels: int, channels: int, filters: int, taps: int) -> dict[str, Tensor]:
    """Makes a batch of images and filters with a case's sizes, the only ones that affect speed."""
    channels = -(-channels // 16) * 16  # padded as the binding pads them
    (batch, *image), window = batch_shape(pixels), squarest(taps)
    # With an even filter, "same" padding adds an output pixel, so the input gets one fewer.
    source = [max(side - (1 - taps % 2), 1) for side, taps in zip(image, window, strict=True)]
    q, w_q = random_int8(batch, *source, channels), random_int8(filters, *window, channels)
    out = [side + 1 - taps % 2 for side, taps in zip(source, window, strict=True)]
    y = torch.full((batch, *out, filters), torch.nan, device="cuda", dtype=torch.bfloat16)
    logical = {name: t.permute(0, 3, 1, 2) for name, t in (("q", q), ("w_q", w_q), ("y", y))}
    return {**logical, **scaling_inputs(batch, filters)}


def geometry(w_q: Tensor) -> dict[str, Sequence[int]]:
    padding = [taps // 2 for taps in w_q.shape[2:]]
    return {"stride": (1, 1), "padding": padding, "dilation": (1, 1)}


def reference(y: Tensor, **operands: Tensor) -> dict[str, Tensor]:
    return {"y": reference_ops.conv2d(**operands, **geometry(operands["w_q"]), out_dtype=y.dtype)}


def describe(q: Tensor, w_q: Tensor, y: Tensor, output: Output) -> ConvProblem:
    windows = [
        Window(q.shape[i], y.shape[i], w_q.shape[i], 1, w_q.shape[i] // 2, 1) for i in (2, 3)
    ]
    return ConvProblem(q.data_ptr(), w_q.data_ptr(), output, *q.shape[:2], len(w_q), *windows)


def bind(
    function: Callable[..., int], q: Tensor, w_q: Tensor, y: Tensor, **scaling: Tensor
) -> Callable[[], int]:
    output = describe_output(y, rows_per_scale=y.shape[2] * y.shape[3], **scaling)
    return bind_as_layers(function, q, w_q, y, lambda w: describe(q, w, y, output))
