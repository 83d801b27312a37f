"""The fake implementations of the mixture-of-experts operators. See `fakes`."""

import torch
from torch import Tensor

from archfit_ops.operators import fakes
from archfit_ops.operators.checks import check_float, check_like


def grouped_linear(
    q: Tensor,
    scale: Tensor,
    w_q: Tensor,
    w_scale: Tensor,
    bias: Tensor | None,
    boundaries: Tensor,
    out_dtype: torch.dtype,
) -> Tensor:
    if q.dim() != 2 or w_q.dim() != 3 or w_q.shape[0] == 0 or q.shape[1] != w_q.shape[2]:
        raise ValueError(
            f"q must be [M, K] and w_q [G, N, K], not {list(q.shape)} and {list(w_q.shape)}"
        )
    check_like(scale, "scale", q.shape[:1], torch.float32, q)
    check_like(w_scale, "w_scale", w_q.shape[:2], torch.float32, q)
    if bias is not None:
        check_like(bias, "bias", w_q.shape[:2], bias.dtype, q)
    check_like(boundaries, "boundaries", (w_q.shape[0] - 1,), torch.int32, q)
    return fakes.linear(q, scale, w_q[0], w_scale[0], None if bias is None else bias[0], out_dtype)


def sort_choices(choices: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    if choices.dtype != torch.int64:
        raise TypeError(f"choices must be int64, not {choices.dtype}")
    if choices.dim() != 2 or experts <= 0:
        raise ValueError(
            "choices must be a matrix of at most 2^30 among some experts, "
            f"not {list(choices.shape)} among {experts}"
        )
    shapes = (choices.numel(),), choices.shape, (experts - 1,)
    tokens, positions, boundaries = (choices.new_empty(each, dtype=torch.int32) for each in shapes)
    return tokens, positions, boundaries


def mix_rows(rows: Tensor, positions: Tensor, weights: Tensor) -> Tensor:
    if rows.dim() != 2 or positions.dim() != 2:
        raise ValueError(
            "rows and positions must be matrices with sizes of at most 2^30, "
            f"not {list(rows.shape)} and {list(positions.shape)}"
        )
    check_like(positions, "positions", positions.shape, torch.int32, rows)
    check_like(weights, "weights", positions.shape, weights.dtype, rows)
    check_float(rows.dtype, "rows")
    check_float(weights.dtype, "weights")
    return rows.new_empty((positions.shape[0], rows.shape[1]))
