"""The kinds of module that have an int8 form."""

from dataclasses import dataclass

from torch import nn

from archfit_ops.layers import conv, experts, linear, norms, relu
from archfit_ops.layers.forms import Form, form_of
from archfit_ops.layers.frozen import FrozenForm
from archfit_ops.layers.frozen_format import weight_names


@dataclass(frozen=True)
class Kind:
    """A kind of layer, such as nn.Linear, with the forms that `convert` and `freeze` give it."""

    name: str
    op: str  # the entry of `ops` that selects it
    converted: Form
    frozen: FrozenForm | None = None  # None unless the layer multiplies by a weight

    @property
    def is_linear(self) -> bool:
        return self.op == "nn.Linear"


def _torch_kind(
    cls: type[nn.Module], converted: Form, frozen: FrozenForm | None = None
) -> tuple[type[nn.Module], Kind]:
    name = f"nn.{cls.__name__}"
    return cls, Kind(name, name, converted, frozen)


TORCH_KINDS = dict(
    [
        _torch_kind(nn.Linear, linear.INT8_LINEAR, linear.FROZEN_LINEAR),
        _torch_kind(nn.Conv2d, conv.INT8_CONV2D, conv.FROZEN_CONV2D),
        _torch_kind(nn.LayerNorm, norms.INT8_LAYER_NORM),
        _torch_kind(nn.RMSNorm, norms.INT8_RMS_NORM),
        _torch_kind(nn.BatchNorm2d, norms.INT8_BATCH_NORM),
        _torch_kind(nn.ReLU, relu.BIT_RELU),
    ]
)
CONV1D = Kind("Conv1D", "nn.Linear", linear.INT8_CONV1D, linear.FROZEN_CONV1D)
EXPERTS = Kind("Experts", "nn.Linear", experts.TRIAL_EXPERTS, experts.FROZEN_EXPERTS)


def _qualified_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__name__}"


def inherits_from(value: object, qualified_name: str) -> bool:
    """Does `isinstance` by the class's name, so that its optional package need not be imported."""
    return qualified_name in map(_qualified_name, type(value).__mro__)


def library_class(module: nn.Module) -> type | None:
    """Returns the torch or transformers base class that gives the module its kind, or None."""
    for cls in type(module).__mro__:
        if cls in TORCH_KINDS or _qualified_name(cls) == "transformers.pytorch_utils.Conv1D":
            return cls
        if _is_fused_experts(cls):
            return cls if weight_names(module) != ("weight",) else None
    return None


def _is_fused_experts(cls: type) -> bool:
    namespace = getattr(vars(cls).get("forward"), "__globals__", {})
    return bool(namespace.get("__name__") == experts.MOE_MODULE)


def kind_of(module: nn.Module) -> Kind | None:
    cls = library_class(module)
    return (
        None
        if cls is None
        else TORCH_KINDS.get(cls) or (EXPERTS if _is_fused_experts(cls) else CONV1D)
    )


def has_experts(model: nn.Module) -> bool:
    return any(kind_of(module) is EXPERTS for module in model.modules())


def is_int8(module: nn.Module) -> bool:
    kind, form = kind_of(module), form_of(module)
    return kind is not None and form is not None and form in (kind.converted, kind.frozen)
