"""Fuses the MLP's activation with the next Linear's quantizer in torch's transformer layers."""

import functools
import re
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from archfit_ops._compat.torch import FEED_FORWARD_METHOD, child_dict
from archfit_ops.fusion.eager import children, source
from archfit_ops.fusion.eager.chains import plain_mlp
from archfit_ops.layers.bypassing import may_fuse
from archfit_ops.layers.forms import form_of, is_unpatched
from archfit_ops.layers.linear import FROZEN_LINEARS
from archfit_ops.operators.fakes import HALF_DTYPES

_LAYERS = (nn.TransformerEncoderLayer, nn.TransformerDecoderLayer)
_FORMULA = re.compile(
    r"self\.(\w+)\(self\.linear2\(self\.dropout\(self\.activation\(self\.linear1\(x\)\)\)\)\)"
)


def _fusable_activation(layer: Any) -> str | None:
    """Returns the name of the layer's activation if its MLP can be fused now, or else None."""
    modules, act = child_dict(layer), getattr(layer, "activation", None)
    if FEED_FORWARD_METHOD in vars(layer) or not (
        children.is_frozen_linear(modules.get("linear1"))
        and children.is_frozen_linear(modules.get("linear2"))
        and children.is_no_op(modules.get("dropout"))
    ):
        return None
    return children.fusable_activation(act)


class _LayerProxy:
    """Takes the layer's place as `self` in torch's `forward`, with the fused method for the MLP."""

    def __init__(self, layer: nn.Module, feed_forward: Any) -> None:
        self._layer = layer
        setattr(self, FEED_FORWARD_METHOD, feed_forward)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)


@dataclass(frozen=True)
class FeedForwardRule:
    last: str  # the name of the dropout that follows the MLP

    description = "an MLP whose activation quantizes"

    def obstacle(self, layer: Any) -> str | None:
        if not _fusable_activation(layer):
            return f"its MLP is replaced or unknown, or a part of it {children.CANNOT_FUSE}"
        return children.row_obstacle(layer.linear1.float_dtype, layer.linear1.out_features)

    def _feed_forward(self, layer: Any, x: Tensor) -> Any:
        is_half = children.is_plain_tensor(x) and x.dtype in HALF_DTYPES
        act = _fusable_activation(layer) if is_half and may_fuse() else None
        if act and (y := plain_mlp(x, layer.linear1, act, layer.linear2)) is not None:
            return getattr(layer, self.last)(y)
        return getattr(layer, FEED_FORWARD_METHOD)(x)

    def __call__(self, layer: Any, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not may_fuse():
            return original(layer, *args, **kwargs)
        proxy = _LayerProxy(layer, functools.partial(self._feed_forward, layer))
        return original(proxy, *args, **kwargs)


def feed_forward_rule(layer: nn.Module) -> FeedForwardRule | None:
    cls = type(layer)
    if cls in _LAYERS and is_unpatched(cls):
        found = _FORMULA.fullmatch(source.formula(cls, frozenset(), {}, FEED_FORWARD_METHOD) or "")
        if found and form_of(child_dict(layer).get("linear2")) in FROZEN_LINEARS:
            return FeedForwardRule(found[1])
    return None
