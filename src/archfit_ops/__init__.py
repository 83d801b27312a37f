"""int8 kernels and layers for PyTorch.

Call `freeze` to serve a model or to train LoRA on it, and `convert` to train its own weights.
`conversion_report`, `compare` and `sensitivity` check the result. `archfit_ops.hf` loads and saves
frozen transformers and diffusers models.
"""

from torch.nn.modules.module import register_module_module_registration_hook

from archfit_ops import old_formats  # noqa: F401
from archfit_ops.comparison import compare
from archfit_ops.conversion import convert
from archfit_ops.freezing import freeze
from archfit_ops.fusion import inductor
from archfit_ops.layer_errors import sensitivity
from archfit_ops.models.wrappers import on_new_child
from archfit_ops.operators.build import build_info, kernel_for
from archfit_ops.operators.functional import (
    dequantize_int8,
    int8_conv2d,
    int8_linear,
    quantize_int8,
)
from archfit_ops.operators.registration import when_traced
from archfit_ops.reporting import conversion_report
from archfit_ops.shapes import record_shapes

__version__ = "0.2.0"  # pyproject.toml reads the version from here

__all__ = [
    "build_info",
    "compare",
    "conversion_report",
    "convert",
    "dequantize_int8",
    "freeze",
    "int8_conv2d",
    "int8_linear",
    "kernel_for",
    "quantize_int8",
    "record_shapes",
    "sensitivity",
]

when_traced.append(inductor.install)
register_module_module_registration_hook(on_new_child)
