"""Tuning functions for the kernel that applies BatchNorm, a residual and ReLU, and quantizes."""

import ctypes
import functools
from collections.abc import Callable

import torch
from torch import Tensor

from tuning import images
from tuning.problems import DTYPE_CODES, FinishImageProblem, reference_ops


def inputs(pixels: int, channels: int) -> dict[str, Tensor]:
    x = images.random_image(pixels, channels).bfloat16() / 32
    results = {"y": torch.full_like(x, torch.nan), "q": images.unwritten_int8(x)}
    return {"x": x, **results, **images.finish_inputs(x, out_scale=0.05)}


def reference(y: Tensor, q: Tensor, **operands: Tensor) -> dict[str, Tensor]:
    y, q = reference_ops.finish_image(**images.finish_arguments(operands), bias=None, keep=True)
    return {"y": y, "q": q}


def bind(
    function: Callable[..., int], x: Tensor, y: Tensor, q: Tensor, **finish: Tensor
) -> Callable[[], int]:
    pointers = x.data_ptr(), None, y.data_ptr(), q.data_ptr()
    shape = x.numel() // x.shape[1], x.shape[1]
    dtype = DTYPE_CODES[x.dtype]
    problem = FinishImageProblem(*pointers, images.describe_finish(finish), *shape, dtype, dtype)
    return functools.partial(function, ctypes.byref(problem), None)
