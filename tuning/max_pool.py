"""Tuning functions for int8 max pooling with a stride of 2. `pixels` counts the outputs."""

import ctypes
import functools
from collections.abc import Callable

from torch import Tensor

from tuning import images
from tuning.problems import DTYPE_CODES, MaxPoolProblem, Window, random_int8, reference_ops


def inputs(pixels: int, channels: int, side: int) -> dict[str, Tensor]:
    samples, *image = images.batch_shape(pixels)
    x = random_int8(samples, *(2 * (size - 1) + side for size in image), channels)
    y = images.unwritten_int8(images.random_image(pixels, channels))
    return {"x": x.permute(0, 3, 1, 2), "y": y}


def _side(x: Tensor, y: Tensor) -> int:
    return x.shape[2] - 2 * (y.shape[2] - 1)


def reference(x: Tensor, y: Tensor) -> dict[str, Tensor]:
    return {"y": reference_ops.max_pool(x, [_side(x, y)] * 2, (2, 2), (0, 0), (1, 1), False)}


def bind(function: Callable[..., int], x: Tensor, y: Tensor) -> Callable[[], int]:
    windows = [Window(x.shape[i], y.shape[i], _side(x, y), 2, 0, 1) for i in (2, 3)]
    pointers = x.data_ptr(), y.data_ptr()
    problem = MaxPoolProblem(*pointers, *x.shape[:2], *windows, DTYPE_CODES[x.dtype])
    return functools.partial(function, ctypes.byref(problem), None)
