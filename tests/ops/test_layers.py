import copy

import pytest
import torch
from torch import nn

from support.references import assert_same, relative_error

IMAGE = (6, 32, 9, 9)
LAYERS = {
    "linear": (lambda: nn.Linear(96, 40), (4, 7, 96)),
    "linear without bias": (lambda: nn.Linear(96, 40, bias=False), (96,)),
    "conv": (lambda: nn.Conv2d(32, 24, 3, stride=2, padding=1), IMAGE),
    "conv same": (lambda: nn.Conv2d(32, 24, (2, 3), padding="same", bias=False), IMAGE),
    "conv reflect": (lambda: nn.Conv2d(32, 24, 3, padding=1, padding_mode="reflect"), IMAGE[1:]),
    "layer norm": (lambda: nn.LayerNorm((7, 96)), (4, 7, 96)),
    "bare layer norm": (lambda: nn.LayerNorm(96, elementwise_affine=False), (4, 7, 96)),
    "rms norm": (lambda: nn.RMSNorm(96), (4, 7, 96)),
    "batch norm": (lambda: nn.BatchNorm2d(32), IMAGE),
    "averaging batch norm": (lambda: nn.BatchNorm2d(32, momentum=None, affine=False), IMAGE),
    "relu": (nn.ReLU, IMAGE),
    "relu in place": (lambda: nn.ReLU(inplace=True), IMAGE),
}


def pair(ao, name, device, **options):
    make, shape = LAYERS[name]
    original = make().to(device)
    for parameter in original.parameters():
        nn.init.normal_(parameter, 0.1, 0.5)
    return (
        original,
        ao.convert(copy.deepcopy(original), **options),
        torch.randn(shape, device=device),
    )


def step(layer, x, autocast=False):
    """The output and every gradient."""
    x = x.clone().requires_grad_()
    with torch.autocast(x.device.type, torch.bfloat16, enabled=autocast):
        y = layer(x * 1)
    if not isinstance(layer, nn.ReLU):  # whose backward pass needs its output as it was
        y += 1  # as a residual connection does
    weights = torch.arange(y.numel(), device=x.device).view(y.shape).sin()
    return [y, *torch.autograd.grad((y * weights).sum(), [x, *layer.parameters()])]


def assert_near(actual, expected, tolerance=0.025):
    for got, wanted in zip(actual, expected, strict=True):
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
        assert relative_error(got, wanted) < tolerance


@pytest.mark.filterwarnings("ignore:Using padding='same'", "ignore:Mismatch dtype")
@pytest.mark.parametrize(
    "mode", ["float32", "bfloat16", "autocast", "autocast of bfloat16", "eval"]
)
@pytest.mark.parametrize("name", LAYERS)
def test_output_and_gradients_follow_the_original(ao, device, name, mode):
    original, converted, x = pair(ao, name, device)
    assert type(converted) is not type(original)
    for layer in (original, converted):
        layer.to(torch.bfloat16 if mode == "bfloat16" else torch.float32).train(mode != "eval")
    x, autocast = x.bfloat16() if "bfloat16" in mode else x, "autocast" in mode
    assert_near(step(converted, x, autocast), step(original, x, autocast), 0.04)
    torch.testing.assert_close(converted.state_dict(), original.state_dict(), rtol=0.01, atol=1e-3)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("name", ["conv", "batch norm", "relu"])
def test_memory_format_follows_the_original(ao, device, name, layout):
    original, converted, x = pair(ao, name, device)
    actual, expected = (step(m, x.contiguous(memory_format=layout)) for m in (converted, original))
    assert actual[0].stride() == expected[0].stride()
    assert_near(actual, expected)


def test_int8_backward(ao, device):
    original, converted, x = pair(ao, "linear", device, int8_backward=True)
    in_int8 = step(converted, x)
    assert_near(in_int8, step(original, x))
    in_float = step(ao.convert(copy.deepcopy(original)), x)
    assert [a.equal(b) for a, b in zip(in_int8, in_float, strict=True)] == [
        True,
        False,
        False,
        True,
    ]


def test_int8_backward_sums_more_rows_than_int32_holds(ao, device):
    original, x = nn.Linear(4, 4).to(device), torch.randn(140_000, 4, device=device)
    assert_near(step(ao.convert(copy.deepcopy(original), int8_backward=True), x), step(original, x))


@pytest.mark.parametrize("name", ["linear", "conv", "layer norm", "rms norm", "batch norm", "relu"])
def test_a_second_derivative_is_refused(ao, name):
    _, converted, x = pair(ao, name, "cpu")
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(converted(x.requires_grad_()).sum(), x, create_graph=True)


@pytest.mark.parametrize("name", ["linear", "conv"])
def test_a_forward_mode_derivative_is_refused(ao, name):
    _, converted, x = pair(ao, name, "cpu")
    with pytest.raises(RuntimeError, match="no forward-mode derivative"):
        torch.func.jvp(converted.requires_grad_(False), (x,), (x,))


def saved_bytes(layer, x):
    sizes = []

    def note(tensor):
        if not isinstance(tensor, nn.Parameter):
            sizes.append(tensor.nbytes)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        layer(x.requires_grad_())
    return sum(sizes)


@pytest.mark.parametrize("name", ["linear", "conv", "layer norm", "rms norm", "batch norm", "relu"])
def test_training_keeps_a_byte_or_a_bit_an_element(ao, device, name):
    _, converted, x = pair(ao, name, device)
    least = x.numel() / (8 if name == "relu" else 1)
    assert least <= saved_bytes(converted, x) <= 1.1 * least


@pytest.mark.parametrize("name", ["linear", "conv"])
def test_a_sample_does_not_depend_on_its_batch(ao, device, name):
    _, converted, x = pair(ao, name, device)
    x[1:] *= 1000
    assert_same(converted(x)[:1], converted(x[:1]))


@pytest.mark.parametrize("name", ["linear", "conv"])
def test_weights_are_quantized_once_and_again_when_they_change(ao, device, name, monkeypatch):
    original, layer, x = pair(ao, name, device)
    weights, calls = ao.layers.weights, []
    quantize = weights.quantize_weight
    monkeypatch.setattr(weights, "quantize_weight", lambda w: calls.append(1) or quantize(w))
    changes = [
        lambda: layer.eval(),
        lambda: layer.weight.mul_(2),
        lambda: layer.load_state_dict(original.state_dict()),
        lambda: setattr(layer.weight, "data", -layer.weight.data),
        lambda: (layer.weight.data.mul_(3), layer.eval()),
    ]
    for change in changes:
        with torch.no_grad():
            change()
            expected = copy.deepcopy(layer).train()(x)
        calls.clear()
        with torch.inference_mode():
            assert_same(layer(x), expected)
        assert_same(layer(x).detach(), expected)
        assert len(calls) == 1


@pytest.mark.parametrize("name", ["linear", "conv"])
@pytest.mark.parametrize("training", [False, True])
def test_a_fused_optimizer_is_noticed(ao, device, name, training):
    _, layer, x = pair(ao, name, device)
    layer.train(training)(x).sum().backward()
    layer.eval()(x)  # caches the weight that the step is about to change
    torch.optim.AdamW(layer.parameters(), lr=0.5, fused=True).step()
    assert_same(layer(x).detach(), copy.deepcopy(layer)(x).detach())


def test_watching_optimizers_leaves_other_parameters_alone(ao):
    _, layer, x = pair(ao, "linear", "cpu")
    layer.eval()(x)
    sparse = nn.Parameter(torch.eye(2).to_sparse())
    sparse.grad = sparse.detach().clone()
    torch.optim.SGD([sparse, nn.UninitializedParameter()], lr=0.5).step()
    assert sparse.to_dense().tolist() == [[0.5, 0], [0, 0.5]]


def test_batch_norm_with_channels_of_very_different_sizes(ao, device):
    original, converted, x = pair(ao, "batch norm", device)
    x[:, 0] *= 1000
    assert_near(step(converted, x), step(original, x))


def test_rms_norm_keeps_torchs_default_eps(ao, device):
    original, converted, x = pair(ao, "rms norm", device)
    x = (x * 0.02).bfloat16()
    assert_near(step(converted.bfloat16(), x), step(original.bfloat16(), x))


def test_relu_keeps_any_layout_and_takes_any_dtype(ao, device):
    original, converted, x = pair(ao, "relu", device)
    for tensor in (x.transpose(1, 2), x.double(), x[0, 0, 0, 0]):
        actual, expected = step(converted, tensor), step(original, tensor)
        assert actual[0].stride() == expected[0].stride() and actual[1].equal(expected[1])


def small_model(ao, device):
    layers = [nn.Conv2d(32, 32, 3), nn.BatchNorm2d(32), nn.ReLU(True), nn.Flatten()]
    layers += [nn.Linear(32 * 49, 64), nn.LayerNorm(64), nn.RMSNorm(64)]
    return ao.convert(nn.Sequential(*layers).to(device)), torch.randn(IMAGE, device=device)


def test_training_compiles_to_one_graph(ao, device):
    model, x = small_model(ao, device)
    model[0].bias = None  # before a batch norm its gradient is rounding noise
    twin = copy.deepcopy(model)
    assert_near(step(torch.compile(twin, fullgraph=True), x), step(model, x))
    torch.testing.assert_close(twin.state_dict(), model.state_dict())


@torch.no_grad()
def test_a_compiled_model_sees_changed_weights(ao, device):
    model, x = small_model(ao, device)
    compiled = torch.compile(model.eval(), fullgraph=True)
    before = compiled(x)
    model[4].weight.normal_()
    assert relative_error(compiled(x), model(x)) < 0.01 < relative_error(before, model(x))


@pytest.mark.gpu
@torch.no_grad()
def test_a_model_replays_in_a_cuda_graph(ao):
    model, x = small_model(ao, "cuda")
    model.eval()(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = model(x)
    x.normal_()
    model[4].weight.normal_()
    expected = model(x)  # refreshes the quantized weights where the graph reads them
    graph.replay()
    assert_same(y, expected)
