import pytest
import torch

from support import references
from support.references import FLOATS, assert_same, relative_error

# Each of the kernel's chunk sizes: with a short last block, with rows that share a warp, with a
# block to a row, with more rows than blocks, and with rows too long for the registers.
SHAPES = [
    (1,),
    (300, 3),
    (300, 32),
    (300, 40),
    (300, 63),
    (300, 96),
    (2, 70, 576),
    (37, 1000),
    (300, 48),
    (37, 4304),
    (120001, 32),
    (3001, 130),
    (5, 4096),
    (5, 4099),
    (530, 16416),
    (2, 9001),
    (2, 33008),
    (2, 70016),
]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("shape", SHAPES)
def test_gives_the_bits_of_the_formula(ao, device, shape, dtype):
    x = (torch.randn(shape, device=device) * 3).to(dtype)
    q, scale = ao.quantize_int8(x, "row", rotate=True)
    expected_q, expected_scale = references.quantize(references.rotate(x), "row")
    assert_same(q, expected_q)
    assert_same(scale, expected_scale)
    restored = ao.dequantize_int8(q, scale, dtype, rotate=True)
    assert_same(restored, ao._reference.dequantize_rotated(q.cpu(), scale.cpu(), dtype))
    assert relative_error(restored, x) < 0.015


@pytest.mark.parametrize("columns", [1, 5, 64, 127, 200])
def test_it_is_an_orthogonal_hadamard_matrix(ao, columns):
    matrix, identity = references.rotation_matrix(columns), torch.eye(columns)
    torch.testing.assert_close(matrix @ matrix.T, identity.double())
    torch.testing.assert_close(ao._reference.rotate(identity), matrix.float())
    torch.testing.assert_close(ao._reference.unrotate(identity), matrix.T.float())


def product_error(ao, x, weight, rotate):
    operands = [part for t in (x, weight) for part in ao.quantize_int8(t, "row", rotate=rotate)]
    return relative_error(ao.int8_linear(*operands, None, torch.float32), x @ weight.T)


def test_it_helps_with_outliers_and_does_no_harm_with_an_offset(ao, device):
    x, weight = torch.randn(64, 512, device=device), torch.randn(96, 512, device=device)
    offset = x + 10
    assert product_error(ao, offset, weight, True) < 1.1 * product_error(ao, offset, weight, False)
    x[:, 7] *= 100
    weight[:, 7] /= 100
    assert product_error(ao, x, weight, True) < 0.5 * product_error(ao, x, weight, False)


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.T,
        lambda x: x[:, ::2],
        lambda x: x.flatten()[1:-63].view(-1, 64),
        lambda x: x[:1].expand(9, -1),
    ],
    ids=["transposed", "strided", "misaligned", "broadcast"],
)
def test_views(ao, device, view):
    x = view(torch.randn(48, 64, device=device).half())
    expected = references.quantize(references.rotate(x), "row")
    for actual, wanted in zip(ao.quantize_int8(x, "row", rotate=True), expected, strict=True):
        assert_same(actual, wanted)
    q, half = view(references.random_int8(48, 64, device=device)), torch.tensor(0.5, device=device)
    assert_same(ao.dequantize_int8(q, half, rotate=True), ao._reference.unrotate(q.cpu() * 0.5))


@pytest.mark.parametrize("columns", [7, 80, 128])
def test_special_rows_keep_to_themselves(ao, device, columns):
    x = torch.zeros(6, columns, device=device)
    x[:, -1] = torch.tensor([0, 2.0**-125, torch.inf, torch.nan, -3e38, 2])
    q, scale = ao.quantize_int8(x, "row", rotate=True)
    assert q.abs().amax(1).tolist() == [0, 0, 0, 0, 127, 127]
    assert scale.isnan().tolist() == [False, False, True, True, False, False]
    assert scale[:2].tolist() == [0, 0]


@pytest.mark.parametrize("shape", [(0,), (0, 8), (3, 0)])
def test_empty(ao, device, shape):
    q, scale = ao.quantize_int8(torch.empty(shape, device=device), "row", rotate=True)
    assert_same(scale, torch.zeros(shape[:-1]))
    assert ao.dequantize_int8(q, scale, rotate=True).shape == shape


def test_bad_arguments(ao, device):
    x = torch.ones(2, 4, device=device)
    with pytest.raises(ValueError, match="add per='row'"):
        ao.quantize_int8(x, rotate=True)
    with pytest.raises(ValueError, match="needs a dimension"):
        ao.quantize_int8(x[0, 0], "row", rotate=True)
    with pytest.raises(ValueError, match="needs a dimension"):
        ao.dequantize_int8(x[0, 0].char(), x[0, 0], rotate=True)
    with pytest.raises(ValueError, match=r"shape \[\] or \[2\], not \[4\]"):
        ao.dequantize_int8(x.char(), x[0], rotate=True)
