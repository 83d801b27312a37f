"""A matrix product whose loop order and block size are tuned as it is installed."""

from matmul._C import chosen, multiply

__all__ = ["chosen", "multiply"]
