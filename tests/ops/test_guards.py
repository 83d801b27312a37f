"""A calibrated model computes what its forward would now, and compiled code is never stale."""

import contextlib
import copy
import importlib
import io
import itertools
import operator
import os
import random
import warnings
from collections import OrderedDict
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import fx, nn

from support.images import ResidualNet, with_trained_norms
from support.references import assert_same, relative_error
from support.torch_features import STRICT_EXPORT, torchscript

SETTINGS = {}
GAIN = 1.0


@pytest.fixture(autouse=True)
def _serving(monkeypatch):
    monkeypatch.setitem(SETTINGS, "gain", 1.0)
    monkeypatch.setenv("TEST_GAIN", "1")
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


class Inner(nn.Module):
    factor = 1.0

    def __init__(self):
        super().__init__()
        self.conv, self.relu = nn.Conv2d(8, 8, 3), nn.ReLU()
        self.options, self.gains, self.table = SimpleNamespace(gain=1.0), [1.0], {"a": {"b": 1.0}}

    def finish(self, x):
        return x

    def forward(self, x):
        gain = self.options.gain * self.gains[-1] * self.table["a"]["b"] * self.factor
        return self.finish(self.relu(self.conv(x)) * (gain * GAIN * SETTINGS["gain"]))


class Outer(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.inner = nn.Conv2d(8, 8, 1), Inner()

    def forward(self, x):
        return torch.flatten(self.inner(self.first(x)), 1)


def halved(self, x):
    return x / 2


CHANGES = {
    "a field of an object": lambda m, patch: patch.setattr(m.inner.options, "gain", 3.0),
    "a list": lambda m, patch: patch.setattr(m.inner, "gains", [1.0, 3.0]),
    "a nested dict": lambda m, patch: patch.setitem(m.inner.table["a"], "b", 3.0),
    "a global": lambda m, patch: patch.setitem(globals(), "GAIN", 3.0),
    "a global dict": lambda m, patch: patch.setitem(SETTINGS, "gain", 3.0),
    "its class": lambda m, patch: patch.setattr(Inner, "factor", 3.0),
    "a method": lambda m, patch: patch.setattr(Inner, "finish", halved),
    "a child": lambda m, patch: patch.setitem(m.inner._modules, "relu", nn.Tanh()),
    "a layer's setting": lambda m, patch: patch.setattr(m.inner.conv, "dilation", (2, 2)),
    "torch's class": lambda m, patch: patch.setattr(nn.ReLU, "forward", halved),
}


def calibrated(ao, original, x):
    model = ao.freeze(copy.deepcopy(original), calibration=[x], include=nn.Conv2d)
    assert len(ao.conversion_report(model).static) >= 2
    return model


def plain(model, x):
    """A global hook makes every module take the plain route."""
    with nn.modules.module.register_module_forward_hook(lambda *call: None):
        return model(x)


@pytest.mark.parametrize("seed", range(20))
def test_any_changes_take_effect_and_undoing_them_brings_the_graph_back(ao, seed):
    x = torch.randn(2, 8, 9, 9)
    model = calibrated(ao, Outer(), x)
    static, names = model(x), list(CHANGES)
    assert not static.equal(plain(model, x))
    with pytest.MonkeyPatch.context() as patch:
        for name in [names[seed % len(names)], *random.Random(seed).sample(names, seed // 10 * 3)]:
            CHANGES[name](model, patch)
            assert_same(model(x), plain(model, x))
        assert not ao.conversion_report(model).static
    assert_same(model(x), static)


def test_a_list_that_changes_in_place_and_the_environment(ao, monkeypatch):
    class Steered(Outer):
        def forward(self, x):
            return super().forward(x) * float(os.environ["TEST_GAIN"])

    x = torch.randn(2, 8, 9, 9)
    model = calibrated(ao, Steered(), x)
    before = model(x)
    model.inner.gains.append(3.0)
    assert relative_error(model(x), 3 * before) < 0.03
    model.inner.gains.pop()
    monkeypatch.setenv("TEST_GAIN", "5")
    assert relative_error(model(x), 5 * before) < 0.03


def test_scales_are_not_used_for_another_computation_after_copying_or_loading(ao):
    class Amplified(Outer):
        def forward(self, x):
            return super().forward(x * self.inner.options.gain)

    x = torch.randn(2, 8, 9, 9)
    model, loaded = calibrated(ao, Amplified(), x), ao.freeze(Amplified().eval())
    static = model(x)
    model.inner.options.gain = loaded.inner.options.gain = 10.0
    loaded.load_state_dict(model.state_dict())
    for twin in (copy.deepcopy(model), loaded):
        assert_same(twin(x), plain(model, x))
        assert "than when it was calibrated" in ao.conversion_report(twin).uncaptured[""]
    loaded.inner.options.gain = 1.0
    assert_same(ao.freeze(loaded)(x), static)


def train_one_step(model, x):
    optimizer = torch.optim.Adam(model.stem[1].parameters(), lr=2.0, fused=True)
    with torch.enable_grad():
        model(x).sum().backward()
    optimizer.step()


def estimate_statistics_again(model, x):
    model.train()(x * 5)
    model.eval()


def replace_a_norm(model, x):
    model.stem[1] = copy.deepcopy(model.stem[1])
    model.stem[1].weight.mul_(10)


WEIGHT_CHANGES = {
    "in place": lambda m, x: m.stem[1].weight.mul_(10),
    "one channel of a buffer": lambda m, x: m.blocks[0].bn1.running_var[3].div_(100),
    "a new parameter": lambda m, x: setattr(m.stem[1], "bias", nn.Parameter(m.stem[1].bias + 9)),
    "new data": lambda m, x: setattr(m.stem[1].weight, "data", m.stem[1].weight * 10),
    "a new module": replace_a_norm,
    "through data": lambda m, x: m.stem[1].weight.data.mul_(10),
    "a partial state dict": lambda m, x: m.load_state_dict(
        {"stem.1.weight": m.stem[1].weight * 10}, strict=False
    ),
    "training": train_one_step,
    "new statistics": estimate_statistics_again,
}


@pytest.mark.parametrize("name", WEIGHT_CHANGES)
def test_scales_are_not_used_for_other_weights(ao, device, name):
    x = torch.randn(2, 3, 16, 16, device=device)
    model = calibrated(ao, with_trained_norms(ResidualNet()).to(device), x)
    original, static = copy.deepcopy(model.state_dict()), model(x)
    WEIGHT_CHANGES[name](model, x)
    loaded = ao.freeze(ResidualNet().eval().to(device))
    loaded.load_state_dict(model.state_dict())
    for each in (model, copy.deepcopy(model), loaded):
        assert_same(each(x), plain(model, x))
        assert "calibrate again" in ao.conversion_report(each).uncaptured[""]
    assert ao.conversion_report(ao.freeze(loaded, calibration=[x])).static
    model.load_state_dict(original)
    assert_same(model(x), static)


class Gain(nn.Module):
    """A graph calls it as a whole, since it has parameters and no convolution."""

    def __init__(self):
        super().__init__()
        self.inner = nn.PReLU()

    def forward(self, x):
        return self.inner(x)


def chain():
    convs = [nn.Conv2d(8, 8, 1) for _ in range(4)]
    return nn.Sequential(convs[0], nn.ReLU(), convs[1], Gain(), nn.Sequential(convs[2]), convs[3])


@contextlib.contextmanager
def replaced_forward(module, gain):
    before = vars(module).get("forward")
    module.forward = lambda x: gain * (before or partial(type(module).forward, module))(x)
    yield
    del module.forward
    vars(module).update({"forward": before} if before else {})


SCALINGS = {
    "hook": lambda m, gain: m.register_forward_hook(lambda _, __, y: y * gain),
    "pre-hook": lambda m, gain: m.register_forward_pre_hook(lambda _, args: args[0] * gain),
    "forward": replaced_forward,
}
SCALED = pytest.mark.parametrize(
    ("how", "path"), list(itertools.product(SCALINGS, ["1", "3", "3.inner", "4"]))
)


def copies_of(ao, model):
    loaded = ao.freeze(chain().eval(), include=nn.Conv2d)
    loaded.load_state_dict(model.state_dict())
    return [model, copy.deepcopy(model), loaded]


@SCALED
def test_scales_that_were_measured_with_a_hook_are_only_used_with_it(ao, how, path):
    x, original = torch.randn(2, 8, 9, 9), chain()
    model = copy.deepcopy(original)
    with SCALINGS[how](model.get_submodule(path), 1 / 8):
        expected = model(x)
        ao.freeze(model, calibration=[x], include=nn.Conv2d)
        assert "5" in ao.conversion_report(model).static
        assert relative_error(model(x), expected) < 0.03
    for each in copies_of(ao, model):
        assert relative_error(each(x), original(x)) < 0.03
        assert "calibrate again" in ao.conversion_report(each).uncaptured[""]


@SCALED
def test_a_later_hook_gets_no_static_scales_even_when_the_graph_is_traced_again(ao, how, path):
    x, original = torch.randn(2, 8, 9, 9), chain()
    model = calibrated(ao, original, x)
    static, loaded = model(x), ao.freeze(chain().eval(), include=nn.Conv2d)
    with contextlib.ExitStack() as hooks:
        for each in (original, model, loaded):
            hooks.enter_context(SCALINGS[how](each.get_submodule(path), 8))
        loaded.load_state_dict(model.state_dict())
        for each in (model, loaded):
            assert relative_error(each(x), original(x)) < 0.03
    assert_same(model(x), static)
    assert_same(ao.freeze(loaded)(x), static)


def shrink(module, args, y=None):
    return (args[0] if y is None else y) / 8


def observe(*call):
    pass


@pytest.mark.parametrize("swap", ["another hook", "another place", "a new table"])
def test_one_hook_in_place_of_another_is_noticed(ao, swap):
    x, model = torch.randn(2, 8, 9, 9), chain()
    model[1].register_forward_hook(shrink)
    ao.freeze(model, calibration=[x], include=nn.Conv2d)
    assert ao.conversion_report(copy.deepcopy(model)).static
    model[1]._forward_hooks = OrderedDict()
    if swap == "another hook":
        model[1].register_forward_hook(observe)
    elif swap == "another place":
        model[1].register_forward_pre_hook(shrink)
    for each in (model, copy.deepcopy(model)):
        assert_same(each(x), plain(each, x))


def test_accelerates_hooks_count_unless_they_only_move_tensors(ao):
    hooks = pytest.importorskip("accelerate.hooks")

    class Shrink(hooks.ModelHook):
        def post_forward(self, module, y):
            return y / 8

    x, model = torch.randn(2, 8, 9, 9), chain()
    for hook, stays_static in ((hooks.AlignDevicesHook("cpu"), True), (Shrink(), False)):
        hooks.add_hook_to_module(model[1], hook)
        ao.freeze(model, calibration=[x], include=nn.Conv2d)
        hooks.remove_hook_from_module(model[1])
        assert model(x).equal(plain(model, x)) != stays_static


def test_nothing_is_measured_under_a_global_hook(ao):
    x, original = torch.randn(2, 8, 9, 9), chain()
    with nn.modules.module.register_module_forward_hook(lambda _, __, y: y / 2):
        model = ao.freeze(copy.deepcopy(original), calibration=[x], include=nn.Conv2d)
    assert relative_error(model(x), original(x)) < 0.03
    assert "global hook" in ao.conversion_report(model).uncaptured[""]


class InParts(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8))
        self.body = Outer()
        self.body.register_buffer("mean", torch.randn(1, 8, 1, 1), persistent=False)
        self.body.register_buffer("unset", torch.tensor(torch.nan))
        self.body.register_buffer("links", torch.eye(3).to_sparse())

    def forward(self, x):
        return self.body(self.stem(x)) if x.any() else x


@pytest.mark.parametrize("name", ["stem.1.weight", "body.mean"])
def test_each_part_notices_a_change_in_any(ao, name):
    x = torch.randn(2, 8, 9, 9)
    model = copy.deepcopy(calibrated(ao, InParts(), x))
    assert not model(x).equal(plain(model, x))
    operator.attrgetter(name)(model).data.neg_()
    assert_same(model(x), plain(model, x))


@pytest.mark.parametrize("how", SCALINGS)
@pytest.mark.parametrize("path", ["stem", "stem.1"])
def test_each_part_notices_a_hook_on_any(ao, how, path):
    x = torch.randn(2, 8, 9, 9)
    model = calibrated(ao, InParts(), x)
    static = model(x)
    with SCALINGS[how](model.get_submodule(path), 8):
        assert_same(model(x), plain(model, x))
    assert_same(model(x), static)


@pytest.mark.parametrize("root", ["wrapped", "graph module"])
def test_a_model_whose_forward_cannot_be_replaced_keeps_no_scales_of_a_hook(ao, root):
    x, model = torch.randn(2, 8, 9, 9), InParts()
    if root == "wrapped":
        model.forward = partial(InParts.forward, model)
    else:
        graph = fx.Graph()
        stem = graph.call_module("stem", (graph.placeholder("x"),))
        graph.output(graph.call_module("body", (stem,)))
        model = fx.GraphModule(model, graph)
    assert ao.conversion_report(ao.freeze(model, calibration=[x], include=nn.Conv2d)).static
    with model.stem.register_forward_hook(shrink):
        ao.freeze(model, calibration=[x], include=nn.Conv2d)
    assert_same(model(x), plain(model, x))


def test_compiling_a_part_is_no_hook(ao):
    x, original = torch.randn(2, 8, 9, 9), InParts()
    original.stem[1].register_forward_hook(observe)
    model = calibrated(ao, original, x)
    count = len(ao.conversion_report(model).static)
    model.stem = torch.compile(model.stem, backend="eager")
    assert len(ao.conversion_report(model).static) == count


@pytest.mark.parametrize("has_hook", [False, True])
def test_a_part_after_a_changed_one_takes_the_plain_route_at_once(ao, has_hook):
    x, original = torch.randn(2, 8, 9, 9), InParts()
    if has_hook:
        original.stem[1].register_forward_hook(lambda *_: None)
    model = calibrated(ao, original, x)
    static = model(x)
    model.stem[1].weight.data.mul_(8)
    assert_same(model(x), plain(model, x))
    model.stem[1].weight.data.div_(8)
    assert_same(model(x), static)


def test_a_part_that_runs_without_its_graph_still_counts(ao):
    x = torch.randn(2, 8, 9, 9)
    model = calibrated(ao, InParts(), x)
    model.stem.train()
    model(x * 5)
    assert_same(model(x), plain(model, x))


def test_compiled_parts_notice_a_change_in_any(ao):
    torch.compiler.reset()
    x = torch.randn(2, 8, 9, 9)
    model = calibrated(ao, InParts(), x)
    compiled = torch.compile(model, backend="eager")
    assert not compiled(x).equal(plain(model, x))
    for tensor in (model.body.mean, model.stem[1].weight):
        tensor.mul_(8)
        assert_same(compiled(x), plain(model, x))


class Between(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8))
        self.second = nn.Sequential(nn.BatchNorm2d(8), Outer())
        self.norm, self.gate = nn.GroupNorm(2, 8), nn.Linear(9, 9)

    def forward(self, x):
        return self.second(self.gate(self.norm(self.first(x)))) if x.any() else x


@pytest.mark.parametrize("name", ["norm.weight", "gate.bias"])
def test_a_layer_between_the_parts_is_watched_wherever_it_was_registered(ao, name):
    x = torch.randn(2, 8, 9, 9)
    model = calibrated(ao, Between(), x)
    assert not model(x).equal(plain(model, x))
    operator.attrgetter(name)(model).add_(0.5)
    assert_same(model(x), plain(model, x))


@pytest.mark.parametrize("how", ["copied", "loaded", "left over", "from an earlier release"])
def test_a_part_on_its_own_is_watched(ao, how):
    x = torch.randn(2, 8, 9, 9)
    model = calibrated(ao, Between(), x)
    part = copy.deepcopy(model.second) if how == "copied" else model.second
    if how in ("loaded", "from an earlier release"):
        state, part = part.state_dict(), ao.freeze(Between().second.eval(), include=nn.Conv2d)
        if how != "loaded":
            del state["static_weights"]
        part.load_state_dict(state)
    del model
    assert not part(x).equal(plain(part, x))
    part[0].weight.data.mul_(8)
    assert_same(part(x), plain(part, x))


@pytest.mark.parametrize("size", [7, 81])
@pytest.mark.parametrize("change", [torch.Tensor.neg_, torch.Tensor.abs_])
def test_one_row_of_a_float_filter_is_noticed(ao, device, size, change):
    x = torch.randn(2, 8, 9, 9, device=device)
    model = nn.Sequential(nn.Conv2d(8, 8, size, padding="same", groups=2), Outer()).to(device)
    model = calibrated(ao, model, x)
    assert not model(x).equal(plain(model, x))
    change(model[0].weight.data[3])
    assert_same(model(x), plain(model, x))


class Rescaling(nn.Sequential):
    def forward(self, x):
        return super().forward(x.mul_(2))


def test_a_forward_that_writes_to_its_input_does_so_once_after_a_change(ao, device):
    x = torch.randn(2, 8, 9, 9, device=device)
    model = calibrated(ao, Rescaling(nn.BatchNorm2d(8), Outer()).to(device), x.clone())
    assert not ao.conversion_report(model).uncaptured
    model[0].weight.data.mul_(10)
    assert_same(model(x.clone()), plain(model, x.clone()))


def test_a_write_in_inference_mode_is_noticed(ao, device):
    x = torch.randn(2, 3, 16, 16, device=device)
    model = calibrated(ao, with_trained_norms(ResidualNet()).to(device), x)
    with torch.inference_mode():
        model.stem[1].running_var = model.stem[1].running_var.clone()
        assert not model(x).equal(plain(model, x))
        model.stem[1].running_var.div_(100)
        assert_same(model(x), plain(model, x))


def captured(model, x):
    """Returns a function that replays a CUDA graph of the model."""
    own = x.clone()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = model(own)

    def replay(x):
        own.copy_(x)
        graph.replay()
        return result.clone()

    return replay


def warmed_up(model, x, **options):
    torch.compiler.reset()
    function = torch.compile(model, **options)
    for _ in range(3):  # Inductor records its own CUDA graph on the second call
        function(x)
    return function


def exported(model, x, strict=False):
    shapes = [{0: torch.export.Dim("batch", max=64)}]
    program = torch.export.export(model, (x,), dynamic_shapes=shapes, strict=strict)
    torch.export.save(program, file := io.BytesIO())
    return torch.export.load(io.BytesIO(file.getvalue())).module()


class Whole(Between):
    def forward(self, x):
        return self.second(self.gate(self.norm(self.first(x))))


class Split(Whole):
    def forward(self, x):
        return x if type(x) is list else super().forward(x)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "what"),
    [*itertools.product([Whole, Split], ["nothing", "the model"]), (Split, "its parts")],
)
def test_a_cuda_graph_gives_nan_while_the_weights_differ(ao, kind, what):
    """`what` is compiled first."""
    x = torch.randn(2, 8, 9, 9, device="cuda")
    model = function = calibrated(ao, kind().cuda(), x)
    if what == "the model":
        function = warmed_up(model, x)
    elif what == "its parts":
        torch.compiler.reset()
        model.first.compile(), model.second.compile(), model(x)
    replay, static = captured(function, x), function(x)
    for tensor in (model.first[1].weight, model.norm.weight):
        tensor.data.mul_(8)
        assert replay(x).isnan().all()
        tensor.data.div_(8)
        assert_same(replay(x), static)


@pytest.mark.gpu
def test_a_cuda_graph_outlives_its_calibration(ao):
    x = torch.randn(2, 8, 9, 9, device="cuda")
    model = calibrated(ao, Whole().cuda(), x)
    replay, static = captured(model, x), model(x)
    model.load_state_dict(copy.deepcopy(model.state_dict()))
    neighbours = [x.new_zeros(2) for _ in range(5000)]  # they take any memory that was freed
    assert_same(replay(x), static)
    assert not torch.stack(neighbours).any()


@pytest.mark.filterwarnings("ignore:No complete tensor found")
@pytest.mark.parametrize(
    ("kind", "strict"),
    [(Whole, False), pytest.param(Whole, True, marks=STRICT_EXPORT), (Split, False)],
)
def test_an_exported_program_gives_nan_while_its_weights_differ(ao, device, kind, strict):
    x = torch.randn(2, 8, 9, 9, device=device)
    model = calibrated(ao, kind().to(device), x)
    assert ("" in ao.conversion_report(model).uncaptured) == (kind is Split)
    program = exported(model, x, strict)
    for name in ("first.1.weight", "norm.weight"):
        program.get_parameter(name).mul_(8)
        assert program(x).isnan().all()
        program.get_parameter(name).div_(8)
        assert_same(program(x[:1]), model(x[:1]))
    program(x * 10)
    assert max(ao.conversion_report(program).out_of_range.values()) == pytest.approx(10)


@pytest.mark.filterwarnings("ignore")  # torch deprecates TorchScript
@pytest.mark.parametrize("kind", [Whole, Split])
def test_a_torchscript_trace_gives_nan_while_the_weights_differ(ao, kind):
    x = torch.randn(2, 8, 9, 9)
    model = copy.deepcopy(calibrated(ao, kind(), x))  # the trace makes its first call
    traced = torchscript().trace(model, x)
    assert_same(traced(x), model(x))
    traced(x * 10)
    assert ao.conversion_report(model).out_of_range
    model.norm.weight.mul_(8)
    assert traced(x).isnan().all()


@pytest.mark.filterwarnings("ignore:No complete tensor found")
def test_an_exported_program_runs_with_gradients_on(ao):
    x = torch.randn(2, 8, 9, 9)
    model = calibrated(ao, Split(), x)
    for program in (exported(model, x), torch.export.export(model, (x,), strict=False).module()):
        with torch.enable_grad():
            result = program(x.clone().requires_grad_())
            with pytest.raises(RuntimeError, match="has no gradient"):
                result.sum().backward()
        assert_same(result.detach(), model(x))
        assert not any(buffer.requires_grad for buffer in program.buffers())


def test_a_buffer_that_forward_writes_does_not_spoil_an_export(ao):
    class Smoothed(Whole):
        def forward(self, x):
            y = super().forward(x)
            self.average.lerp_(y.mean(0), 0.1)
            return y

    model, x = Smoothed(), torch.randn(2, 8, 9, 9)
    model.register_buffer("average", torch.zeros(392))
    model = ao.freeze(model, calibration=[x], include=nn.Conv2d)
    twin, program = copy.deepcopy(model), torch.export.export(model, (x,)).module()
    assert "writes to average" in ao.conversion_report(model).uncaptured[""]
    for _ in range(2):
        assert_same(program(x), twin(x))


class Labels(Whole):
    def forward(self, x):
        scores = super().forward(x)
        return scores, scores.argmax(1), (scores > 0).sum(1)


@pytest.mark.filterwarnings("ignore")  # torch deprecates TorchScript
@pytest.mark.parametrize("how", ["export", "trace"])
def test_a_graph_that_cannot_give_nan_raises(ao, how):
    x = torch.randn(2, 8, 9, 9)
    model = calibrated(ao, Labels(), x)
    if how == "trace":
        graph = torchscript().trace(model, x)
    else:
        graph = torch.export.export(model, (x,), strict=False).module()
    assert_same(graph(x)[1], model(x)[1])
    dict(graph.named_parameters())["norm.weight"].mul_(8)
    with pytest.raises(RuntimeError, match="calibrate again"):
        graph(x)


def test_a_sample_with_nan_gets_the_float_models_labels(ao):
    original, x = Labels().eval(), torch.randn(2, 8, 9, 9)
    model = calibrated(ao, original, x)
    before = model(x)
    x[1] = torch.nan
    for actual, clean, expected in zip(model(x), before, original(x), strict=True):
        assert_same(actual, torch.stack([clean[0], expected[1]]))


@pytest.mark.filterwarnings("ignore:No complete tensor found", "ignore:.*times the range")
@pytest.mark.parametrize("strict", [False, pytest.param(True, marks=STRICT_EXPORT)])
def test_a_record_stays_with_its_model(ao, strict):
    x = torch.randn(2, 8, 9, 9)
    model = calibrated(ao, Outer(), x)
    model(x * 10)
    assert not ao.conversion_report(copy.deepcopy(model)).out_of_range
    copy.copy(model), ao.freeze(model)
    torch.export.save(torch.export.export(model, (x,), strict=strict), file := io.BytesIO())
    # torch 2.4 exports the record's update as a `copy_`, which an inference tensor refuses.
    with torch.inference_mode(torch.__version__ >= "2.11"):
        program = torch.export.load(io.BytesIO(file.getvalue())).module()
    program(x * 3)
    for each, peak in ((model, 10), (program, 3)):
        assert ao.conversion_report(each).out_of_range == {"": pytest.approx(peak)}


def test_with_no_range_the_first_scale_stands_in_after_a_float_stem(ao):
    x = torch.randn(2, 8, 9, 9)
    model = calibrated(ao, nn.Sequential(nn.Conv2d(8, 8, 1, groups=2), Outer()), x)
    expected, state = model(x), model.state_dict()
    del state["static_range"]
    model.load_state_dict(state)
    assert_same(model(x), expected)
    assert not ao.conversion_report(model).out_of_range
    with pytest.warns(UserWarning, match="times the range"):
        model(x * 10)


def test_training_a_head_inside_a_part_does_not_spoil_compiled_code(ao):
    model, x = Split(), torch.randn(2, 8, 9, 9)
    model.second = nn.Sequential(model.second, nn.Linear(392, 4))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Split, "get_classifier", lambda self: self.second[1], raising=False)
        model = calibrated(ao, model, x)
        model.second[1].weight.mul_(3)
        assert_same(torch.compile(model, backend="eager")(x), model(x))
        assert not model(x).equal(plain(model, x))


def test_a_fused_optimizers_step_is_noticed_whenever_it_comes(ao):
    x = torch.randn(2, 8, 9, 9)
    model = calibrated(ao, nn.Sequential(nn.BatchNorm2d(8), Outer()), x)
    model[0].weight.grad = torch.ones(8)
    assert not model(x).equal(plain(model, x)) and not model(x).isnan().any()
    torch.optim.Adam([model[0].weight], lr=5.0, fused=True).step()
    assert_same(model(x), plain(model, x))


@pytest.mark.parametrize("strict", [False, pytest.param(True, marks=STRICT_EXPORT)])
def test_an_export_goes_by_the_present_weights(ao, strict):
    x = torch.randn(2, 8, 9, 9)
    model = calibrated(ao, nn.Sequential(nn.BatchNorm2d(8), Outer()), x)
    static = model(x)
    for factor in (4, 0.25):
        model[0].weight.mul_(factor)
        exported = torch.export.export(model, (x,), strict=strict).module()
        assert_same(exported(x), plain(model, x) if factor > 1 else static)


@pytest.mark.parametrize("how", ["script", "trace"])
def test_a_torchscript_child_is_called_as_it_is(ao, how):
    x, child = torch.randn(2, 8, 9, 9), nn.GroupNorm(2, 8)
    child = torchscript().script(child) if how == "script" else torchscript().trace(child, x)
    original = nn.Sequential(nn.Conv2d(8, 8, 1), child, Outer()).eval()
    assert relative_error(calibrated(ao, original, x)(x), original(x)) < 0.03


def test_compiled_code_notices_other_weights(ao):
    torch.compiler.reset()
    x = torch.randn(2, 8, 9, 9)
    model = calibrated(ao, nn.Sequential(nn.BatchNorm2d(8), Outer()).eval(), x)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    assert not compiled(x).equal(plain(model, x))
    model[0].weight.data.mul_(10)
    assert_same(compiled(x), plain(model, x))


def test_casts_and_training_the_head_do_not_cost_the_graph(ao):
    model = calibrated(ao, with_trained_norms(ResidualNet()), torch.randn(2, 3, 16, 16))
    head = [module for module in model.modules() if isinstance(module, nn.Linear)][-1]
    head.weight.mul_(3)
    for dtype in (torch.float16, torch.bfloat16, torch.float32):
        assert not ao.conversion_report(model.to(dtype)).uncaptured


def test_a_forward_that_starts_to_keep_tensors_keeps_real_ones(ao):
    class Logging(Outer):
        def forward(self, x):
            y = super().forward(x)
            if SETTINGS["gain"] is True:
                self.inner.table.setdefault("log", []).append(y)
            return y

    x = torch.randn(2, 8, 9, 9)
    model = calibrated(ao, Logging(), x)
    SETTINGS["gain"] = True
    results = [model(x), model(x)]
    assert list(map(id, model.inner.table["log"])) == list(map(id, results))


def is_plain_tensor(x):
    return type(x) is torch.Tensor


class Checks:
    @staticmethod
    def is_tensor(x):
        return type(x) is torch.Tensor


QUESTIONS = {
    "type in a class": lambda y: SETTINGS["gain"] > 1 and Checks.is_tensor(y),
    "type": lambda y: SETTINGS["gain"] > 1 and type(y) is torch.Tensor,
    "type in a helper": lambda y: SETTINGS["gain"] > 1 and is_plain_tensor(y),
    "type of a size": lambda y: type(y.shape[-1]) is int and y.shape[-1] == 12,
    "str": lambda y: str(y.shape[-1]) == "12",
    "repr": lambda y: repr(y.size(-1)) == "12",
    "f-string": lambda y: f"{y.shape[-1]}" == "12",
    "str, later": lambda y: SETTINGS["gain"] > 1 and str(y).startswith("tensor"),
}


@pytest.mark.parametrize("name", QUESTIONS)
def test_a_branch_on_a_values_type_or_text_is_followed(ao, name):
    class Asking(Outer):
        def forward(self, x):
            y = self.first(x)
            return self.inner.conv(y * 0.5 if QUESTIONS[name](y) else y)

    original, x = Asking().eval(), torch.randn(2, 8, 12, 12)
    model = ao.freeze(copy.deepcopy(original), calibration=[x[..., :9]], include=nn.Conv2d)
    SETTINGS["gain"] = 2.0
    assert relative_error(model(x), original(x)) < 0.03
    assert ("type" if "type" in name else "text") in ao.conversion_report(model).uncaptured[""]


def test_types_and_text_in_messages_do_not_cost_the_graph(ao):
    class Checking(Outer):
        def forward(self, x):
            if x is None or type(self.inner.gains) is not list:
                raise TypeError(f"it got {type(x)}")
            torch._assert(x.shape[1] == 8, f"{type(self).__name__} got {x.shape[1]} channels")
            return super().forward(x)

    x = torch.randn(2, 8, 9, 9)
    assert not ao.conversion_report(calibrated(ao, Checking(), x)).uncaptured


def test_a_default_device_does_not_cost_the_graph(ao):
    x = torch.randn(2, 3, 16, 16)
    model = calibrated(ao, with_trained_norms(ResidualNet()), x)
    with torch.device("cpu"):
        inside = model(x)
    assert_same(inside, model(x))


@pytest.mark.parametrize(
    ("name", "dynamic"),
    [("a field of an object", None), ("a global", True), ("a nested dict", True)],
)
def test_compiled_code_follows_too(ao, name, dynamic):
    torch.compiler.reset()
    x = torch.randn(2, 8, 9, 9)
    model = calibrated(ao, Outer(), x)
    compiled, static = (
        torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=dynamic),
        model(x),
    )
    assert_same(compiled(x), static)
    with pytest.MonkeyPatch.context() as patch:
        CHANGES[name](model, patch)
        assert_same(compiled(x), plain(model, x))
    assert_same(compiled(x), static)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("skip", [(), "stem.0"])
def test_nan_in_gives_nan_out_for_that_sample_alone(ao, device, value, skip):
    x = torch.randn(3, 3, 16, 16, device=device)
    original = with_trained_norms(ResidualNet()).to(device)
    model = ao.freeze(original, skip, calibration=[x], include=nn.Conv2d)
    expected = model(x)
    x[1, 2, 7, 7] = value
    expected[1] = torch.nan
    assert ao.conversion_report(model).static
    assert_same(model(x), expected)


class Rooted(Outer):
    def forward(self, x):
        return self.inner(self.first(x.nan_to_num().sqrt()))


def test_nan_that_the_model_makes_or_removes(ao):
    x = torch.rand(2, 8, 9, 9)
    model = calibrated(ao, Rooted(), x)
    x[0, 0, 0, 0], x[1, 0, 0, 0] = torch.nan, -1
    assert model(x).isnan().flatten(1).any(1).tolist() == [False, True]


@pytest.mark.parametrize("factor", [10, 1 / 255])
def test_an_input_far_from_the_calibrations_is_reported(ao, device, factor):
    x = torch.randn(2, 8, 9, 9, device=device)
    saved, model = calibrated(ao, Outer().to(device), x), ao.freeze(Outer().eval().to(device))
    model.load_state_dict(saved.state_dict())
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model(x * 1.5), model(x * 0)
        assert not ao.conversion_report(model).out_of_range
    with pytest.warns(UserWarning, match=f"has {factor:.3g} times the range"):
        model(x * factor)
        report = ao.conversion_report(model)  # on a GPU the warning waits for this, or a call
    assert report.out_of_range == {"": pytest.approx(factor)} and "times its range" in repr(report)


ROUTES = {
    "compiled": lambda model, x: warmed_up(model, x, backend="aot_eager", fullgraph=True),
    "Inductor's graphs": lambda model, x: warmed_up(model, x, mode="reduce-overhead"),
    "a CUDA graph": captured,
    "a CUDA graph of compiled code": lambda model, x: captured(warmed_up(model, x), x),
}


@pytest.mark.parametrize(
    ("device", "route"),
    [("cpu", "compiled"), *(pytest.param("cuda", name, marks=pytest.mark.gpu) for name in ROUTES)],
)
def test_one_distant_input_among_many_is_reported_on_any_route(ao, device, route):
    x = torch.randn(2, 8, 9, 9, device=device)
    model = calibrated(ao, Outer().to(device), x)
    torch._dynamo.utils.counters.clear()
    function = ROUTES[route](model, x)
    assert not ao.conversion_report(model).out_of_range
    with pytest.warns(UserWarning, match="has 10 times the range"):
        for factor in (1, 10, 1, 1, 1):
            function(x * factor).sum().item()
        if "CUDA" in route:  # a replay runs no Python
            ao.conversion_report(model)
    assert ao.conversion_report(model).out_of_range == {"": pytest.approx(10)}
    assert torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == 0


def test_a_model_that_was_cast_in_inference_mode_runs_outside_it(ao):
    x = torch.randn(2, 8, 9, 9)
    model = calibrated(ao, Outer(), x)
    with torch.inference_mode():
        model.bfloat16()
    with pytest.warns(UserWarning, match="times the range"):
        model(x.bfloat16() * 10)
    assert_same(torch.compile(model, backend="eager")(x.bfloat16()), model(x.bfloat16()))


@pytest.mark.skipif(torch.__version__ < "2.6", reason="Inductor's cache is off by default")
def test_inductors_cache_is_not_used_after_our_pass_has_changed(ao, tmp_path, monkeypatch):
    from torch._inductor import config

    graph_pass = importlib.import_module("archfit_ops.fusion.inductor.graph_pass")
    rewrites, runs = importlib.import_module("archfit_ops.fusion.inductor.rewrites"), []
    monkeypatch.setattr(rewrites, "fuse_quantizers", runs.append)
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    layer, x = ao.freeze(nn.Linear(32, 32)), torch.randn(4, 32)
    for digest, count in (("first", 1), ("first", 1), ("second", 2)):
        torch.compiler.reset()
        monkeypatch.setattr(graph_pass, "source_digest", lambda digest=digest: digest)
        with config.patch(post_grad_custom_post_pass=None):  # as in a new process
            assert_same(torch.compile(layer)(x), layer(x))
        assert len(runs) == count


@pytest.mark.skipif(torch.__version__ < "2.6", reason="its options cannot hold a function")
def test_a_users_own_pass_runs_beside_ours(ao, monkeypatch):
    rewrites, runs = importlib.import_module("archfit_ops.fusion.inductor.rewrites"), []
    monkeypatch.setattr(rewrites, "fuse_quantizers", lambda graph: runs.append("ours"))
    options = {"post_grad_custom_post_pass": lambda graph: runs.append("theirs")}
    torch.compiler.reset()
    layer = ao.freeze(nn.Linear(32, 32))
    torch.compile(layer, options=options | {"fx_graph_cache": False})(torch.randn(4, 32))
    assert runs == ["theirs", "ours"]


@pytest.mark.filterwarnings("ignore:.*times the range")
def test_inductor_knows_every_operator_of_a_calibrated_model(ao, device):
    """torch 2.11 takes exponential time over one that it does not know."""
    x = torch.randn(2, 3, 16, 16, device=device)
    model = calibrated(ao, with_trained_norms(ResidualNet()).to(device), x)
    options = {"fx_graph_cache": False, "implicit_fallbacks": False}
    compiled = torch.compile(model, fullgraph=True, options=options)
    torch.testing.assert_close(compiled(x), model(x))
    x[1, 0, 0, 0] = torch.nan
    assert compiled(x).isnan().all(1).tolist() == [False, True]
    compiled(x * 10)
    assert ao.conversion_report(model).out_of_range
