"""What `convert` turns modules into. Each is a subclass that adds no parameter or buffer."""

from torch import nn

from archfit_ops.layers.conv import Int8Conv2d
from archfit_ops.layers.linear import Int8Linear
from archfit_ops.layers.norms import Int8BatchNorm2d, Int8LayerNorm, Int8RMSNorm
from archfit_ops.layers.relu import BitReLU

__all__ = ["BitReLU", "Int8BatchNorm2d", "Int8Conv2d", "Int8LayerNorm", "Int8Linear", "Int8RMSNorm"]

REPLACEMENTS: dict[type[nn.Module], type[nn.Module]] = {
    nn.Linear: Int8Linear,
    nn.Conv2d: Int8Conv2d,
    nn.LayerNorm: Int8LayerNorm,
    nn.RMSNorm: Int8RMSNorm,
    nn.BatchNorm2d: Int8BatchNorm2d,
    nn.ReLU: BitReLU,
}
