"""The rendered backward source, against autograd."""

import pytest
import torch
from torch.nn import functional

pytestmark = pytest.mark.usefixtures("ao")
ops = torch.ops.archfit_ops


def leaves(device, *shapes):
    return [torch.randn(s, device=device, dtype=torch.float64, requires_grad=True) for s in shapes]


def compare(y, inputs, backward):
    """With each gradient wanted alone, and all together."""
    grad = torch.randn_like(y)
    expected = torch.autograd.grad(y, inputs, grad)
    count = len(inputs)
    for wanted in [[True] * count, *([i == j for j in range(count)] for i in range(count))]:
        with torch.no_grad():
            actual = backward(grad, wanted)
        for got, want, reference in zip(actual, wanted, expected, strict=True):
            torch.testing.assert_close(got, reference if want else reference.new_empty(0))


def test_conv2d(device):
    x, weight, bias = inputs = leaves(device, (2, 3, 11, 9), (4, 3, 3, 2), (4,))
    geometry = (2, 1), (1, 3), (1, 2)  # all different, so that a swap cannot pass
    y = functional.conv2d(x, weight, bias, *geometry)
    compare(y, inputs, lambda grad, wanted: ops.conv2d_backward(grad, x, weight, *geometry, wanted))


def test_layer_norm(device):
    x, weight, bias = inputs = leaves(device, (3, 4, 6), (4, 6), (4, 6))
    y, mean, rstd = torch.native_layer_norm(x, (4, 6), weight, bias, 1e-5)
    saved = x, (4, 6), mean, rstd, weight, bias
    compare(y, inputs, lambda grad, wanted: ops.layer_norm_backward(grad, *saved, wanted))


def test_batch_norm(device):
    x, weight, bias = inputs = leaves(device, (3, 4, 5, 2), (4,), (4,))
    y, mean, rstd = torch.native_batch_norm(x, weight, bias, None, None, True, 0.1, 1e-5)
    saved = x, mean, rstd, weight, 1e-5
    compare(y, inputs, lambda grad, wanted: ops.batch_norm_backward(grad, *saved, wanted))


def test_rms_norm(device):
    x, weight = inputs = leaves(device, (3, 4, 6), (4, 6))
    rstd = (x.square().mean((1, 2)) + 1e-5).rsqrt()
    y, saved = x * rstd[:, None, None] * weight, (x, (4, 6), rstd, weight)
    compare(y, inputs, lambda grad, wanted: ops.rms_norm_backward(grad, *saved, wanted))


def test_a_gradient_for_an_absent_weight_is_refused(device):
    x = torch.randn(2, 4, device=device)
    with pytest.raises(ValueError, match="was not given"):
        ops.rms_norm_backward(x, x, (4,), x[:, 0], None, [True, True])


@pytest.mark.parametrize("size", [0, 1, 8, 1003])
@pytest.mark.parametrize("offset", [0, 1])
def test_relu_keeps_one_bit(device, size, offset):
    x = torch.randn(size + offset, device=device).bfloat16()[offset:]
    x[2:5] = torch.tensor([0, torch.nan, -torch.inf])[: len(x[2:5])]
    y, mask = ops.relu(x)
    assert mask.nbytes == (size + 7) // 8
    torch.testing.assert_close(y, x.relu(), rtol=0, atol=0, equal_nan=True)
    grad = torch.randn_like(x)
    assert ops.relu_backward(grad, mask).equal(torch.ops.aten.threshold_backward(grad, x, 0))
