"""What every model needs once some of its layers are int8, however they became so."""

from torch import nn

from archfit_ops.layers.frozen import is_frozen
from archfit_ops.models.kinds import is_int8
from archfit_ops.models.loading import check_when_loading, may_load_as_int8
from archfit_ops.models.report import record_reasons
from archfit_ops.models.selection import Layer


def finish(model: nn.Module, layers: list[Layer]) -> None:
    record_reasons(layers)
    _disable_fast_paths(model)
    # The model's check comes before anything is loaded; a layer's covers loading only a part.
    # A layer cannot change its kind while it loads, so its parent does that for it.
    parents = (m for m in model.modules() if any(map(may_load_as_int8, m.children())))
    for module in (model, *parents, *(layer.module for layer in layers if layer.kind.frozen)):
        if not is_frozen(module):
            check_when_loading(module)


def _disable_fast_paths(model: nn.Module) -> None:
    """In evaluation, torch's encoder reads its layers' weights and never calls the layers."""
    for parent in model.modules():
        if isinstance(parent, nn.TransformerEncoder) and _has_int8(parent):
            parent.use_nested_tensor = False
        elif isinstance(parent, nn.TransformerEncoderLayer) and _has_int8(parent):
            parent.activation_relu_or_gelu = 0  # only the fast path reads this


def _has_int8(model: nn.Module) -> bool:
    return any(map(is_int8, model.modules()))
