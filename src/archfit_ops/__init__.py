"""int8 kernels and layers for PyTorch."""

from archfit_ops import _cached_operators  # noqa: F401
from archfit_ops._build import build_info, kernel_for
from archfit_ops.conversion import conversion_report, convert
from archfit_ops.freezing import freeze
from archfit_ops.functional import dequantize_int8, int8_conv2d, int8_linear, quantize_int8
from archfit_ops.layer_errors import sensitivity

__all__ = [
    "build_info",
    "conversion_report",
    "convert",
    "dequantize_int8",
    "freeze",
    "int8_conv2d",
    "int8_linear",
    "kernel_for",
    "quantize_int8",
    "sensitivity",
]
