"""Sums over sliding windows, with one kernel compiled for each radius."""

from stencil._archfit import BUILD
from stencil._C import TITLE, describe, window_sum

__all__ = ["BUILD", "TITLE", "describe", "window_sum"]
