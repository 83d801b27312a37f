"""Registers each operator's fake, its CPU implementation, and an error for other devices."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from archfit_ops import _reference
from archfit_ops._compat.torch import FakeTensor, tree_leaves
from archfit_ops.operators import expert_fakes, fakes, image_fakes
from archfit_ops.operators.build import BUILD, reinstall_command

library = torch.library.Library("archfit_ops", "FRAGMENT")
ops: Any = torch.ops.archfit_ops

ANY_DEVICE = "CompositeExplicitAutograd"  # a device's own kernel takes precedence
_IN_EVERY_BUILD = (
    *("quantize", "dequantize", "dequantize_samples"),
    *("quantize_rotated", "dequantize_rotated"),
)
_FOR_LINEAR = (
    *("linear", "quantize_linear", "sibling_linears", "finished_linear", "quantize_columns"),
    *("norm", "norm_quantize", "add_norm_quantize", "activation_quantize"),
    *("grouped_linear", "sort_choices", "mix_rows"),
)
_FOR_CONV = (
    *("conv2d", "quantize_conv2d", "static_conv2d"),
    *("finish_image", "max_pool", "group_norm_quantize"),
)
_LAYER_THAT_NEEDS = {
    **dict.fromkeys(_FOR_LINEAR, "nn.Linear"),
    **dict.fromkeys(_FOR_CONV, "nn.Conv2d"),
    **dict.fromkeys(("batch_norm", "batch_norm_gradients"), "nn.BatchNorm2d"),
    **dict.fromkeys(("relu", "relu_in_place", "relu_backward"), "nn.ReLU"),
}
BACKWARD_OPERATORS = [
    f"{name}_backward" for name in ("conv2d", "layer_norm", "batch_norm", "rms_norm")
]
FAKES: dict[str, Callable[..., Any]] = {
    name: next(
        getattr(file, name) for file in (image_fakes, expert_fakes, fakes) if hasattr(file, name)
    )
    for name in (*_IN_EVERY_BUILD, *_LAYER_THAT_NEEDS)
}


def _run_reference(name: str, *arguments: Any) -> Any:
    """Runs an operator on the CPU: its fake checks and allocates, and `_reference` computes.

    The results thus have the strides that the fake promises.
    """
    reference = getattr(_reference, name)
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        promised = FAKES[name](*arguments)
        if isinstance(promised, torch.Tensor):
            return promised.copy_(reference(*arguments)) if promised.numel() else promised
        for result, values in zip(promised, reference(*arguments), strict=True):
            result.copy_(values)
        return promised


def _refuse(name: str, first: torch.Tensor, *rest: Any) -> NoReturn:
    """Raises the error for an operator that has no kernel for its arguments' device."""
    devices = {a.device.type for a in (first, *rest) if isinstance(a, torch.Tensor)}
    if "cuda" not in devices:
        raise ValueError(f"archfit_ops runs on CUDA and CPU tensors, not on {', '.join(devices)}")
    if not BUILD["cuda"]:
        lack, setting = "CUDA", "cuda=on"
    else:
        lack = _LAYER_THAT_NEEDS[name]
        setting = "ops=" + ",".join([*BUILD["options"]["ops"], lack])
    raise RuntimeError(
        f"archfit-ops was built without {lack}, so {name} has no CUDA kernel. "
        f"Build it again:\n  {reinstall_command(setting)}"
    )


# These callbacks run whenever a compiler traces one of the operators.
when_traced: list[Callable[[], None]] = []


def register_fake(name: str, fake: Callable[..., Any]) -> None:
    """Registers an operator's fake, wrapped so that it runs the `when_traced` callbacks."""

    def trace(*arguments: Any) -> Any:
        if any(isinstance(value, FakeTensor) for value in tree_leaves(arguments)):
            for callback in when_traced:
                callback()
        return fake(*arguments)

    torch.library.register_fake(f"archfit_ops::{name}", trace, lib=library)


for _name, _fake in FAKES.items():
    register_fake(_name, _fake)
    library.impl(_name, functools.partial(_run_reference, _name), "CPU")
    library.impl(_name, functools.partial(_refuse, _name), ANY_DEVICE)

register_fake("quantize_plain", fakes.quantize)
library.impl("quantize_plain", functools.partial(_run_reference, "quantize"), ANY_DEVICE)

for _name in BACKWARD_OPERATORS:
    register_fake(_name, getattr(fakes, _name))
