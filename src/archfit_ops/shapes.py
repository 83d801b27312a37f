"""`record_shapes`, which lists the shapes that a model gives the kernels, for tuning on them."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from archfit_ops._compat.torch import TorchDispatchMode, schema_of, without_compile_wrapper
from archfit_ops.models.batches import evaluating
from archfit_ops.models.selection import check_is_model

Case = dict[str, int]
_LEAST_CHANNELS_OF_IMPLICIT_GEMM = 32  # as in csrc/bindings/convolution.h
_FUSED_ROWS = ("norm", "norm_quantize", "add_norm_quantize", "activation_quantize")


class Shapes(dict[str, list[Case]]):
    """Maps each tunable to its cases, for `archfit.tune`. It prints as a `--tune-cases` file."""

    def __str__(self) -> str:
        def inline(case: Case) -> str:
            return ", ".join(f"{name} = {size}" for name, size in case.items())

        return "".join(
            f"{tunable} = [\n" + "".join(f"  {{ {inline(case)} }},\n" for case in cases) + "]\n"
            for tunable, cases in self.items()
        )


def record_shapes(model: nn.Module, /, *inputs: Any, **named_inputs: Any) -> Shapes:
    """Runs an int8 model once, and returns the shapes that its kernels were called with.

    Args:
        model: A frozen or converted model, on any device. It runs in evaluation mode, without
            gradients.
        *inputs: Positional arguments for the model.
        **named_inputs: Keyword arguments for the model.

    Returns:
        A dict from each tunable's name to a list of cases, as `archfit.tune` takes them. It prints
        as a file for `--tune-cases`.
    """
    check_is_model(model, "record_shapes")
    with torch.no_grad(), evaluating(model), _Recorder() as recorder:
        without_compile_wrapper(model)(*inputs, **named_inputs)
    if not recorder.shapes:
        raise ValueError(
            "no int8 layer ran on these inputs; give the model to freeze or convert first"
        )
    shapes: Shapes = recorder.shapes
    return shapes


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.shapes = Shapes()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func.namespace == "archfit_ops":
            given = dict(zip((each.name for each in schema_of(func).arguments), args, strict=False))
            for tunable, case in _cases(func.overloadpacket.__name__, given, result):
                if all(case.values()) and case not in self.shapes.setdefault(tunable, []):
                    self.shapes[tunable].append(case)
        return result


def _cases(operator: str, given: dict[str, Any], result: Any) -> Iterator[tuple[str, Case]]:
    """Yields (tunable, case) for one call of an operator, whose arguments by name are `given`."""
    x = given.get("q", given.get("x"))
    if x is None:
        return
    rows = math.prod(x.shape[:-1])
    if operator in ("linear", "quantize_linear", "sibling_linears", "finished_linear"):
        for w_q in given["w_qs"] if "w_qs" in given else [given["w_q"]]:
            tunable = "finished_linear" if operator == "finished_linear" else "linear"
            yield tunable, {"m": rows, "n": w_q.shape[0], "k": w_q.shape[1]}
    elif operator == "grouped_linear":
        yield (
            operator,
            dict(zip(("m", "groups", "n", "k"), (rows, *given["w_q"].shape), strict=True)),
        )
    elif operator in _FUSED_ROWS:
        yield "fused_rows", {"rows": rows, "columns": x.shape[-1]}
    elif operator.endswith(("conv2d", "conv2d_layer")):
        yield from _convolution_cases("static_" * operator.startswith("static"), given, result)


def _convolution_cases(
    prefix: str, given: dict[str, Any], result: Any
) -> Iterator[tuple[str, Case]]:
    """Yields the case of a convolution, which is a matmul's if the convolution is pointwise.

    Any other convolution with few channels is unfolded first, and no case describes that.
    """
    filters, channels, *window = (given["w_q"] if "w_q" in given else given["weight"]).shape
    batch, _, height, width = (result[0] if isinstance(result, tuple) else result).shape
    pixels, taps = batch * height * width, math.prod(window)
    if taps == 1 and set(given["stride"]) == {1} and set(given["padding"]) == {0}:
        yield f"{prefix}linear", {"m": pixels, "n": filters, "k": channels}
    elif channels >= _LEAST_CHANNELS_OF_IMPLICIT_GEMM:
        yield (
            f"{prefix}conv",
            {"pixels": pixels, "channels": channels, "filters": filters, "taps": taps},
        )
