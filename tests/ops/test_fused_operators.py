"""Each fused operator against the separate steps that it stands for."""

import random

import pytest
import torch
from torch.nn import functional

from support import references
from support.references import FLOATS, assert_same, random_int8, random_scale

HALVES = [torch.float16, torch.bfloat16]
ACTIVATIONS = {
    "identity": lambda x: x,
    "relu": torch.relu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "silu": functional.silu,
}
# Part of a warp, one warp, several, and the longest; with and without a whole last block.
ROWS = [
    (3, 32),
    (70, 96),
    (70, 128),
    (9, 192),
    (9, 352),
    (37, 768),
    (5, 1120),
    (3, 4096),
    (2, 32768),
]


@pytest.fixture
def ops(ao):
    return torch.ops.archfit_ops


def assert_within_steps(actual, expected, steps=1, atol=2e-6):
    rtol = steps * torch.finfo(expected.dtype).eps
    torch.testing.assert_close(actual, expected, rtol=rtol, atol=atol, equal_nan=True)


def exact_norm(x, weight, bias, kind):
    x, weight = x.double(), weight.double() + (kind == "rms_offset")
    x = x - x.mean(-1, keepdim=True) if kind == "layer" else x
    y = x * (x.square().mean(-1, keepdim=True) + 1e-5).rsqrt() * weight
    return y if bias is None else y + bias


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("kind", ["layer", "rms", "rms_rounded", "rms_offset"])
def test_norms(ao, ops, device, kind, dtype):
    for index, shape in enumerate(ROWS):
        x, residual = (torch.randn(shape, device=device, dtype=dtype) + 3 for _ in range(2))
        weight, bias = torch.randn(2, shape[1], device=device, dtype=dtype)
        residual, bias = (
            (residual, bias if kind == "layer" else None) if index % 2 else (None, None)
        )
        arguments = x, residual, weight, bias, 1e-5, kind
        y = ops.norm(*arguments)
        exact = exact_norm(x if residual is None else x + residual, weight, bias, kind)
        assert_within_steps(y, exact.to(dtype), steps=2, atol=2e-5)
        for rotate, keep in ((True, True), (False, False)):
            kept, *quantized = ops.norm_quantize(*arguments, rotate, keep)
            assert_same(kept, y if keep else y.new_empty(0))
            for got, wanted in zip(
                quantized, ao.quantize_int8(y, "row", rotate=rotate), strict=True
            ):
                assert_same(got, wanted)


def test_a_normalized_row_depends_on_no_other(ops, device):
    x, weight = torch.randn(41, 352, device=device).half(), torch.randn(352, device=device).half()
    x[3, 5], x[4] = torch.inf, 0
    whole = ops.norm_quantize(x, None, weight, None, 1e-5, "layer", True, True)
    assert whole[2].isnan().nonzero().tolist() == [[3]] and whole[2][4] == 0
    part = ops.norm_quantize(x[7:], None, weight, None, 1e-5, "layer", True, True)
    for got, wanted in zip(part, whole, strict=True):
        assert_same(got, wanted[7:])


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_before_quantizing(ao, ops, device, name, dtype):
    for index, (rows, columns) in enumerate(ROWS):
        x, multiplier = (torch.randn(rows, 2 * columns, device=device, dtype=dtype) * 2).chunk(2, 1)
        multiplier, rotate = multiplier if index % 3 else None, index % 2 == 0
        q, scale = ops.activation_quantize(x, multiplier, name, rotate)
        y = ACTIVATIONS[name](x) * (1 if multiplier is None else multiplier)
        expected_q, expected_scale = ao.quantize_int8(y, "row", rotate=rotate)
        torch.testing.assert_close(scale, expected_scale, rtol=torch.finfo(dtype).eps, atol=0)
        distance = (q.int() - expected_q).abs()
        assert distance.max() <= 1 and distance.float().mean() < 0.01


@pytest.mark.parametrize("dtype", HALVES)
def test_a_fused_rotation_is_the_quantizers_but_for_the_order_of_its_sums(ao, ops, device, dtype):
    for columns in (*range(32, 320, 32), 1120, 32736):
        x = (torch.randn(19, columns, device=device) * 3).exp().clamp(max=6e4).to(dtype)
        x[3, -1], x[4, 0], x[5] = torch.inf, torch.nan, 0
        weight = torch.randn(columns, device=device).to(dtype)
        kept = ops.norm_quantize(x, None, weight, None, 1e-5, "layer", True, True)
        for (q, scale), (expected_q, expected_scale) in (
            (
                ops.activation_quantize(x, None, "identity", True),
                ao.quantize_int8(x, "row", rotate=True),
            ),
            (ops.norm_quantize(x, None, weight, None, 1e-5, "layer", True, False)[1:], kept[1:]),
        ):
            torch.testing.assert_close(scale, expected_scale, rtol=2e-6, atol=0, equal_nan=True)
            distance = (q.int() - expected_q).abs()
            assert distance.max() <= 1 and distance.float().mean() < 0.005


def test_equal_values_have_a_layer_norm_of_zero(ops, device):
    for columns in 96, 352, 1120:
        x = torch.randn(50, 1, device=device).bfloat16().expand(50, columns)
        assert not ops.norm(x, None, x.new_ones(columns), None, 1e-12, "layer").any()


@pytest.mark.parametrize("tokens", [1, 2, 3, 77, 4096, 4097])
def test_each_row_takes_its_own_samples_terms(ops, device, tokens):
    x, shift = (torch.randn(7, rows, 32, device=device).half() for rows in (tokens, 1))
    total, *_ = ops.add_norm_quantize(x, shift, None, None, None, 1e-5, "rms", True, True, False)
    assert_same(total, x + shift)


def test_rows_that_are_misaligned_strided_or_absent(ops, device):
    flat = torch.randn(1 + 2 * 6 * 32, device=device).bfloat16()
    views = flat[1:193].view(6, 32), flat[:192].view(32, 6).T, flat[:32].expand(6, 32)
    for x in (*views, flat[:384].view(2, 6, 32).transpose(0, 1), flat[:0].view(0, 32)):
        actual = ops.norm(x, x, flat[1:33], None, 1e-5, "rms")
        dense = x.clone(memory_format=torch.contiguous_format)
        assert_same(actual, ops.norm(dense, dense, flat[1:33].clone(), None, 1e-5, "rms"))


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_a_matmuls_activation_on_every_16_bit_value(ops, device, name, dtype):
    values = torch.arange(-(2**15), 2**15, device=device).short().view(dtype)
    values = values[values.float().abs() < 1e38]  # beyond which torch's own overflows
    values = torch.cat([values, values.new_full([8 - len(values) % 8], torch.nan)])
    zeros, one = random_int8(len(values), 16, device=device) * 0, torch.ones((), device=device)
    y = ops.finished_linear(zeros[:1], one, zeros, one, values, dtype, name, None)
    assert_within_steps(y[0], ACTIVATIONS[name](values.double()).to(dtype))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("m", "n", "k"), [(1, 512, 256), (77, 131, 200), (257, 520, 1040)])
def test_a_matmul_adds_a_residual(ops, device, m, n, k, dtype):
    q, w_q = random_int8(m, k, device=device), random_int8(n, k, device=device)
    scales = random_scale(m, device=device), random_scale(n, device=device)
    product = q, scales[0], w_q, scales[1], torch.randn(n, device=device), dtype
    y, other = references.linear(*product), torch.randn(n, m, device=device, dtype=dtype).T
    assert_same(ops.finished_linear(*product, "identity", other), y + other.cpu())
    assert_same(ops.finished_linear(*product, "relu", other), y.relu() + other.cpu())


@pytest.mark.parametrize(("m", "k"), [(1, 512), (300, 200), (0, 16)])
def test_siblings_and_a_matmul_that_quantizes(ao, ops, device, m, k):
    x = torch.randn(m, k, device=device).bfloat16()
    layers = [
        (random_int8(n, k, device=device), random_scale(n, 1, device=device), bias)
        for n, bias in ((0, None), (1000, None), (24, torch.randn(24, device=device)), (131, None))
    ]
    for rotate in (False, True):
        quantized = ao.quantize_int8(x, "row", rotate=rotate)
        results = ops.sibling_linears(*quantized, *zip(*layers, strict=True), x.dtype)
        for (w_q, w_scale, bias), y in zip(layers, results, strict=True):
            assert_same(y, references.linear(*quantized, w_q, w_scale[:, 0], bias, x.dtype))
            assert_same(ops.quantize_linear(x, w_q, w_scale, bias, rotate), y)


@pytest.mark.parametrize("dtype", [*FLOATS, torch.int8])
@pytest.mark.parametrize("shape", [(1, 1), (64, 64), (333, 130), (1000, 77), (5, 4100)])
def test_columns(ops, device, shape, dtype):
    if dtype == torch.int8:
        x, row_scale = random_int8(*shape, device=device), random_scale(shape[0], device=device)
    else:
        x, row_scale = torch.randn(shape, device=device, dtype=dtype), None
    values = x if row_scale is None else x * row_scale[:, None]
    padded = functional.pad(values.T, (0, -len(x) % 64))
    expected = references.quantize(references.rotate(padded), "row")
    for got, wanted in zip(ops.quantize_columns(x, row_scale), expected, strict=True):
        assert_same(got, wanted)


def test_columns_that_are_zero_infinite_or_empty(ops, device):
    x = torch.randn(7, 100, device=device).T
    x[:, 1], x[70, 4] = 0, torch.inf
    q, scale = ops.quantize_columns(x, None)
    assert scale[1] == 0 and scale.isnan().nonzero().tolist() == [[4]] and not q[[1, 4]].any()
    q, scale = ops.quantize_columns(x[:0], None)
    assert q.shape == (7, 0) and scale.tolist() == [0] * 7


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda o, x: o.norm(x.float(), None, x[0], None, 0.1, "rms"), TypeError, "float16 or"),
        (
            lambda o, x: o.norm(x[:, :7], None, x[0], None, 0.1, "rms"),
            ValueError,
            "multiples of 32",
        ),
        (lambda o, x: o.norm(x, x[:1], x[0], None, 0.1, "rms"), ValueError, "residual must have"),
        (lambda o, x: o.norm(x, None, x[0].float(), None, 0.1, "rms"), TypeError, "weight must be"),
        (lambda o, x: o.norm(x, None, x[0], x[0], 0.1, "rms"), ValueError, "only a layer norm"),
        (lambda o, x: o.norm(x, None, x[0], None, 0.1, "batch"), ValueError, "_offset, not batch"),
        (lambda o, x: o.activation_quantize(x, None, "elu", True), ValueError, "or silu, not elu"),
        (lambda o, x: o.quantize_columns(x[0], None), ValueError, "must be a matrix"),
        (lambda o, x: o.quantize_columns(x, x[:, 0].float()), TypeError, "x must be int8"),
    ],
)
def test_bad_arguments(ops, device, call, error, message):
    with pytest.raises(error, match=message):
        call(ops, torch.ones(4, 32, device=device, dtype=torch.float16))


def assert_quantizes(actual, expected):
    torch.testing.assert_close(actual[1], expected[1], rtol=0.008, atol=0, equal_nan=True)
    distance = (actual[0].int() - expected[0]).abs()
    assert distance.max() <= 1 and distance.float().mean() < 0.03


@pytest.mark.parametrize("seed", range(10))
def test_a_norm_takes_a_gated_branch_and_a_modulation(ao, ops, device, seed):
    draw, dtype = random.Random(seed), HALVES[seed % 2]
    kind = ["layer", "layer_offset", "rms", "rms_rounded", "rms_offset"][seed % 5]
    shape = (*draw.choice([(3,), (2, 5), (1, 7), (2, 3, 4)]), draw.choice([32, 96, 1120]))
    ones = [1] * (len(shape) - 2)

    def operand(may_be_absent=True):
        """It is a slice, of a tensor that has each of x's rows, each sample's, or just one."""
        sizes = draw.choice([shape[:-1], (shape[0], *ones), (), (*ones, shape[-2])])
        wide = torch.randn(*sizes, 2 * shape[-1], device=device).to(dtype)
        return None if may_be_absent and draw.random() < 0.2 else wide[..., shape[-1] :]

    x, branch, gate, weight = (
        torch.randn(shape, device=device).to(dtype),
        operand(False),
        operand(),
        operand(),
    )
    bias = operand() if kind.startswith("layer") else None
    total, y, q, scale = ops.add_norm_quantize(
        x, branch, gate, weight, bias, 1e-5, kind, True, True, True
    )
    assert_same(total, x + (branch if gate is None else branch * gate))
    gain = x.new_ones(()) if weight is None else weight.double() + kind.endswith("offset")
    exact = exact_norm(total, gain, bias, kind.partition("_")[0])
    assert_within_steps(y, exact.to(dtype), steps=2, atol=2e-5)
    for got, wanted in zip((q, scale), ao.quantize_int8(y, "row", rotate=True), strict=True):
        assert_same(got, wanted)


def test_what_does_not_broadcast_is_refused(ops, device):
    x = torch.randn(2, 3, 32, device=device).half()
    for wrong in x[:, :2], x[..., :1], x[None]:
        with pytest.raises(ValueError, match="weight must have whole rows that broadcast"):
            ops.add_norm_quantize(x, None, None, wrong, None, 1e-5, "rms", True, False, False)


@pytest.mark.parametrize("widths", [(32, 32), (96, 1056), (3072, 12288)])
def test_an_activation_beside_leading_columns(ao, ops, device, widths):
    leading, x = (
        torch.randn(5, 2, width, device=device).half().transpose(0, 1) for width in widths
    )
    expected = ao.quantize_int8(
        torch.cat([leading, functional.silu(x) * x], -1), "row", rotate=True
    )
    assert_quantizes(ops.activation_quantize(x, x, "silu", True, leading), expected)


@pytest.mark.parametrize("activation", ["identity", "relu", "silu"])
@pytest.mark.parametrize(
    ("shape", "groups"), [((1, 8, 1, 3), 1), ((3, 320, 9, 13), 32), ((2, 264, 70, 70), 3)]
)
def test_group_norm(ao, ops, device, shape, groups, activation):
    x = (torch.randn(shape, device=device) + 20).to(HALVES[groups % 2])
    shift, weight, bias = (
        torch.randn(size, device=device).to(x.dtype) for size in (shape[:2], shape[1], shape[1])
    )
    for terms in (shift, weight, bias), (None, None, None):
        q, scale = ops.group_norm_quantize(x, *terms, groups, 1e-5, activation)
        shifted = x.double() + (0 if terms[0] is None else shift[..., None, None])
        affine = (None if term is None else term.double() for term in terms[1:])
        y = ACTIVATIONS[activation](functional.group_norm(shifted, groups, *affine, 1e-5))
        assert q.is_contiguous(memory_format=torch.channels_last)
        assert_quantizes((q.flatten(1), scale), ao.quantize_int8(y.flatten(1).float(), "row"))


def test_a_group_norms_sample_depends_on_no_other(ops, device):
    x = torch.randn(3, 16, 40, 40, device=device).half()
    x[0, 0, 0, 0] = torch.nan
    weight = torch.full([16], 0.01, device=device).half()
    whole, part = (
        ops.group_norm_quantize(each, None, weight, -100 * weight, 2, 1e-5, "silu")
        for each in (x, x[1:])
    )
    assert whole[1].isnan().tolist() == [True, False, False] and whole[0][1].abs().max() == 127
    for got, wanted in zip(part, whole, strict=True):
        assert_same(got, wanted[1:])
