"""A benchmark runner for any project. It uses the same timing method as the tuner."""

from archfit.bench.cli import main
from archfit.bench.suite import Suite, UnsupportedError, product

__all__ = ["Suite", "UnsupportedError", "main", "product"]
