"""Finds the convolutions that lose more time to quantizing their input than int8 saves."""

import math
from collections.abc import Iterable

from torch import nn

# On Hopper, the two passes that quantize an input value cost what int8 saves on this many products.
_LEAST_PRODUCTS = 1024
# In a network with fewer weights, the rule would usually leave nothing to freeze.
_LEAST_WEIGHTS = 500_000


def _products_for_each_input(conv: nn.Conv2d) -> float:
    return conv.out_channels * math.prod(conv.kernel_size) / math.prod(conv.stride)


def narrow_convs(modules: Iterable[nn.Module]) -> set[nn.Module]:
    """Returns the convolutions that are too narrow to gain from int8 without calibration.

    It reads only their shapes, so a model on `meta` or a frozen one gives the same answer.
    """
    convs = [m for m in modules if isinstance(m, nn.Conv2d) and m.groups == 1]
    weights = sum(m.in_channels * m.out_channels * math.prod(m.kernel_size) for m in convs)
    if weights < _LEAST_WEIGHTS or len(convs) == 1:
        return set()
    return {conv for conv in convs if _products_for_each_input(conv) < _LEAST_PRODUCTS}
