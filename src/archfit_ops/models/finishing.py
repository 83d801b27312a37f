"""The last steps for a model with int8 layers, whether it was converted, frozen or loaded."""

from torch import nn

from archfit_ops.layers.frozen import is_frozen
from archfit_ops.models.kinds import is_int8
from archfit_ops.models.loading import check_when_loading, may_load_as_int8
from archfit_ops.models.report import record_reasons
from archfit_ops.models.selection import Layer


def finish(model: nn.Module, layers: list[Layer]) -> None:
    """Records why layers stay in float, disables torch's fast paths, and adds the load hooks."""
    record_reasons(layers)
    _disable_fast_paths(model)
    # The model's hook checks a state dict before anything is loaded, and a layer's hook covers
    # loading only that part. A layer cannot freeze itself while it loads, so its parent gets a hook
    # to do that.
    parents = (m for m in model.modules() if any(map(may_load_as_int8, m.children())))
    for module in (model, *parents, *(layer.module for layer in layers if layer.kind.frozen)):
        if not is_frozen(module):
            check_when_loading(module)


def _disable_fast_paths(model: nn.Module) -> None:
    """Turns off the fast path of torch's transformer encoders that have int8 layers.

    In evaluation mode, that path reads the layers' weights and never calls the layers.
    """
    for parent in model.modules():
        if isinstance(parent, nn.TransformerEncoder) and _has_int8(parent):
            parent.use_nested_tensor = False
        elif isinstance(parent, nn.TransformerEncoderLayer) and _has_int8(parent):
            parent.activation_relu_or_gelu = 0  # only the fast path reads this


def _has_int8(model: nn.Module) -> bool:
    return any(map(is_int8, model.modules()))
