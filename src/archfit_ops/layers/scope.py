"""Thread-local state by which a fused module directs its children while its `forward` runs."""

import threading
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

Step = Callable[[Tensor], Tensor]


class Quantized(NamedTuple):
    """A norm's float result `source`, with the integers and scales that the norm also computed."""

    source: Tensor
    reader: nn.Module  # the only layer that may use it
    q: Tensor
    scale: Tensor


class _Scope(threading.local):
    steps: Mapping[nn.Module, Step] = {}  # each runs in place of that child's forward
    quantizing_for: Mapping[nn.Module, Any] = {}  # maps a norm to the Linear that reads its result
    # Maps each BatchNorm that a ReLU follows to the convolution after that ReLU, or to None.
    readers: Mapping[nn.Module, nn.Module | None] = {}
    prequantized: Quantized | None = (
        None  # a norm's quantized result, for the module that runs next
    )
    # A BatchNorm's result that is rectified already, so the ReLU that runs next can return it.
    rectified: Tensor | None = None


scope = _Scope()
