"""freeze(model, calibration=...): what is captured, what it computes, and what is refused."""

import contextlib
import copy
import pickle
from collections import Counter, OrderedDict
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from support.images import Block, ResidualNet, channels_last, with_trained_norms
from support.references import assert_same, relative_error

pytestmark = pytest.mark.filterwarnings("ignore:only .* parameters are in int8 layers")


@pytest.fixture(autouse=True)
def _serving():
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def images(count=8, channels=3, side=32, device="cpu"):
    return torch.randn(count, channels, side, side, device=device)


def calibrated(ao, model, channels=3, device="cpu", **options):
    """Returns the float model too. Every convolution is included, or chance could leave one out."""
    original = with_trained_norms(model).to(device)
    batches = (images(channels=channels, device=device) for _ in range(3))
    options.setdefault("include", nn.Conv2d)
    return ao.freeze(copy.deepcopy(original), calibration=batches, **options), original


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts, self.integers = Counter(), []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        self.counts[operator.name().partition("::")[2]] += 1
        if "archfit_ops" in operator.name():
            results = result if isinstance(result, tuple) else [result]
            self.integers += [t.cpu() for t in results if t.dtype == torch.int8]
        return result


def operators_of(model, x):
    with Operators() as operators:
        model(x)
    return operators


def test_images_stay_int8_from_the_first_convolution_to_the_last(ao, device):
    model, original = calibrated(ao, ResidualNet(), device=device)
    for x in (images(device=device), images(1, side=47, device=device)):
        assert relative_error(model(x), original(x)) < 0.03
    assert model(x[:0]).shape == (0, 10)
    counts = operators_of(model, x).counts
    assert [counts[name] for name in ("static_conv2d", "conv2d", "max_pool")] == [7, 1, 1]
    assert counts["finish_image"] == 2  # the image, and what the average pooling reads
    assert not [name for name in counts if any(w in name for w in ("batch_norm", "relu", "add_"))]
    assert counts["add.Tensor"] == 1  # which carries an input's NaN to the logits
    report = ao.conversion_report(model)
    assert len(report.static) == 8 and not report.uncaptured
    assert "in float around them: 1 AdaptiveAvgPool2d, 1 Linear" in repr(report)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_cpu_gets_the_same_integers_as_do_graph_replays(ao, dtype):
    model, x = calibrated(ao, ResidualNet())[0].to(dtype), images(5).to(dtype)
    on_cpu = operators_of(model, x).integers
    model, x = model.cuda(), x.cuda()
    on_gpu = operators_of(model, x).integers
    assert len(on_cpu) == 10 and all(a.equal(b) for a, b in zip(on_cpu, on_gpu, strict=True))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = model(x)
    x.normal_()
    graph.replay()
    assert_same(replayed, model(x))


class Convs(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Conv2d(8, 8, 3, padding=1), nn.Conv2d(8, 8, 3, padding=1)
        self.wide, self.bn = nn.Conv2d(16, 8, 1), nn.BatchNorm2d(8, affine=False)
        self.depthwise = nn.Conv2d(8, 8, 3, padding=1, groups=8)
        self.mirrored = nn.Conv2d(8, 8, 2, padding="same", padding_mode="reflect")
        self.offset, self.relu = nn.Parameter(torch.randn(8, 1, 1)), nn.ReLU(inplace=True)


class Branches(Convs):
    def forward(self, x):
        both = torch.cat([self.a(x).relu(), functional.max_pool2d(self.b(x), 3, 1, 1)], dim=1)
        return self.wide(functional.max_pool2d(both, 3, stride=2, ceil_mode=True))


class Inverted(Convs):
    def forward(self, x):
        y = functional.relu6(self.bn(self.depthwise(functional.relu6(self.a(x * 8)))))
        return x + self.mirrored(y)


class PreActivation(Convs):
    def forward(self, x):
        x = x + self.a(self.relu(self.bn(x)))
        return {"features": x, "pooled": [self.b(x).mean((2, 3))]}


class Broadcasts(Convs):
    def forward(self, x):
        y = self.a(x) + self.offset
        return self.depthwise(self.b(y) + y.mean((2, 3), keepdim=True)) + self.offset


class Overwrites(Convs):
    def forward(self, x):
        y = self.a(x)
        before = self.b(y)
        self.relu(y)
        return before + self.b(y)


class Views(Convs):
    def forward(self, x):
        y = self.a(x)
        return self.b(y.view(y.size(0), 8, 16, -1)).view(x.shape[0], -1)


class Named(Convs):
    def forward(self, x):
        y = self.a(x)
        return OrderedDict(first=y, second=self.wide(torch.cat([y, x > 0], 1)))


class BroadcastsLater(Convs):
    """Nothing broadcasts at the calibration's size."""

    def forward(self, x):
        y = self.a(functional.avg_pool2d(x, 32)) + x.mean((2, 3), keepdim=True)
        return self.wide(torch.cat([y, y], 1))


def tensors(output):
    return torch.utils._pytree.tree_leaves(output)


@pytest.mark.parametrize(
    ("cls", "convs", "int8_outputs"),
    [
        (Branches, 3, 2),
        (Inverted, 2, 0),
        (PreActivation, 2, 0),
        (Broadcasts, 2, 0),
        (Overwrites, 2, 1),
        (Views, 2, 0),
        (Named, 2, 0),
    ],
)
def test_other_architectures(ao, device, cls, convs, int8_outputs):
    model, original = calibrated(ao, cls(), 8, device)
    x = images(3, 8, device=device)
    for actual, expected in zip(tensors(model(x)), tensors(original(x)), strict=True):
        assert relative_error(actual, expected) < 0.04
        assert actual.stride() == expected.stride()
    assert len(ao.conversion_report(model).static) == convs
    counts = operators_of(model, x).counts
    assert (counts["static_conv2d"], counts["quantize_conv2d"]) == (int8_outputs, 0)


def test_an_addition_that_broadcasts_only_at_other_sizes(ao):
    model, original = calibrated(ao, BroadcastsLater(), 8)
    x = images(3, 8, side=64)
    assert "static_residual_scale" in model.a._buffers
    assert relative_error(model(x), original(x)) < 0.04


class Pyramid(Convs):
    def forward(self, x):
        return self.a(self.b(x) * 100), self.a(x)


def test_a_convolution_for_inputs_of_different_ranges_keeps_dynamic_scales(ao):
    (model, original), x = calibrated(ao, Pyramid(), 8), images(3, 8)
    assert relative_error(model(x)[1], original(x)[1]) < 0.03
    assert "differ too much in range" in ao.conversion_report(model).uncaptured["a"]


class Reaching(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.head = nn.Conv2d(3, 8, 3), nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))

    def forward(self, x):
        return self.head[0](self.head(self.conv(x).mean((2, 3))))


def test_a_parent_that_calls_its_grandchild(ao):
    (model, original), x = calibrated(ao, Reaching()), images()
    assert ao.conversion_report(model).static == {"conv"}
    assert relative_error(model(x), original(x)) < 0.03


def test_the_usual_layout_casts_and_autocast(ao, device):
    model, original = calibrated(ao, Block(8, 16), 8, device)
    x = images(3, 8, device=device)
    assert model(channels_last(x)).stride() == original(channels_last(x)).stride()
    with torch.autocast(device, torch.bfloat16):
        assert model(x).dtype == torch.bfloat16
    scale = model.conv1.static_scale.clone()
    y = model.to(torch.float16, memory_format=torch.channels_last)(x.half())
    assert y.dtype == torch.float16 and y.is_contiguous(memory_format=torch.channels_last)
    assert relative_error(y, original(x)) < 0.03
    assert_same(model.conv1.static_scale, scale)


class Wrapper(nn.Module):
    def __init__(self):
        super().__init__()
        self.block, self.conv = Block(8, 8), nn.Conv2d(8, 8, 1)


class Branching(Wrapper):
    def forward(self, x):
        return self.conv(self.block(x)) if x.sum() < 1e9 else x


class Remembering(Wrapper):
    def forward(self, x):
        self.last = self.block(x)
        return self.conv(self.last)


class Noisy(Wrapper):
    def forward(self, x):
        return self.conv(self.block(x)) + torch.rand(1) * 1e-6


class Aliasing(Wrapper):
    def forward(self, x):
        y = self.block(x)
        y[:, :4].mul_(2)
        return self.conv(y)


class Scoring(Wrapper):
    def forward(self, x):
        y = self.conv(self.block(x))
        scores = y[:, 1:]
        scores *= 1.001
        return y


class Choosy(Wrapper):
    class_of = type  # under another name, only a comparison of the results finds it

    def forward(self, x):
        return self.conv(self.block(x)) * (2 if self.class_of(x) is torch.Tensor else 1)


class AsksForTypes(Wrapper):
    def forward(self, x):
        is_large = isinstance(x, torch.Tensor) and x.shape[-1] > 40
        return self.conv(self.block(x)) * (0.5 if is_large else 1)


class CatchesErrors(Wrapper):
    def forward(self, x):
        gain = 1
        with contextlib.suppress(Exception):
            gain = 0.5 if int(x.shape[-1]) > 40 else 1
        return self.conv(self.block(x)) * gain


class ChecksItsDtype(Wrapper):
    def forward(self, x):
        return self.conv(self.block(x)) * (2 if x.dtype is torch.float16 else 1)


class Collecting(Wrapper):
    def __init__(self):
        super().__init__()
        self.features = []

    def forward(self, x):
        self.features.append(y := self.block(x))
        return self.conv(y)


@pytest.mark.parametrize(
    ("cls", "reason"),
    [
        (Branching, "control flow"),
        (Remembering, "changes the module"),
        (Noisy, "neither a parameter nor a buffer"),
        (Aliasing, "reads by another name"),
        (Scoring, "reads by another name"),
        (Choosy, "different results"),
        (AsksForTypes, "asks for the type"),
        (CatchesErrors, "control flow"),
        (ChecksItsDtype, "may depend on a tensor's dtype"),
        (Collecting, "keeps a tensor"),
    ],
)
def test_what_cannot_be_captured_runs_as_before_and_is_reported(ao, cls, reason):
    model, original = calibrated(ao, nn.Sequential(nn.Conv2d(3, 8, 3), cls(), nn.Conv2d(8, 8, 3)))
    for x in (images(), images(2, side=48)):
        assert relative_error(model(x), original(x)) < 0.04
    report = ao.conversion_report(model)
    assert reason in report.uncaptured["1"] and reason in repr(report)
    assert report.static >= {"1.block.conv1", "1.block.conv2"} and "1.conv" not in report.static
    kept = [getattr(model[1], "last", x), *getattr(model[1], "features", [])]
    assert all(type(value) is torch.Tensor for value in kept)


def with_fragile_layer():
    """One channel is so large that, with it, the others round to nothing. The next ignores it."""
    convs = [nn.Conv2d(8, 8, 3, padding=1) for _ in range(5)]
    convs[1].bias[0], convs[2].weight[:, 0] = 100, 0
    return nn.Sequential(*convs)


def test_fragile_layers_stay_in_float(ao):
    model, original = calibrated(ao, with_fragile_layer(), 8, include=())
    forced, x = calibrated(ao, original, 8, include="2")[0], images(channels=8)
    assert ao.sensitivity(original, [x]).fragile == ["2"]
    assert ao.conversion_report(model).left == {"2": "calibration found it fragile"}
    assert relative_error(model(x), original(x)) < 0.03 < relative_error(forced(x), original(x))
    before = model(x)
    assert_same(ao.freeze(model)(x), before)


def test_hooks_gradients_and_edits_get_the_plain_frozen_model(ao):
    model, original = calibrated(ao, ResidualNet())
    plain, x = ao.freeze(original, include=nn.Conv2d), images()
    static = model(x)
    assert not static.equal(plain(x))
    with model.blocks[0].bn1.register_forward_hook(lambda *call: None):
        assert_same(model(x), plain(x))
        assert "blocks.0.bn1 is in training mode, has a hook" in repr(ao.conversion_report(model))
    with torch.enable_grad():
        assert model(x).requires_grad
        assert_same(model.requires_grad_(False)(x), static)
    model.blocks[2].bn2.weight.mul_(1.5), plain.blocks[2].bn2.weight.mul_(1.5)
    assert relative_error(model(x), plain(x)) < 0.03 < relative_error(static, plain(x))
    model.stem[3].stride = plain.stem[3].stride = 1
    assert_same(model(x), plain(x))
    model.stem[3].stride = plain.stem[3].stride = 2
    model.blocks[0] = plain.blocks[0] = nn.Identity()
    assert_same(model(x), plain(x))


class Adjustable(Convs):
    temperature = 1

    def __init__(self):
        super().__init__()
        self._gain, self.act = 1, torch.relu

    def forward(self, x):
        return self.act(self.a(x)) * self._gain / self.temperature


@pytest.mark.parametrize(("name", "value"), [("temperature", 4), ("_gain", 4), ("act", torch.tanh)])
def test_a_changed_setting_takes_effect(ao, name, value):
    (model, original), x = calibrated(ao, Adjustable(), 8), images(3, 8)
    model.note = "an attribute that forward cannot have read"
    assert ao.conversion_report(model).static == {"a"}
    setattr(model, name, value), setattr(original, name, value)
    assert relative_error(model(x), original(x)) < 0.03


def test_compiles_to_one_graph_and_exports(ao, device):
    model = calibrated(ao, ResidualNet(), device=device)[0]
    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(model, fullgraph=True, backend=backend)
    for count in (2, 5):
        x = images(count, device=device)
        torch.testing.assert_close(compiled(x), model(x))
    assert_same(torch.export.export(model, (x,), strict=False).module()(x), model(x))


def test_copies_and_pickles(ao):
    model, x = calibrated(ao, ResidualNet())[0], images()
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_same(twin(x), model(x))


def test_copying_does_not_disturb_other_threads(ao):
    model, x = calibrated(ao, ResidualNet())[0], images(1)
    expected = model(x)
    serve = [model, lambda x: copy.deepcopy(model)(x)] * 6
    with ThreadPoolExecutor(4) as pool:
        for y in pool.map(torch.no_grad()(lambda run: run(x)), serve):
            assert_same(y, expected)


@pytest.mark.parametrize("make", [ResidualNet, with_fragile_layer])
def test_loads_into_any_frozen_model(ao, make):
    channels = 3 if make is ResidualNet else 8
    model, original = calibrated(ao, make(), channels, include=())
    forced, x = calibrated(ao, original, channels)[0], images(channels=channels)
    with torch.device("meta"):
        empty = ao.freeze(make().eval())
    empty.load_state_dict(model.state_dict(), assign=True)
    assert_same(empty(x), model(x))
    holder = nn.Sequential(ao.freeze(make().eval()))
    for saved in (model, forced):
        holder.load_state_dict(dict(nn.Sequential(saved).state_dict()))
        assert_same(holder(x), saved(x))


def test_fragile_layers_load_where_nothing_was_captured(ao):
    class Untraceable(nn.Sequential):
        def forward(self, x):
            return super().forward(x) if x.any() else x

    model = calibrated(ao, Untraceable(*with_fragile_layer()), 8, include=())[0]
    other, x = ao.freeze(Untraceable(*with_fragile_layer())), images(channels=8)
    other.load_state_dict(model.state_dict())
    assert not ao.conversion_report(model).static and type(other[2]) is nn.Conv2d
    assert_same(other(x), model(x))


def test_a_state_dict_that_does_not_fit_changes_nothing(ao):
    model, original = calibrated(ao, ResidualNet())
    x, other = images(), calibrated(ao, ResidualNet())[0].state_dict()
    before = model(x)
    for saved, message in (
        (ao.freeze(original).state_dict(), "saved without calibration"),
        (other | {"static_graph": torch.tensor(2)}, "upgrade archfit-ops"),
        (other | {"stem.0.static_scale": torch.tensor(0.0)}, "one positive number"),
    ):
        with pytest.raises(RuntimeError, match=message):
            model.load_state_dict(saved, strict=False)
        assert_same(model(x), before)


def one_bad_value(value):
    batch = images()
    batch[1, 0, 5, 5] = value
    return batch


@pytest.mark.parametrize(
    ("batches", "error", "message"),
    [
        (list, ValueError, "no batches"),
        (lambda: iter([images(0)]), ValueError, "no batches"),
        (images, TypeError, r"pass \[batch\]"),
        (lambda: [images(), one_bad_value(torch.nan)], ValueError, "batch 1 has NaN"),
        (lambda: [one_bad_value(torch.inf)], ValueError, "batch 0 has NaN or infinite"),
        (lambda: [images(), one_bad_value(3.4e38)], ValueError, "gets NaN or infinite"),
        (lambda: [images(), images(channels=4)], RuntimeError, "channels"),
    ],
)
def test_bad_calibration_leaves_the_model_as_it_was(ao, batches, error, message):
    model = ResidualNet().train()

    def state():
        modules = [(type(m), m.training, sorted(vars(m))) for m in model.modules()]
        return modules, pickle.dumps({k: v.tolist() for k, v in model.state_dict().items()})

    before = state()
    with pytest.raises(error, match=message):
        ao.freeze(model, calibration=batches())
    assert state() == before
    assert not any(module._forward_pre_hooks for module in model.modules())


def test_models_that_cannot_be_calibrated(ao):
    with pytest.raises(ValueError, match="only to convolutions"):
        ao.freeze(nn.Linear(8, 8), calibration=[torch.randn(2, 8)])
    with pytest.raises(ValueError, match="on 'meta'"):
        ao.freeze(ResidualNet().to("meta"), calibration=[images()])


def test_calibrating_again_and_in_inference_mode(ao):
    model, original = calibrated(ao, ResidualNet())
    x = images() * 10
    assert relative_error(model(x), original(x)) > 0.2
    with torch.inference_mode():
        ao.freeze(model.train(), calibration=[images() * 10, (images() * 10,)])
        assert not model.training and relative_error(model(x), original(x)) < 0.03
