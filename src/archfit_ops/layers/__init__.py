"""What `convert` and `freeze` turn modules into. Each is a subclass of the module's own class."""

from archfit_ops.layers.conv import FrozenConv2d, Int8Conv2d
from archfit_ops.layers.frozen import Frozen
from archfit_ops.layers.linear import FrozenLinear, Int8Linear
from archfit_ops.layers.norms import Int8BatchNorm2d, Int8LayerNorm, Int8RMSNorm
from archfit_ops.layers.relu import BitReLU

__all__ = [
    "BitReLU",
    "Frozen",
    "FrozenConv2d",
    "FrozenLinear",
    "Int8BatchNorm2d",
    "Int8Conv2d",
    "Int8LayerNorm",
    "Int8Linear",
    "Int8RMSNorm",
]
