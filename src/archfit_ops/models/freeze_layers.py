"""Chooses the layers to freeze, and replaces their float weights with int8 ones and back."""

from collections import defaultdict
from collections.abc import Mapping, Set
from typing import Any

import torch
from torch import Tensor, nn

from archfit_ops._compat.accelerate import has_accelerate_hook
from archfit_ops._compat.torch import parameter_dict
from archfit_ops.layers.frozen import drop_frozen_form, take_frozen_form
from archfit_ops.layers.frozen_format import ROTATION, weight_names
from archfit_ops.layers.quantize_inputs import quantize_weight
from archfit_ops.models.narrow import narrow_convs
from archfit_ops.models.op_lists import BUILT
from archfit_ops.models.selection import (
    FRAGILE,
    NARROW,
    NOT_IN_OPS,
    PRECAUTIONS,
    Layer,
    Patterns,
    matching,
    select,
)
from archfit_ops.operators.functional import is_channels_last


def weights_of(module: nn.Module) -> dict[str, Tensor]:
    return {name: getattr(module, name) for name in weight_names(module)}


def select_for_freezing(
    model: nn.Module,
    skip: Patterns,
    include: Patterns,
    fragile: Set[nn.Module] = frozenset(),
    calibrating: bool = False,
) -> list[Layer]:
    """Returns `select`'s layers, with the further reasons to stay in float that freezing has."""
    layers, included = select(model, skip, include), matching(model, include, "include")
    fragile = fragile - included
    narrow = set() if calibrating else narrow_convs(model.modules()) - included
    dispatched = any(has_accelerate_hook(module) for module in model.modules())
    for layer in layers:
        parameters = parameter_dict(layer.module)
        weights: list[Any] = [parameters.get(name) for name in weight_names(layer.module)]
        if not layer.kind.frozen:
            layer.reason = NOT_IN_OPS
        elif layer.module in fragile and layer.reason in (None, *PRECAUTIONS):
            layer.reason = FRAGILE
        elif layer.reason:
            continue
        elif layer.kind.op not in BUILT:
            layer.reason = f"archfit-ops was built without {layer.kind.op}"
        elif any(weight is None for weight in weights):
            layer.reason = "a hook computes its weight"
        elif others := [type(w).__name__ for w in weights if type(w) is not nn.Parameter]:
            layer.reason = f"its weight is a {others[0]}"
        elif dispatched and any(weight.is_meta for weight in weights):
            layer.reason = "its weight is offloaded"
        elif layer.module in narrow:
            layer.reason = NARROW

    # A weight that is tied to a float module would stay in memory, and could drift from the int8
    # one.
    chosen = {
        (each.module, name)
        for each in layers
        if each.reason is None
        for name in weight_names(each.module)
    }
    float_users = {
        id(parameter): name or "the model"
        for name, module in model.named_modules()
        for key, parameter in parameter_dict(module).items()
        if (module, key) not in chosen
    }
    for layer in layers:
        for weight in () if layer.reason else weights_of(layer.module).values():
            if user := float_users.get(id(weight)):
                layer.reason = f"its weight is tied to {user}, which stays in float"
    return layers


def by_shared_weight(layers: list[Layer]) -> list[list[Layer]]:
    """Returns the layers to freeze, in groups that can share one int8 weight."""
    groups = defaultdict(list)
    for layer in layers:
        if layer.reason is None:
            groups[(*map(id, weights_of(layer.module).values()), layer.kind)].append(layer)
    return list(groups.values())


def check_finite(name: str, weight: Tensor) -> None:
    """Raises if the weight has a NaN or an infinity.

    One such value would turn its whole row into NaN, with no float copy to go back to.
    """
    if weight.is_meta or weight.numel() == 0:
        return
    if not torch.stack(weight.detach().aminmax()).isfinite().all():
        raise ValueError(
            f"the weight of {name or 'the model'} has NaN or infinite values; fix it or skip the "
            "layer. A model that is only there to load a checkpoint should be made on 'meta'"
        )


@torch.inference_mode(False)  # so that the buffers can later be saved for a backward pass
def freeze_group(group: list[Layer], rotate: bool, device: torch.device | None = None) -> None:
    """Quantizes the weight that these layers share, and freezes each of them.

    Everything that can fail, such as running out of memory, comes before the first change.
    """
    module, kind = group[0].module, group[0].kind
    assert kind.frozen is not None
    rotate, quantized = rotate and kind.is_linear, {}
    for name, weight in weights_of(module).items():
        moved = weight.detach().to(device)
        w_q, w_scale = quantize_weight(
            moved.mT if kind.frozen.is_transposed(module) else moved, rotate
        )
        quantized[name] = w_q, w_scale[..., None]
    for layer in group:
        make_frozen(layer, quantized, rotate, weight.dtype, is_channels_last(weight))


@torch.inference_mode(False)
def unfreeze(module: Any) -> None:
    """Makes a frozen layer a float one again, with its dequantized weights."""
    layout = torch.channels_last if module.channels_last else torch.contiguous_format
    weights = {
        name: weight.clone(memory_format=layout) for name, weight in weights_of(module).items()
    }
    drop_frozen_form(module)
    for name, weight in weights.items():
        setattr(module, name, nn.Parameter(weight))


def make_frozen(
    layer: Layer,
    quantized: Mapping[str, tuple[Tensor, Tensor]],
    rotate: bool,
    float_dtype: torch.dtype,
    channels_last: bool = False,
) -> None:
    """Replaces the layer's float weights with the integers and scales in `quantized`."""
    module, frozen = layer.module, layer.kind.frozen
    assert frozen is not None
    for name, (w_q, w_scale) in quantized.items():
        marker = w_q.new_tensor(ROTATION, dtype=torch.int32) if rotate else None
        delattr(module, name)
        module.register_buffer(f"{name}_int8", w_q)
        module.register_buffer(f"{name}_scale", w_scale)
        module.register_buffer(f"{name}_rotation", marker)
    module.rotate, module.float_dtype, module.channels_last = rotate, float_dtype, channels_last
    take_frozen_form(module, frozen)
