"""Mirrors csrc/kernels/problems.h in ctypes, and loads the plain-torch reference operators."""

import ctypes
import runpy
from ctypes import c_float, c_int32, c_int64, c_uint32, c_void_p
from pathlib import Path
from types import SimpleNamespace

import torch
from torch import Tensor

# The file is loaded by path, because importing the package would need the build being tuned.
reference_ops = SimpleNamespace(
    **runpy.run_path(str(Path(__file__).parents[1] / "src" / "archfit_ops" / "_reference.py"))
)

DTYPE_CODES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2, torch.int8: 3}
CONSTANTS = {
    "Norm::kLayer": 1,
    "Activation::kRelu": 1,
    "Activation::kSilu": 4,
    "kFusedRowMultiple": 32,
    "kQuantizeWorkspace": 4096,
    "kBatchNormChannels": 8,
    "kBatchNormWorkspace": 1 << 20,
}


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class QuantizeProblem(ctypes.Structure):
    _fields_ = (
        *_fields(c_void_p, "x q scale workspace"),
        *_fields(c_int64, "rows columns"),
        ("dtype", c_int32),
    )


class RowOperand(ctypes.Structure):
    _fields_ = (("data", c_void_p), *_fields(c_uint32, "sample_pitch row_pitch"))


class FusedRowsProblem(ctypes.Structure):
    _fields_ = (
        *_fields(RowOperand, "x other gate weight bias leading"),
        *_fields(c_void_p, "sum y q scale"),
        *_fields(c_int32, "rows rows_per_sample columns leading_columns rotate"),
        ("eps", c_float),
        *_fields(c_int32, "norm activation dtype"),
    )


class ColumnsProblem(ctypes.Structure):
    _fields_ = (
        *_fields(c_void_p, "x row_scale q scale workspace"),
        *_fields(c_int32, "rows columns dtype"),
    )


class ChannelNorm(ctypes.Structure):
    _fields_ = (
        *_fields(c_void_p, "mean variance weight bias"),
        ("eps", c_float),
        ("dtype", c_int32),
    )


class Finish(ctypes.Structure):
    _fields_ = (
        *_fields(c_void_p, "residual residual_scale out_scale"),
        ("norm", ChannelNorm),
        ("activation", c_int32),
    )


class Output(ctypes.Structure):
    _fields_ = (
        *_fields(c_void_p, "data row_scale column_scale bias"),
        *_fields(c_int32, "rows_per_scale column_scale_step dtype bias_dtype"),
        ("finish", Finish),
    )


class LinearProblem(ctypes.Structure):
    _fields_ = (
        *_fields(c_void_p, "a w"),
        ("output", Output),
        *_fields(c_int32, "m n k follows_sibling"),
    )


class GroupedProblem(ctypes.Structure):
    _fields_ = (("product", LinearProblem), ("boundaries", c_void_p), ("groups", c_int32))


class Window(ctypes.Structure):
    _fields_ = _fields(c_int32, "input output filter stride padding dilation")


class ConvProblem(ctypes.Structure):
    _fields_ = (
        *_fields(c_void_p, "x w"),
        ("output", Output),
        *_fields(c_int32, "batch channels filters"),
        *_fields(Window, "height width"),
    )


class FinishImageProblem(ctypes.Structure):
    _fields_ = (
        *_fields(c_void_p, "x bias y q"),
        ("finish", Finish),
        ("pixels", c_int64),
        *_fields(c_int32, "channels dtype bias_dtype"),
    )


class MaxPoolProblem(ctypes.Structure):
    _fields_ = (
        *_fields(c_void_p, "x y"),
        ("batch", c_int64),
        ("channels", c_int32),
        *_fields(Window, "height width"),
        ("dtype", c_int32),
    )


class BatchNormProblem(ctypes.Structure):
    _fields_ = (
        *_fields(c_void_p, "x weight bias running_mean running_variance"),
        *_fields(c_void_p, "y normalized saved mask q scale workspace"),
        ("pixels", c_int64),
        *_fields(c_int32, "samples channels"),
        *_fields(c_float, "momentum eps"),
        *_fields(c_int32, "dtype parameter_dtype"),
    )


class BatchNormBackwardProblem(ctypes.Structure):
    _fields_ = (
        *_fields(c_void_p, "grad normalized saved mask grad_x grad_weight grad_bias workspace"),
        ("pixels", c_int64),
        *_fields(c_int32, "channels dtype parameter_dtype"),
    )


def describe_output(
    out: Tensor, scale: Tensor, w_scale: Tensor, bias: Tensor, rows_per_scale: int
) -> Output:
    pointers = (tensor.data_ptr() for tensor in (out, scale, w_scale, bias))
    return Output(*pointers, rows_per_scale, 1, DTYPE_CODES[out.dtype], DTYPE_CODES[bias.dtype])


def random_int8(*shape: int) -> Tensor:
    """Returns quantized normal data, since a GPU's clock depends on the bits it multiplies."""
    return (torch.randn(shape, device="cuda") * 32).round().clamp(-128, 127).to(torch.int8)


def scaling_inputs(rows: int, columns: int) -> dict[str, Tensor]:
    return {
        "scale": torch.rand(rows, device="cuda") * 0.01 + 0.001,
        "w_scale": torch.rand(columns, device="cuda") * 0.01 + 0.001,
        "bias": torch.randn(columns, device="cuda", dtype=torch.bfloat16),
    }
