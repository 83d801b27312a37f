"""Tuning functions for BatchNorm in training, forward and backward.

The forward pass includes ReLU and the next convolution's quantization. The inputs make the float
results large, so that the tolerance of 1, which the int8 results need, is strict for them too.
"""

import ctypes
import functools
from collections.abc import Callable

import torch
from torch import Tensor

from tuning import images
from tuning.problems import (
    CONSTANTS,
    DTYPE_CODES,
    BatchNormBackwardProblem,
    BatchNormProblem,
    reference_ops,
)

_RESULTS = ("y", "normalized", "saved", "mask", "q", "scale")
_GRADIENTS = ("grad_x", "grad_weight", "grad_bias")


def _output_buffers(names: tuple[str, ...], results: dict[str, Tensor]) -> dict[str, Tensor]:
    """Returns zeroed output buffers shaped like the named results."""
    layouts = {1: torch.contiguous_format, 2: torch.contiguous_format, 4: torch.channels_last}
    return {n: torch.zeros_like(results[n], memory_format=layouts[results[n].dim()]) for n in names}


def _workspace(x: Tensor) -> Tensor:
    words = 4 * x.shape[1] * (len(x) + 1) + len(x) + CONSTANTS["kBatchNormWorkspace"]
    return torch.empty(words, device="cuda")


def inputs(pixels: int, channels: int) -> dict[str, Tensor]:
    channels += -channels % CONSTANTS["kBatchNormChannels"]  # other widths are left to torch
    # The inputs are whole numbers, so hardly any result is close enough to 0 to flip its ReLU bit.
    x = images.random_image(pixels, channels).bfloat16()
    weight, bias = (torch.randn(channels, device="cuda") * 100 for _ in range(2))
    operands = {"x": x, "weight": weight, "bias": bias, "workspace": _workspace(x)}
    return operands | _output_buffers(_RESULTS, reference(**operands))


def reference(x: Tensor, weight: Tensor, bias: Tensor, **rest: Tensor) -> dict[str, Tensor]:
    results = reference_ops.batch_norm(x, weight, bias, None, None, 0.0, images.EPS, True, True)
    return dict(zip(_RESULTS, results, strict=True))


def bind(
    function: Callable[..., int], x: Tensor, weight: Tensor, bias: Tensor, **rest: Tensor
) -> Callable[[], int]:
    problem = BatchNormProblem(
        *(x.data_ptr(), weight.data_ptr(), bias.data_ptr(), None, None),
        *(rest[name].data_ptr() for name in (*_RESULTS, "workspace")),
        *(x.shape[2] * x.shape[3], *x.shape[:2], 0.0, images.EPS),
        *(DTYPE_CODES[x.dtype], DTYPE_CODES[weight.dtype]),
    )
    return functools.partial(function, ctypes.byref(problem), None)


def backward_inputs(pixels: int, channels: int) -> dict[str, Tensor]:
    forward = inputs(pixels, channels)
    kept = reference(**forward)
    operands = {name: kept[name] for name in ("normalized", "saved", "mask")}
    grad = images.random_image(pixels, forward["x"].shape[1]).bfloat16()
    operands |= {"grad": grad, "workspace": forward["workspace"]}
    return operands | _output_buffers(_GRADIENTS, backward_reference(**operands))


def backward_reference(
    grad: Tensor, normalized: Tensor, saved: Tensor, mask: Tensor, **rest: Tensor
) -> dict[str, Tensor]:
    results = reference_ops.batch_norm_gradients(grad, normalized, saved, mask, torch.float32, True)
    return dict(zip(_GRADIENTS, results, strict=True))


def bind_backward(function: Callable[..., int], grad: Tensor, **rest: Tensor) -> Callable[[], int]:
    names = ("normalized", "saved", "mask", *_GRADIENTS, "workspace")
    problem = BatchNormBackwardProblem(
        *(grad.data_ptr(), *(rest[name].data_ptr() for name in names)),
        *(grad.numel() // grad.shape[1], grad.shape[1]),
        *(DTYPE_CODES[grad.dtype], DTYPE_CODES[torch.float32]),
    )
    return functools.partial(function, ctypes.byref(problem), None)
