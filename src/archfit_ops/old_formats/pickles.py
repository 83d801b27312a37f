"""Defines the classes and functions that earlier releases' pickled models refer to.

In those pickles, an int8 layer is an instance of a subclass of the float layer. Each such class
name here creates an instance of the float layer's own class, and gives it the matching form.
"""

import functools
import importlib
import sys
from types import ModuleType
from typing import Any

from archfit_ops import conversion
from archfit_ops._compat.torch import buffer_dict
from archfit_ops.fusion.eager.modules import fuse_module
from archfit_ops.fusion.static import program, storage
from archfit_ops.fusion.static.weights import MARKER
from archfit_ops.layers import conv, frozen_format, linear, norms, relu
from archfit_ops.layers.forms import Form, blank_with_callback, set_form
from archfit_ops.layers.frozen import FrozenForm, take_frozen_form
from archfit_ops.models.loading import load_hook
from archfit_ops.models.report import ConversionReport

_CONV1D = "transformers.pytorch_utils.Conv1D"


def _old_layer_class(qualified_name: str, form: Form) -> type:
    """Returns a class that unpickles as the class `qualified_name`, with this form."""

    def finish(layer: Any) -> None:
        if isinstance(form, FrozenForm):
            take_frozen_form(layer, form)
            return
        set_form(layer, form)
        # An old pickle may lack these attributes, which its classes had defaults for.
        if form in (linear.INT8_LINEAR, linear.INT8_CONV1D):
            vars(layer).setdefault("rotate", False)
            vars(layer).setdefault("int8_backward", False)

    def make(_: type) -> Any:
        module, _dot, name = qualified_name.rpartition(".")
        return blank_with_callback(getattr(importlib.import_module(module), name), finish)

    return type("OldLayer", (), {"__new__": make})


def _fuse_again(module: Any) -> None:
    """Rebuilds an unpickled module's calibrated graph, or else its eager fusion."""
    vars(module).pop("_archfit_program", None)
    if MARKER in buffer_dict(module):
        program.activate(module)
    else:
        fuse_module(module)


def _removed_module(name: str) -> ModuleType:
    """Registers and returns an empty module under a name that only old pickles use."""
    return sys.modules.setdefault(f"archfit_ops.{name}", ModuleType(f"archfit_ops.{name}"))


_removed_module("static")
_NAMES: dict[ModuleType, dict[str, object]] = {
    conversion: {"ConversionReport": ConversionReport},
    linear: {
        "Int8Linear": _old_layer_class("torch.nn.Linear", linear.INT8_LINEAR),
        "FrozenLinear": _old_layer_class("torch.nn.Linear", linear.FROZEN_LINEAR),
    },
    conv: {
        "Int8Conv2d": _old_layer_class("torch.nn.Conv2d", conv.INT8_CONV2D),
        "FrozenConv2d": _old_layer_class("torch.nn.Conv2d", conv.FROZEN_CONV2D),
    },
    norms: {
        "Int8LayerNorm": _old_layer_class("torch.nn.LayerNorm", norms.INT8_LAYER_NORM),
        "Int8RMSNorm": _old_layer_class("torch.nn.RMSNorm", norms.INT8_RMS_NORM),
        "Int8BatchNorm2d": _old_layer_class("torch.nn.BatchNorm2d", norms.INT8_BATCH_NORM),
    },
    relu: {"BitReLU": _old_layer_class("torch.nn.ReLU", relu.BIT_RELU)},
    frozen_format: {"_load_hook": load_hook},
    _removed_module("layers.transposed"): {
        "Int8Conv1D": _old_layer_class(_CONV1D, linear.INT8_CONV1D),
        "FrozenConv1D": _old_layer_class(_CONV1D, linear.FROZEN_CONV1D),
    },
    _removed_module("fusion.classes"): {
        "_blank": functools.partial(blank_with_callback, finish=_fuse_again)
    },
    _removed_module("static.program"): {"_Cache": object},
    _removed_module("static.storage"): {"_load_hook": storage.load_hook},
}
for _module, _names in _NAMES.items():
    vars(_module).update(_names)
