"""The kinds of module that have an int8 form, and how a module changes from one form to another."""

import functools
from dataclasses import dataclass
from types import MethodType

from torch import nn

from archfit_ops import layers

FUSED_FROM = "_archfit_fused_from"


@dataclass(frozen=True)
class Kind:
    name: str
    op: str  # the entry of `ops` that selects it
    original: type[nn.Module]
    converted: type[nn.Module]
    frozen: type[layers.Frozen] | None = None  # only for those that multiply by a weight

    @property
    def is_linear(self) -> bool:
        return self.op == "nn.Linear"


def _torch_kind(
    original: type[nn.Module], converted: type[nn.Module], frozen: type[layers.Frozen] | None = None
) -> Kind:
    name = f"nn.{original.__name__}"
    return Kind(name, name, original, converted, frozen)


TORCH_KINDS = (
    _torch_kind(nn.Linear, layers.Int8Linear, layers.FrozenLinear),
    _torch_kind(nn.Conv2d, layers.Int8Conv2d, layers.FrozenConv2d),
    _torch_kind(nn.LayerNorm, layers.Int8LayerNorm),
    _torch_kind(nn.RMSNorm, layers.Int8RMSNorm),
    _torch_kind(nn.BatchNorm2d, layers.Int8BatchNorm2d),
    _torch_kind(nn.ReLU, layers.BitReLU),
)


def inherits_from(value: object, qualified_name: str) -> bool:
    """`isinstance` for a class of an optional package, which need not be imported."""
    return any(
        f"{base.__module__}.{base.__name__}" == qualified_name for base in type(value).__mro__
    )


@functools.cache
def _conv1d_kind() -> Kind:
    from archfit_ops.layers.transposed import FrozenConv1D, Int8Conv1D

    return Kind("Conv1D", "nn.Linear", Int8Conv1D.__bases__[0], Int8Conv1D, FrozenConv1D)


def kind_of(module: nn.Module) -> Kind | None:
    if inherits_from(module, "transformers.pytorch_utils.Conv1D"):
        return _conv1d_kind()
    return next((kind for kind in TORCH_KINDS if isinstance(module, kind.original)), None)


def unfused_class(module: nn.Module) -> type[nn.Module]:
    cls: type[nn.Module] = vars(type(module)).get(FUSED_FROM, type(module))
    return cls


def _forward_attribute(module: nn.Module) -> str:
    """accelerate's hooks, which `device_map` adds, wrap `forward` and keep the original aside."""
    return "_old_forward" if "_hf_hook" in vars(module) else "forward"


def runs_own_forward(module: nn.Module) -> bool:
    forward = getattr(module, _forward_attribute(module))
    return getattr(forward, "__func__", None) is type(module).forward


def change_class(module: nn.Module, new: type[nn.Module]) -> None:
    """In place, so that every reference to the module, and its hooks, stay valid."""
    attribute = _forward_attribute(module)
    rebind = attribute in vars(module) and runs_own_forward(module)
    module.__class__ = new
    if rebind:
        setattr(module, attribute, MethodType(new.forward, module))


def is_int8(module: nn.Module) -> bool:
    kind = kind_of(module)
    return kind is not None and isinstance(module, (kind.converted, layers.Frozen))
