"""transformers' `Conv1D`, which GPT-2 uses: a Linear whose weight is `[K, N]`.

Importing this imports transformers, so it waits until a model has such a layer.
"""

from torch import Tensor
from transformers.pytorch_utils import Conv1D

from archfit_ops.layers.frozen import Frozen
from archfit_ops.layers.linear import FROZEN_LINEARS, converted_linear, frozen_linear


class Int8Conv1D(Conv1D):
    rotate = False
    int8_backward = False

    def forward(self, x: Tensor) -> Tensor:
        return converted_linear(x, self.weight.T, self.bias, self.rotate, self.int8_backward)


class FrozenConv1D(Frozen, Conv1D):  # type: ignore[misc]
    """Stores `[N, K]`, as the kernels need it, while `.weight` still reads as `[K, N]`."""

    transposed = True

    def forward(self, x: Tensor) -> Tensor:
        return frozen_linear(self, x)


FROZEN_LINEARS.add(FrozenConv1D)
