"""`axpy(a, x, y)` is `a * x + y`."""

from axpy._archfit import check

check()

from axpy._C import axpy  # noqa: E402

__all__ = ["axpy"]
