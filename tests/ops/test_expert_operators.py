"""The operators of a mixture of experts, against the separate steps that they stand for."""

import random

import pytest
import torch

from support import references
from support.references import FLOATS, assert_same, random_int8, random_scale


@pytest.fixture
def ops(ao):
    return torch.ops.archfit_ops


def grouped_operands(sizes, n, k, device):
    m, groups = sum(sizes), len(sizes)
    left = random_int8(m, k, device=device), random_scale(m, device=device)
    right = random_int8(groups, n, k, device=device), random_scale(groups, n, device=device)
    boundaries = torch.tensor(sizes, device=device).cumsum(0)[:-1].int()
    return *left, *right, torch.randn(groups, n, device=device), boundaries


@pytest.mark.parametrize("seed", range(9))
def test_each_group_has_its_own_weights(ops, device, seed):
    draw, dtype = random.Random(seed), FLOATS[seed % 3]
    sizes = draw.choices([0, 0, 1, 15, 16, 17, 64, 131], k=draw.choice([1, 2, 7, 33, 70]))
    n, k = draw.choice([1, 24, 131, 264]), draw.choice([5, 16, 208])
    q, scale, w_q, w_scale, bias, boundaries = grouped_operands(sizes, n, k, device)
    biases = bias if seed % 2 else [None] * len(sizes)
    y = ops.grouped_linear(q, scale, w_q, w_scale, bias if seed % 2 else None, boundaries, dtype)
    parts = zip(q.split(sizes), scale.split(sizes), w_q, w_scale, biases, strict=True)
    assert_same(y, torch.cat([references.linear(*part, dtype) for part in parts]))


def test_no_rows(ops, device):
    assert ops.grouped_linear(*grouped_operands([0, 0], 8, 16, device), torch.half).shape == (0, 8)
    choices = torch.zeros(0, 2, dtype=torch.int64, device=device)
    tokens, positions, boundaries = ops.sort_choices(choices, 3)
    assert (tokens.shape, positions.shape, boundaries.tolist()) == ((0,), (0, 2), [0, 0])


@pytest.mark.gpu
def test_wrong_boundaries_reach_no_other_memory(ops):
    *operands, boundaries = grouped_operands([50] * 4, 64, 32, "cuda")
    expected = ops.grouped_linear(*operands, boundaries, torch.half)
    for wrong in ([-9, 2**31 - 1, 7], [150, 20, 150]):
        ops.grouped_linear(*operands, boundaries.new_tensor(wrong), torch.half)
    assert_same(ops.grouped_linear(*operands, boundaries, torch.half), expected)


@pytest.mark.parametrize(("count", "each", "experts"), [(1, 1, 1), (3, 8, 128), (5001, 3, 37)])
def test_choices_are_sorted_by_expert_and_then_by_token(ops, device, count, each, experts):
    choices = torch.randint(-1, experts + 1, (count, each), device=device)
    tokens, positions, boundaries = ops.sort_choices(choices, experts)
    flat = choices.flatten().tolist()
    groups = [choice if 0 <= choice < experts else experts - 1 for choice in flat]
    order = sorted(range(len(flat)), key=groups.__getitem__)
    rows = {index: row for row, index in enumerate(order)}
    assert tokens.tolist() == [index // each for index in order]
    assert positions.flatten().tolist() == [
        rows[index] if choice == groups[index] else -1 for index, choice in enumerate(flat)
    ]
    assert boundaries.tolist() == [sum(g < first for g in groups) for first in range(1, experts)]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("columns", "each"), [(5, 1), (64, 6), (1032, 8)])
def test_rows_are_mixed_by_their_weights(ao, ops, device, dtype, columns, each):
    rows = torch.randn(40, columns, device=device).to(dtype)
    positions = torch.randint(-1, 41, (19, each), dtype=torch.int32, device=device)
    weights = torch.rand(19, each, device=device).to(dtype if each == 6 else torch.float32)
    padded = torch.cat([rows, torch.zeros_like(rows[:1])]).double()
    exact = (padded[positions] * weights[..., None]).sum(1)
    y = ops.mix_rows(rows, positions, weights)
    torch.testing.assert_close(y, exact.to(dtype))
    assert_same(y, ao._reference.mix_rows(rows, positions, weights))


@pytest.mark.parametrize(
    ("index", "change", "message"),
    [
        (0, lambda q: q[:, 1:], r"q must be \[M, K\]"),
        (3, lambda scale: scale[0], "w_scale must have shape"),
        (4, lambda bias: bias[0], "bias must have shape"),
        (5, lambda boundaries: boundaries[1:], "boundaries must have shape"),
        (5, torch.Tensor.long, "boundaries must be"),
    ],
)
def test_bad_operands(ops, device, index, change, message):
    operands = list(grouped_operands([2, 3, 4], 8, 16, device))
    operands[index] = change(operands[index])
    with pytest.raises((ValueError, TypeError), match=message):
        ops.grouped_linear(*operands, torch.half)
