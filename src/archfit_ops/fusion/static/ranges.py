"""Builds histograms of an activation's magnitudes, and chooses a scale from them."""

import torch
from torch import Tensor

# A magnitude's bin is its bfloat16 bit pattern, so the bins need no range to be known in advance.
_FINITE_BINS, _BINS = 0x7F80, 0x8000
_SMALLEST_SCALE = 2.0**-100


def histogram(x: Tensor) -> Tensor:
    bits = x.detach().to(torch.bfloat16).view(torch.int16).flatten() & (_BINS - 1)
    return torch.bincount(bits, minlength=_BINS).cpu()


def is_finite(counts: Tensor) -> bool:
    return not counts[_FINITE_BINS:].any()


def share_beyond(counts: Tensor, scale: Tensor) -> float:
    """Returns the share of the values that this scale clips."""
    first_clipped = int((scale * 127.5).to("cpu", torch.bfloat16).view(torch.int16)) + 1
    return float(counts[first_clipped:].sum() / counts.sum().clamp(min=1))


def best_scale(counts: Tensor) -> Tensor:
    """Returns the scale with the least squared error, from rounding and from clipping together."""
    bins = counts[1:].nonzero().flatten() + 1  # zeros are exact with any scale
    if len(bins) == 0:
        return torch.tensor(1 / 127, dtype=torch.float32, device="cpu")
    values, weights = bins.to(torch.int16).view(torch.bfloat16).double(), counts[bins].double()
    limits = values[values >= values[-1] / 16, None]
    rounding = ((limits / 127).square() / 12).minimum(values.square())
    errors = rounding + (values - limits).clamp(min=0).square()
    return (limits[(errors @ weights).argmin(), 0] / 127).clamp(min=_SMALLEST_SCALE).float()
