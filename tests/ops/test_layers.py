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
    "conv replicate": (
        lambda: nn.Conv2d(32, 8, 3, padding=(1, 2), padding_mode="replicate"),
        IMAGE,
    ),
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
    trained = [parameter for parameter in layer.parameters() if parameter.requires_grad]
    return [y, *torch.autograd.grad((y * weights).sum(), [x, *trained])]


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
    assert type(converted) is type(original) and ao.conversion_report(converted).converted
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
    converted = ao.convert(copy.deepcopy(original), int8_backward=True)
    assert_near(step(converted, x), step(original, x), 0.04)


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
    sizes, own = [], {tensor.data_ptr() for tensor in (*layer.parameters(), *layer.buffers())}

    def note(tensor):
        if tensor.data_ptr() not in own:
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


def fused_step(layer):
    for parameter in layer.parameters():
        parameter.grad = torch.randn_like(parameter)
    torch.optim.AdamW(layer.parameters(), lr=0.5, fused=True).step()


def from_vector(layer):
    vector = nn.utils.parameters_to_vector(layer.parameters())
    vector.normal_()
    nn.utils.vector_to_parameters(vector, layer.parameters())


CHANGES = {
    "in place": lambda layer: layer.weight.mul_(2),
    "through data": lambda layer: layer.weight.data.add_(1),
    "new data": lambda layer: setattr(layer.weight, "data", -layer.weight.data),
    "through its storage": lambda layer: layer.weight.untyped_storage().fill_(0),
    "state dict": lambda layer: layer.load_state_dict(
        {k: -v for k, v in layer.state_dict().items()}
    ),
    "vector": from_vector,
    "fused optimizer": fused_step,
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("name", ["linear", "conv"])
@torch.no_grad()
def test_evaluation_uses_the_current_weights(ao, device, name, change):
    original, layer, x = pair(ao, name, device)
    for _ in range(2):
        layer.eval()(x)
        CHANGES[change](layer)
        original.load_state_dict(layer.state_dict())
        assert_same(layer(x), ao.convert(copy.deepcopy(original))(x))


@torch.no_grad()
def test_compiled_layers_use_their_own_parametrized_weights(ao):
    model = ao.convert(nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32)), include="0").eval()
    for layer in model:
        nn.utils.parametrizations.weight_norm(layer)
    compiled, x = torch.compile(model, backend="aot_eager", fullgraph=True), torch.randn(4, 32)
    for _ in range(2):
        assert_same(compiled(x), model(x))
        model[0].parametrizations.weight.original1.data.normal_()


def test_the_cached_operators_of_old_exported_programs_use_the_current_weights(ao, device):
    weight, x = torch.randn(8, 32, device=device), torch.randn(4, 32, device=device)
    q, scale = ao.quantize_int8(x, "row")
    for _ in range(2):
        y = torch.ops.archfit_ops.cached_linear(q, scale, weight, None, torch.bfloat16)
        assert_same(y, ao.int8_linear(q, scale, *ao.quantize_int8(weight, "row")))
        weight.data.normal_()


@pytest.mark.parametrize("name", ["linear", "conv"])
def test_a_weight_without_a_gradient_needs_no_saved_input(ao, device, name):
    original, converted, x = pair(ao, name, device)
    for layer in (original, converted):
        layer.weight.requires_grad_(False)
    assert saved_bytes(converted, x) == 0
    assert_near(step(converted, x), step(original, x))


@pytest.mark.parametrize("int8_backward", [False, True])
def test_rotation_lowers_the_error_of_outputs_and_gradients(ao, device, int8_backward):
    original, rotated, x = pair(ao, "linear", device, rotate=True, int8_backward=int8_backward)
    assert_near(step(rotated, x), step(original, x))
    x[..., 3] *= 100
    unrotated = ao.convert(copy.deepcopy(original), rotate=False, int8_backward=int8_backward)
    ordinary = torch.arange(96, device=device) != 3
    expected = step(original, x)[2][:, ordinary]
    errors = [relative_error(step(m, x)[2][:, ordinary], expected) for m in (rotated, unrotated)]
    # The int8 backward pass gives each column a scale of its own, and needs no help.
    assert max(errors) < 0.01 if int8_backward else errors[0] < 0.5 * errors[1]


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("mode", ["float32", "bfloat16", "autocast"])
@pytest.mark.parametrize("rotate", [False, True])
@pytest.mark.parametrize("name", [name for name in LAYERS if name.startswith(("linear", "conv"))])
def test_a_frozen_layer_follows_the_original(ao, device, name, rotate, mode):
    original, _, x = pair(ao, name, device)
    if mode == "bfloat16":
        original, x = original.bfloat16(), x.bfloat16()
    original.weight.requires_grad_(False)
    frozen, autocast = ao.freeze(copy.deepcopy(original), rotate=rotate), mode == "autocast"
    actual = step(frozen, x, autocast)
    assert_near(actual, step(original, x, autocast), 0.04)
    assert_same(actual[0], step(ao.convert(original, rotate=rotate), x, autocast)[0])
    assert saved_bytes(frozen, x) == 0


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_frozen_convolution_keeps_the_memory_format_of_its_weight(ao, device, layout):
    original, _, x = pair(ao, "conv", device)
    moved_after = ao.freeze(copy.deepcopy(original)).to(memory_format=layout)
    moved_before = ao.freeze(copy.deepcopy(original.to(memory_format=layout)))
    assert moved_after(x).stride() == moved_before(x).stride() == original(x).stride()
    assert moved_after.weight_int8.is_contiguous(memory_format=torch.channels_last)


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
    torch.compiler.reset()  # or another test's Sequential would make this one's shapes dynamic
    layers = [nn.Conv2d(32, 32, 3), nn.BatchNorm2d(32), nn.ReLU(True), nn.Flatten()]
    layers += [nn.Linear(32 * 49, 64), nn.LayerNorm(64), nn.RMSNorm(64)]
    return ao.convert(nn.Sequential(*layers).to(device), include="0"), torch.randn(
        IMAGE, device=device
    )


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
    model[4].weight.data.normal_()
    assert relative_error(compiled(x), model(x)) < 0.01 < relative_error(before, model(x))


@pytest.mark.gpu
@torch.no_grad()
def test_a_model_replays_in_a_cuda_graph(ao):
    model, x = small_model(ao, "cuda")
    model.eval()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = model(x)
    x.normal_()
    model[4].weight.data.normal_()
    graph.replay()
    assert_same(y, model(x))
