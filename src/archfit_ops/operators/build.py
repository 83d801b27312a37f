"""Checks that the binary was built for the running torch, loads it, and describes it."""

import copy
import importlib
from typing import Any

import torch

try:
    _record = importlib.import_module("archfit_ops._archfit")
except ModuleNotFoundError as error:
    raise ImportError("archfit_ops is not built; run `pip install .` in its checkout") from error

_record.check()

from archfit_ops import _C  # noqa: E402

BUILD: dict[str, Any] = _record.BUILD
reinstall_command = _record.reinstall_command


def build_info() -> dict[str, Any]:
    """Returns a dict that describes how archfit-ops was built.

    It is a copy of the build record, with keys such as "targets", "torch", "toolkit", "options" and
    "tuning". The key "kernels" maps each compute capability, such as "9.0", to its kernels.
    """
    kernels = {
        f"{number // 10}.{number % 10}": {
            key: sorted(value) if isinstance(value, set) else value for key, value in built.items()
        }
        for number, built in _C.built_kernels().items()
    }
    return {**copy.deepcopy(BUILD), "kernels": kernels}


def kernel_for(operator: str, *shape: int, capability: tuple[int, int] | None = None) -> str | None:
    """Returns the parameters of the kernel that an operator would run for a shape.

    Args:
        operator: "quantize", "linear", "finished_linear", "static_linear", "grouped_linear", "conv"
            or "static_conv".
        *shape: For "quantize", rows and columns. For "grouped_linear", m, groups, n and k. For the
            other linears, m, n and k. For the convolutions, output pixels, channels, filters and
            taps (the filter's height times its width).
        capability: The GPU's compute capability, such as (9, 0). The default is the current GPU's.

    Returns:
        The parameters as a string, or None if the build has no such kernel for that GPU.
    """
    lookups = {
        "quantize": _C.quantize_kernel,
        "linear": _C.linear_kernel,
        "grouped_linear": _C.grouped_linear_kernel,
        "conv": _C.conv_kernel,
        "finished_linear": _C.finished_linear_kernel,
        "static_linear": _C.static_linear_kernel,
        "static_conv": _C.static_conv_kernel,
    }
    if operator not in lookups:
        raise ValueError(f"operator must be one of {', '.join(lookups)}, not {operator!r}")
    if capability is None and not torch.cuda.is_available():
        raise ValueError("no GPU is available; give a compute capability, as in capability=(9, 0)")
    major, minor = capability or torch.cuda.get_device_capability()
    return lookups[operator](shape, major * 10 + minor)
