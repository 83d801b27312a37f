"""Checks a state dict against a whole model, before torch loads any of it.

Some layers stay in float because of their weights' values or because of a measurement. A model on
`meta` has neither, and an earlier release may have chosen other layers. So such layers are frozen
or returned to float to match the state dict.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from archfit_ops._compat.torch import add_load_hook
from archfit_ops.layers.frozen import is_frozen
from archfit_ops.layers.frozen_format import check_state_dict, is_plain_int8, weight_names
from archfit_ops.models.freeze_layers import freeze_group, unfreeze
from archfit_ops.models.graph_modules import keep_hooks_in_copies
from archfit_ops.models.kinds import EXPERTS, kind_of, library_class
from archfit_ops.models.narrow import narrow_convs
from archfit_ops.models.raw_inputs import MOST_SPREAD, column_spread
from archfit_ops.models.report import reason_of, record_reasons
from archfit_ops.models.selection import FRAGILE, NARROW, PRECAUTIONS, ROUTER, UNEVEN, Layer

FRAGILE_MARKER = "static_fragile"  # the buffer of a layer that calibration left in float
AS_SAVED = "the checkpoint has it in float"
_ROUNDING_MARGIN = 0.9  # the weight may have been cast since it was judged


def check_when_loading(module: nn.Module) -> None:
    add_load_hook(module, load_hook)
    keep_hooks_in_copies(module)


def may_load_as_int8(module: nn.Module) -> bool:
    """Whether the layer is in float for a reason that an int8 state dict may overrule."""
    reasons = (FRAGILE, AS_SAVED, ROUTER, NARROW, *PRECAUTIONS)
    return not is_frozen(module) and reason_of(module) in reasons


def load_hook(model: nn.Module, state_dict: Mapping[str, Any], prefix: str, *_: Any) -> None:
    """Checks the state dict, and freezes or unfreezes the layers for which it decides.

    Pickled models name this function, so it must keep its name and module.
    """
    if is_frozen(model):  # a frozen layer makes its own check, before its hooks run
        return
    weights = (value for key, value in state_dict.items() if key.endswith(".weight"))
    is_format_1 = any(isinstance(weight, Tensor) and is_plain_int8(weight) for weight in weights)
    changing, fragile, narrow = [], [], narrow_convs(model.modules())
    for path, module in model.named_modules(prefix=prefix.rstrip(".")):
        weight, kind = state_dict.get(f"{path}.{weight_names(module)[0]}"), kind_of(module)
        if module is model or weight is None or kind is None:
            continue
        if weight.dtype == torch.int8:
            if may_load_as_int8(module):
                changing.append(Layer(path, module, kind, None))
        elif is_frozen(module):
            if f"{path}.{FRAGILE_MARKER}" in state_dict:
                changing.append(Layer(path, module, kind, FRAGILE))
            elif module in narrow:
                changing.append(Layer(path, module, kind, NARROW))
            elif column_spread(module, weight) > _ROUNDING_MARGIN * MOST_SPREAD:
                changing.append(Layer(path, module, kind, UNEVEN))
            elif is_format_1 and (kind is EXPERTS or type(module) is not library_class(module)):
                # Format 1 kept all experts and subclasses in float.
                changing.append(Layer(path, module, kind, AS_SAVED))
        elif f"{path}.{FRAGILE_MARKER}" in state_dict:
            fragile.append(Layer(path, module, kind, FRAGILE))
    paths = {layer.name for layer in changing}
    staying = {k: v for k, v in state_dict.items() if k.rpartition(".")[0] not in paths}
    check_state_dict(model, staying, prefix)
    for layer in changing:
        if layer.reason:
            unfreeze(layer.module)
            check_when_loading(layer.module)
        else:
            marker = f"{layer.name}.{weight_names(layer.module)[0]}_rotation"
            freeze_group([layer], rotate=marker in state_dict)
    record_reasons(changing + fragile)
