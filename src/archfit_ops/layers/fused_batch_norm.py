"""Runs BatchNorm in training on fused kernels, which can also apply a ReLU and quantize."""

from typing import Any

import torch
from torch import Tensor, nn

from archfit_ops._compat.torch import without_python_wrapper
from archfit_ops.layers.scope import Quantized, scope
from archfit_ops.operators.checks import FLOAT_DTYPES
from archfit_ops.operators.image_fakes import BATCH_NORM_CHANNELS
from archfit_ops.operators.registration import ops

_batch_norm_layer = without_python_wrapper(ops._batch_norm_layer.default)


def suits_fused_kernels(x: Tensor, *vectors: Tensor | None) -> bool:
    """Whether the fused kernels can run. `vectors` are the weight, bias and running statistics."""
    if torch.compiler.is_compiling():  # a compiler does its own fusing
        return False
    dtypes = {v.dtype if v.is_contiguous() else None for v in vectors if v is not None}
    return (
        type(x) is Tensor
        and (x.is_cuda or x.is_cpu)
        and x.shape[1] % BATCH_NORM_CHANNELS == 0
        and x.is_contiguous(memory_format=torch.channels_last)
        and (vectors[0] is None) == (vectors[1] is None)
        and len(dtypes) <= 1
        and dtypes.issubset(FLOAT_DTYPES)
    )


def fused_batch_norm(layer: nn.Module, *arguments: Any) -> Tensor:
    """Runs the BatchNorm, with the ReLU and the quantization that its parent module has planned.

    It leaves the results in `scope`, where the ReLU and the next convolution find them.
    """
    readers = scope.readers
    rectifies, reader = layer in readers, readers.get(layer)
    results: tuple[Tensor, ...] = _batch_norm_layer(*arguments, rectifies, reader is not None)
    y, q, scale = results
    if rectifies:
        scope.rectified = y
    if reader is not None:
        scope.prequantized = Quantized(y, reader, q, scale)
    return y
