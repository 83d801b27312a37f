"""Helpers shared by the tunables that work on images."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from tuning.problems import CONSTANTS, DTYPE_CODES, ChannelNorm, Finish, random_int8

EPS = 1e-5


def squarest(area: int) -> tuple[int, int]:
    """Returns the height and width with this area that are closest to a square."""
    height = max(side for side in range(1, math.isqrt(area) + 1) if area % side == 0)
    return height, area // height


def batch_shape(pixels: int) -> tuple[int, int, int]:
    """Returns the samples, height and width of a plausible batch with this many pixels."""
    samples = max(
        size for size in range(1, 129) if pixels % size == 0 and (pixels // size >= 49 or size == 1)
    )
    return samples, *squarest(pixels // samples)


def random_image(pixels: int, channels: int) -> Tensor:
    return random_int8(*batch_shape(pixels), channels).permute(0, 3, 1, 2)


def unwritten_int8(like: Tensor) -> Tensor:
    return torch.full_like(like, -128, dtype=torch.int8)  # no quantizer writes -128


def finish_inputs(y: Tensor, out_scale: float) -> dict[str, Tensor]:
    """Returns the inputs of a BatchNorm and an int8 residual, as at the end of a ResNet block."""
    channels = y.shape[1]
    return {
        "norm": torch.rand(4, channels, device="cuda", dtype=torch.bfloat16) + 0.5,
        "residual": random_int8(*y.permute(0, 2, 3, 1).shape).permute(0, 3, 1, 2),
        "residual_scale": torch.tensor(out_scale / 2, device="cuda"),
        "out_scale": torch.tensor(out_scale, device="cuda"),
    }


def finish_arguments(inputs: Mapping[str, Tensor]) -> dict[str, Any]:
    return {**inputs, "norm": list(inputs["norm"]), "eps": EPS, "activation": "relu"}


def describe_finish(inputs: Mapping[str, Tensor]) -> Finish:
    vectors = (vector.data_ptr() for vector in inputs["norm"])
    norm = ChannelNorm(*vectors, EPS, DTYPE_CODES[inputs["norm"].dtype])
    pointers = (inputs[name].data_ptr() for name in ("residual", "residual_scale", "out_scale"))
    return Finish(*pointers, norm, CONSTANTS["Activation::kRelu"])
