"""Defines `weights_match`, which checks that a module's float tensors are as they were calibrated.

It is one operator, so that a compiler does not make kernels for hundreds of small tensors. Exported
programs name it, so its schema must not change.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from archfit_ops.operators.registration import ANY_DEVICE, library, register_fake

_MOST_VALUES = 65536
_RELATIVE, _ABSOLUTE = 0.02, 1e-6  # wide enough for casts to 16 bits


@torch.no_grad()
def watched_values(
    vectors: Sequence[Tensor], others: Sequence[Tensor], device: torch.device | str
) -> Tensor:
    """Returns one vector with all of `vectors`, and evenly spaced samples of `others`.

    The result is a meta tensor if any of the tensors is.
    """
    joined = _joined(list(vectors), device)
    return _joined([joined, *map(_sample, others)], device) if others else joined


def are_close(now: Tensor, then: Tensor) -> Tensor:
    return now.float().isclose(then.float(), _RELATIVE, _ABSOLUTE, True).all()


def _sample(tensor: Tensor) -> Tensor:
    # The step is odd, so that the sample is not confined to a few channels.
    step = tensor.numel() // _MOST_VALUES | 1
    return tensor.flatten() if step == 1 else tensor.flatten()[::step]


def _joined(vectors: list[Tensor], device: torch.device | str) -> Tensor:
    if not vectors:
        return torch.zeros(0, device=device)
    try:
        joined = torch.cat(vectors)
    # The tensors are on several devices. Checking for that first would slow every call.
    except RuntimeError:
        common = "meta" if any(vector.is_meta for vector in vectors) else device
        joined = torch.cat([vector.flatten().to(common) for vector in vectors])
    return joined if joined.is_meta else joined.to(device)


def _weights_match(vectors: list[Tensor], others: list[Tensor], then: Tensor) -> Tensor:
    return are_close(watched_values(vectors, others, then.device), then)


library.define("weights_match(Tensor[] vectors, Tensor[] others, Tensor calibrated) -> Tensor")
library.impl("weights_match", _weights_match, ANY_DEVICE)
library.impl("weights_match", torch.library.fallthrough_kernel, "Autograd")
register_fake("weights_match", lambda vectors, others, then: then.new_empty((), dtype=torch.bool))
