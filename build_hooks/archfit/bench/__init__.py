"""A benchmark runner for any project. It times as the tuner does."""

from archfit.bench.cli import main
from archfit.bench.suite import Suite, UnsupportedError, product

__all__ = ["Suite", "UnsupportedError", "main", "product"]
