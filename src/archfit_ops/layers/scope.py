"""Holds what the enclosing module has planned for its children, while it runs."""

import threading
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

Step = Callable[[Tensor], Tensor]


class Quantized(NamedTuple):
    source: Tensor
    reader: nn.Module  # the only layer that may use it
    q: Tensor
    scale: Tensor


class _Scope(threading.local):
    steps: Mapping[nn.Module, Step] = {}  # each runs in place of that child's forward
    quantizing_for: Mapping[nn.Module, Any] = {}  # for a norm, the Linear that reads its result
    # For a BatchNorm that a ReLU follows: the convolution after that, if there is one.
    readers: Mapping[nn.Module, nn.Module | None] = {}
    handed_over: Quantized | None = None  # by a norm, to the module that runs next
    rectified: Tensor | None = None  # by a BatchNorm, for the ReLU that runs next


scope = _Scope()
