"""Each fused operator against the separate steps that it stands for."""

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
ROWS = [(3, 32), (70, 128), (9, 352), (37, 768), (5, 1120), (3, 4096), (2, 32768)]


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
        (lambda o, x: o.norm(x, None, x[0], None, 0.1, "batch"), ValueError, "or rms_offset, not"),
        (lambda o, x: o.activation_quantize(x, None, "elu", True), ValueError, "or silu, not elu"),
        (lambda o, x: o.quantize_columns(x[0], None), ValueError, "must be a matrix"),
        (lambda o, x: o.quantize_columns(x, x[:, 0].float()), TypeError, "x must be int8"),
    ],
)
def test_bad_arguments(ops, device, call, error, message):
    with pytest.raises(error, match=message):
        call(ops, torch.ones(4, 32, device=device, dtype=torch.float16))
