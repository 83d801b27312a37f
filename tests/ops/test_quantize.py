import pytest
import torch

from support import references
from support.references import FLOATS, assert_same

SHAPES = [
    (1,),
    (7,),
    (3, 5),
    (130, 64),
    (2, 3, 1000),
    (5, 4099),
    (3, 32768),
    (2, 40000),
    (1, 300007),
]


@pytest.mark.parametrize("per", ["tensor", "row"])
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("shape", SHAPES)
def test_matches_the_formula(ao, device, shape, dtype, per):
    x = (torch.randn(shape, device=device) * 3).to(dtype)
    q, scale = ao.quantize_int8(x, per)
    expected_q, expected_scale = references.quantize(x, per)
    assert_same(q, expected_q)
    assert_same(scale, expected_scale)
    restored = expected_q.float() * (
        expected_scale.unsqueeze(-1) if per == "row" else expected_scale
    )
    assert_same(ao.dequantize_int8(q, scale, dtype), restored.to(dtype))


def test_halves_round_to_even(ao, device):
    q, scale = ao.quantize_int8(torch.tensor([127, 0.5, 1.5, 2.5, -0.5, -1.5, -127], device=device))
    assert q.tolist() == [127, 0, 2, 2, 0, -2, -127]
    assert scale.item() == 1


@pytest.mark.parametrize("columns", [4, 50000])
def test_special_rows_keep_to_themselves(ao, device, columns):
    x = torch.zeros(7, columns, device=device)
    x[:, -1] = torch.tensor([0, 2.0**-121, 2.0**-120, torch.inf, torch.nan, -3e38, 2])
    x[3:5, 0] = 1
    q, scale = ao.quantize_int8(x, "row")
    assert q[:, -1].tolist() == [0, 0, 127, 0, 0, -127, 127]
    assert not q[:, :-1].any()
    expected = torch.tensor([0, 0, 2.0**-120, torch.nan, torch.nan, 3e38, 2]) / torch.tensor(
        [127.0] * 7
    )
    assert_same(scale, expected)
    assert ao.dequantize_int8(q, scale)[3:5].isnan().all()


@pytest.mark.parametrize("per", ["tensor", "row"])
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
def test_views(ao, device, view, per):
    x = view(torch.randn(48, 64, device=device).half())
    for actual, expected in zip(ao.quantize_int8(x, per), references.quantize(x, per), strict=True):
        assert_same(actual, expected)
    q = view(references.random_int8(48, 64, device=device))
    assert_same(ao.dequantize_int8(q, torch.tensor(0.5, device=device)), q * 0.5)


def test_channels_last_is_kept(ao, device):
    x = torch.randn(2, 8, 3, 5, device=device).contiguous(memory_format=torch.channels_last)
    q, scale = ao.quantize_int8(x)
    assert q.stride() == x.stride() == ao.dequantize_int8(q, scale).stride()
    assert_same(q, references.quantize(x, "tensor")[0])


@pytest.mark.parametrize("shape", [(0,), (0, 8), (3, 0)])
def test_empty(ao, device, shape):
    for per, scale_shape in (("tensor", ()), ("row", shape[:-1])):
        q, scale = ao.quantize_int8(torch.empty(shape, device=device), per)
        assert_same(scale, torch.zeros(scale_shape))
        assert ao.dequantize_int8(q, scale).shape == shape


def test_bad_arguments(ao, device):
    x = torch.ones(2, 4, device=device)
    q, scale = ao.quantize_int8(x, "row")
    with pytest.raises(ValueError, match="'tensor' or 'row', not 'column'"):
        ao.quantize_int8(x, "column")
    with pytest.raises(TypeError, match="float32, float16 or bfloat16"):
        ao.quantize_int8(x.double())
    with pytest.raises(ValueError, match="needs a dimension"):
        ao.quantize_int8(x[0, 0], "row")
    with pytest.raises(TypeError, match="q must be int8"):
        ao.dequantize_int8(x, scale)
    with pytest.raises(ValueError, match=r"shape \[\] or \[2\], not \[4\]"):
        ao.dequantize_int8(q, x[0])
