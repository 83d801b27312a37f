import pytest
import torch

from support import references
from support.references import FLOATS, assert_same, random_int8, random_scale

SHAPES = [
    (1, 1, 1),
    (1, 4096, 512),
    (5, 3, 7),
    (7, 1000, 4100),  # split along K, on Hopper
    (33, 1000, 1030),
    (77, 131, 200),
    (128, 128, 128),
    (257, 520, 1040),
    (3001, 264, 48),
]


def operands(m, n, k, device):
    q, w_q = random_int8(m, k, device=device), random_int8(n, k, device=device)
    return q, random_scale(m, device=device), w_q, random_scale(n, device=device)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("m", "n", "k"), SHAPES)
def test_matches_the_integer_reference(ao, device, m, n, k, dtype):
    arguments = (*operands(m, n, k, device), torch.randn(n, device=device).to(dtype), dtype)
    assert_same(ao.int8_linear(*arguments), references.linear(*arguments))


def test_single_scales_batch_dimensions_and_no_bias(ao, device):
    q, w_q = random_int8(2, 3, 5, 40, device=device), random_int8(24, 40, device=device)
    one = random_scale(device=device)
    for x, scale in ((q, one), (q, random_scale(2, 3, 5, device=device)), (q[0, 0, 0], one)):
        y = ao.int8_linear(x, scale, w_q, one)
        assert_same(y, references.linear(x, scale, w_q, one, None, torch.bfloat16))


def test_views(ao, device):
    q = random_int8(1 + 40 * 64, device=device)[1:].view(40, 64)
    w_q = random_int8(64, 24, device=device).T
    scale, w_scale = random_scale(80, device=device)[::2], random_scale(25, device=device)[1:]
    arguments = (q, scale, w_q, w_scale, torch.randn(48, device=device)[::2], torch.float32)
    assert_same(ao.int8_linear(*arguments), references.linear(*arguments))


@pytest.mark.parametrize(("m", "n", "k"), [(0, 4, 16), (4, 0, 16), (4, 3, 0)])
def test_empty(ao, device, m, n, k):
    bias = torch.randn(n, device=device)
    y = ao.int8_linear(*operands(m, n, k, device), bias, torch.float32)
    assert_same(y, bias.expand(m, n))


def test_nan_reaches_its_own_row_only(ao, device):
    x = torch.randn(3, 32, device=device)
    x[1, 4] = torch.inf
    y = ao.int8_linear(*ao.quantize_int8(x, "row"), *operands(1, 8, 32, device)[2:])
    assert y.isnan().sum(1).tolist() == [0, 8, 0]


def test_the_deepest_sum_is_exact_and_a_deeper_one_is_refused(ao, device):
    q, one = (
        torch.full((1, 131072), -128, dtype=torch.int8, device=device),
        torch.ones((), device=device),
    )
    assert ao.int8_linear(q[:, 1:], one, q[:, 1:], one, None, torch.float32) == 131071 * 128 * 128
    with pytest.raises(ValueError, match=r"overflow int32.*at most 131071"):
        ao.int8_linear(q, one, q, one)


@pytest.mark.parametrize(
    ("position", "spoil", "error", "message"),
    [
        (0, lambda q: q.float(), TypeError, "q must be int8"),
        (0, lambda q: q[:, :5], ValueError, r"not \[4, 5\] and \[6, 16\]"),
        (1, lambda scale: scale.half(), TypeError, "scale must be float32"),
        (1, lambda scale: scale[:, None], ValueError, r"scale must have shape \[\] or \[4\]"),
        (2, lambda w_q: w_q[0], ValueError, r"w_q \[N, K\]"),
        (3, lambda w_scale: w_scale[:2], ValueError, "w_scale must have shape"),
        (4, lambda bias: bias[:2], ValueError, r"bias must have shape \[6\]"),
        (4, lambda bias: bias.long(), TypeError, "bias must be float32"),
        (5, lambda _: torch.int32, TypeError, "out_dtype must be float32"),
    ],
)
def test_bad_arguments(ao, device, position, spoil, error, message):
    arguments = [*operands(4, 6, 16, device), torch.ones(6, device=device), torch.float32]
    arguments[position] = spoil(arguments[position])
    with pytest.raises(error, match=message):
        ao.int8_linear(*arguments)


@pytest.mark.gpu
@pytest.mark.parametrize("position", range(5))
def test_mixed_devices(ao, position):
    arguments = [*operands(4, 6, 16, "cuda"), torch.ones(6, device="cuda")]
    arguments[position] = arguments[position].cpu()
    with pytest.raises(ValueError, match="move them to one device"):
        ao.int8_linear(*arguments)
