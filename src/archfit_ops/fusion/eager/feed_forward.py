"""In torch's own transformer layers, the activation quantizes for the Linear after it.

It is often a function, which cannot be bypassed as a module can. So the first Linear keeps its
result aside and returns an empty tensor, and the second applies the activation to what was kept.
"""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from archfit_ops._torch import FEED_FORWARD_METHOD, has_global_hooks, is_eager_inference
from archfit_ops.fusion.eager import children, source
from archfit_ops.fusion.eager.chains import activate_and_project
from archfit_ops.layers.activations import activation_of
from archfit_ops.layers.forms import form_of, is_unpatched
from archfit_ops.layers.linear import FROZEN_LINEARS, multiply_alone
from archfit_ops.layers.scope import Step, scope
from archfit_ops.operators.fakes import can_fuse_rows

_LAYERS = (nn.TransformerEncoderLayer, nn.TransformerDecoderLayer)
_FORMULA = "self.linear2(self.dropout(self.activation(self.linear1(x))))"
_AFTERWARDS = frozenset({"dropout2", "dropout3"})


def _activation_of(layer: Any) -> str | None:
    act = layer.activation
    if isinstance(act, nn.Module):
        return activation_of(act)
    return "relu" if act is functional.relu else "gelu" if act is functional.gelu else None


def _steps(layer: Any) -> dict[nn.Module, Step]:
    modules, act = layer._modules, _activation_of(layer)
    up, down = modules.get("linear1"), modules.get("linear2")
    are_free = up is not down and children.is_frozen_linear(up) and children.is_frozen_linear(down)
    if not (act and are_free and children.passes_through(modules.get("dropout"))):
        return {}
    kept: list[Tensor] = []

    def first(x: Tensor) -> Tensor:
        y = multiply_alone(up, x)
        if not (children.is_ordinary(y) and can_fuse_rows(y)):
            return y
        kept.append(y)
        return y.new_empty(0)

    def second(x: Tensor) -> Tensor:
        return (
            activate_and_project(down, kept.pop(), None, act) if kept else multiply_alone(down, x)
        )

    return {up: first, down: second}


@dataclass(frozen=True)
class FeedForwardRule:
    description = "an MLP whose activation quantizes"

    def obstacle(self, layer: Any) -> str | None:
        if not _steps(layer):
            return f"its activation is unknown, or a part of its MLP {children.IN_THE_WAY}"
        return children.obstacle_in_rows(layer.linear1.float_dtype, layer.linear1.out_features)

    def __call__(self, layer: Any, original: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_eager_inference() or has_global_hooks():
            return original(layer, *args, **kwargs)
        outer, scope.steps = scope.steps, _steps(layer)
        try:
            return original(layer, *args, **kwargs)
        finally:
            scope.steps = outer


def feed_forward_rule(layer: nn.Module) -> FeedForwardRule | None:
    cls = type(layer)
    if cls not in _LAYERS or not is_unpatched(cls) or form_of(layer.linear2) not in FROZEN_LINEARS:
        return None
    is_as_known = source.formula(cls, _AFTERWARDS, method=FEED_FORWARD_METHOD) == _FORMULA
    return FeedForwardRule() if is_as_known else None
