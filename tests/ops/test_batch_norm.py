"""BatchNorm in training, and what a converted network fuses around it."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from support.images import Block, ResidualNet, channels_last
from support.references import FLOATS, assert_same, relative_error


@pytest.fixture
def ops(ao):
    return torch.ops.archfit_ops


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("rectify", [False, True])
@pytest.mark.parametrize("shape", [(7, 8, 1, 1), (3, 40, 21, 30), (70, 264, 2, 3)])
def test_the_operators_match_torch(ao, ops, device, shape, rectify, dtype):
    spread = torch.logspace(-1, 1, shape[1], device=device)[:, None, None]
    x = channels_last((torch.randn(shape, device=device) + 3) * spread).to(dtype)
    weight, bias, mean, variance = torch.randn(4, shape[1], device=device).unbind()
    exact = [t.double().requires_grad_() for t in (x, weight, bias)]
    statistics = mean.double(), variance.double()
    expected = functional.batch_norm(exact[0], *statistics, *exact[1:], True, 0.25, 1e-5)

    y, normalized, saved, mask, q, scale = ops.batch_norm(
        x, weight, bias, mean, variance, 0.25, 1e-5, rectify, True
    )
    close = {"rtol": 4 * torch.finfo(dtype).eps, "atol": 1e-4, "check_dtype": False}
    torch.testing.assert_close(y, expected.relu() if rectify else expected, **close)
    torch.testing.assert_close((mean, variance), tuple(s.float() for s in statistics))
    separate = ao.quantize_int8(y.flatten(1), "row")
    assert q.flatten(1).equal(separate[0]) and scale.equal(separate[1])
    assert normalized.abs().amax((0, 2, 3)).eq(127).all()
    if rectify:
        assert mask.equal(ops.relu(y.permute(0, 2, 3, 1))[1])

    grad = torch.randn_like(y)
    wanted = torch.autograd.grad(expected, exact, (grad * (y > 0) if rectify else grad).double())
    kept = normalized, saved, mask if rectify else None
    actual = ops.batch_norm_gradients(grad, *kept, torch.float32, True)
    twins = ao._reference.batch_norm_gradients(grad, *kept, torch.float32, True)
    for gradient, right, twin in zip(actual, wanted, twins, strict=True):
        assert relative_error(gradient, right) < 0.02
        assert relative_error(gradient, twin) < max(torch.finfo(gradient.dtype).eps, 1e-5)
    without_input = ops.batch_norm_gradients(grad, *kept, torch.float32, False)
    assert without_input[0].numel() == 0 and without_input[1].equal(actual[1])


def test_constant_far_off_and_nan_channels(ops, device):
    x = channels_last(torch.randn(4, 8, 9, 9, device=device))
    x[:, 0], x[1, 2, 3, 3] = 5.0, torch.nan
    x[:, 1] += 1000
    y, *_, scale = ops.batch_norm(x, None, None, None, None, 0.0, 1e-5, True, True)
    expected = functional.batch_norm(x.double(), None, None, training=True).relu().float()
    torch.testing.assert_close(y, expected, atol=1e-3, rtol=0, equal_nan=True)
    assert scale.isnan().all()


def test_bad_arguments(ops, device):
    x, vector = torch.randn(2, 8, 3, 3, device=device), torch.ones(8, device=device)
    for arguments, message in (
        ((x[:, :4], None, None), "multiple of 8"),
        ((x[:1, :, :1, :1], None, None), "more than one value"),
        ((x, vector, None), "come together"),
        ((x, vector, vector[:4]), "bias must have shape"),
    ):
        with pytest.raises(ValueError, match=message):
            ops.batch_norm(*arguments, None, None, 0.1, 1e-5, False, False)


class Calls(TorchDispatchMode):
    """What each of our operators was asked to do."""

    def __init__(self):
        super().__init__()
        self.fused, self.quantized, self.relus = [], 0, 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name = operator.name()
        if name == "archfit_ops::batch_norm":
            self.fused.append(args[-2:])
        self.quantized += name == "archfit_ops::quantize_conv2d" and args[1] is None
        self.relus += name in ("archfit_ops::relu", "archfit_ops::relu_in_place")
        return operator(*args, **kwargs or {})


def converted(ao, model, device="cpu"):
    return ao.convert(model.to(device, memory_format=torch.channels_last), include=nn.Conv2d)


def step(model, x, run=None):
    x = x.clone().requires_grad_()
    model.zero_grad()
    y = (run or model)(x * 1)
    y.square().sum().backward()
    return [y, x.grad, *(p.grad for p in model.parameters())]


def assert_trains_as_unfused(ao, model, x, run=None):
    plain = copy.deepcopy(model)
    ao.fusion.eager.modules.unfuse(plain, "for comparison")
    with torch.backends.cudnn.flags(enabled=False):  # whose backward kernels crash racecheck
        for actual, expected in zip(step(model, x, run), step(plain, x), strict=True):
            assert relative_error(actual, expected) < (0.02 if x.is_cuda else 1e-6)


def test_batch_norm_does_the_relu_and_the_quantizing(ao, device):
    model = converted(ao, ResidualNet(), device)
    x = channels_last(torch.randn(4, 3, 32, 32, device=device))
    for each in (model, pickle.loads(pickle.dumps(model))):
        with Calls() as calls:
            each(x)
        # The stem's has a pooling after its ReLU. A block's second, and its shortcut's, have a sum.
        assert sorted(calls.fused) == [(False, False)] * 4 + [(True, False)] + [(True, True)] * 3
        assert (calls.relus, calls.quantized) == (3, 8 - 3)
    assert_trains_as_unfused(ao, model, x)
    assert_trains_as_unfused(ao, model, x, lambda x: checkpoint(model, x, use_reentrant=False))


class Stage(nn.Module):
    def __init__(self):
        super().__init__()
        self.bn, self.relu, self.conv = nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 3, padding=1)


class Nested(Stage):
    def forward(self, x):
        return x + self.conv(self.relu(self.bn(x)))


class KeepsTheNorm(Stage):
    def forward(self, x):
        x = self.bn(x)
        y = self.relu(x)
        return self.conv(y) + x


class NormsTwice(Stage):
    def forward(self, x):
        return self.conv(self.relu(self.bn(x))) + self.bn(x)


class SometimesRectifies(Stage):
    def forward(self, x):
        x = self.bn(x)
        if len(x) > 100:
            x = self.relu(x)
        return self.conv(x)


class FindsTheNorm(Stage):
    def forward(self, x):
        return self.conv(self.relu(self.bn(x))) + next(self.children())(x)


class SharesTheNorm(Stage):
    def __init__(self):
        super().__init__()
        self.again = nn.Sequential(self.bn)

    def forward(self, x):
        return self.conv(self.relu(self.bn(x))) + self.again(x)


class WritesBeforeTheConv(Stage):
    def forward(self, x):
        x = self.relu(self.bn(x))
        x.data.mul_(3)
        return self.conv(x)


@pytest.mark.parametrize(
    ("cls", "fused"),
    [
        (Nested, (True, True)),
        (WritesBeforeTheConv, (True, False)),
        *((cls, (False, False)) for cls in (KeepsTheNorm, NormsTwice, SometimesRectifies)),
        *((cls, (False, False)) for cls in (FindsTheNorm, SharesTheNorm)),
    ],
)
def test_fuses_only_where_nothing_else_sees_the_values(ao, cls, fused):
    model, x = converted(ao, cls()), channels_last(torch.randn(4, 8, 6, 6))
    with Calls() as calls:
        model(x)
    assert set(calls.fused) == {fused}
    assert_trains_as_unfused(ao, model, x)


def test_hooks_and_edits_see_the_norms_own_result(ao):
    model = converted(ao, nn.Sequential(nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 3)))
    x, seen = channels_last(torch.randn(4, 8, 6, 6)), []
    with model[0].register_forward_hook(lambda *call: seen.append(call[2])):
        model(x)
    assert seen[0].min() < 0 and model[:1](x).min() < 0
    model[1] = nn.Tanh()
    assert_same(model(x), model[2](model[0](x).tanh()))


def test_two_convolutions_keep_one_copy_of_their_input(ao, device):
    block, kept = converted(ao, Block(8, 16, stride=2), device), []
    x = channels_last(torch.randn(4, 8, 12, 12, device=device, requires_grad=True)) * 1
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        block(x)
    copies = [t.data_ptr() for t in kept if t.dtype == torch.int8 and t.shape == x.shape]
    assert len(copies) == 2 and copies[0] == copies[1]

    first, second = block.conv1, copy.deepcopy(block.conv1)
    total = first(x).sum() + second(x.mul_(2)).sum()
    gradients = torch.autograd.grad(total, [first.weight, second.weight])
    assert relative_error(gradients[1], 2 * gradients[0]) < 1e-3


@pytest.mark.skipif(torch.__version__ < "2.11", reason="its compiled autograd is entered otherwise")
def test_an_in_place_relu_is_seen_by_autograd_and_its_compiler(ao):
    relu, x = ao.convert(nn.ReLU(inplace=True)), torch.randn(5, 9, requires_grad=True)
    y = x * 1
    squared = y.square()
    relu(y)  # whose result is not used
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        y.sum().backward(retain_graph=True)
    assert_same(x.grad, (x > 0).float())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        squared.sum().backward()
