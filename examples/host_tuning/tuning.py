"""The tuner's inputs and reference. Small whole numbers make any order of summation exact."""

import operator
import random
from array import array
from typing import Any


def inputs(size: int) -> dict[str, Any]:
    """Returns a candidate's arguments, in order. Buffers become pointers, and integers int64_t."""
    a, b = (array("f", random.choices(range(-9, 10), k=size * size)) for _ in range(2))
    return {"a": a, "b": b, "c": array("f", [float("nan")] * size * size), "size": size}


def reference(a: Any, b: Any, c: Any, size: int) -> dict[str, list[float]]:
    rows = [a[i * size : (i + 1) * size] for i in range(size)]
    columns = [b[j::size] for j in range(size)]
    return {"c": [sum(map(operator.mul, row, column)) for row in rows for column in columns]}
