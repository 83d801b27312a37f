import copy
import gc
import io
import operator
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations, prune

from support.copies import pickled
from support.references import assert_same, relative_error
from support.small_models import image_model, images
from support.torch_features import STRICT_EXPORT, torchscript

pytestmark = pytest.mark.filterwarnings("ignore:only .* parameters are in int8 layers")


def held_bytes(layer):
    tensors = [*layer.parameters(), *layer.buffers(), *vars(layer).values()]
    return sum(t.untyped_storage().nbytes() for t in tensors if isinstance(t, torch.Tensor))


@pytest.mark.parametrize(
    ("make", "shape"),
    [(lambda: nn.Linear(128, 512), (2, 128)), (lambda: nn.Conv2d(32, 64, 3), (2, 32, 4, 4))],
)
def test_a_layer_holds_half_its_bf16_bytes(ao, device, make, shape):
    layer = make().to(device, torch.bfloat16)
    before, weight = held_bytes(layer), weakref.ref(layer.weight.untyped_storage())
    ao.freeze(layer)(torch.randn(shape, device=device).bfloat16())
    assert held_bytes(layer) <= 0.52 * before
    assert weight() is None


def test_each_float_weight_goes_before_the_next_is_quantized(ao, monkeypatch):
    model, steps = nn.Sequential(*(nn.Linear(8, 8) for _ in range(3))), ao.models.freeze_layers
    weights, alive = [weakref.ref(layer.weight) for layer in model], []
    quantize = steps.quantize_weight

    def counting(*arguments):
        alive.append(sum(weight() is not None for weight in weights))
        return quantize(*arguments)

    monkeypatch.setattr(steps, "quantize_weight", counting)
    ao.freeze(model, include="0")
    assert alive == [3, 2, 1]


@pytest.mark.gpu
def test_a_model_is_frozen_onto_the_gpu_without_fitting_there(ao):
    model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(32)), nn.LayerNorm(1024))
    x, bf16_bytes = torch.randn(4, 1024).bfloat16(), 32 * 2 * 1024**2
    on_cpu = ao.freeze(copy.deepcopy(model.bfloat16()), include="0")
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    ao.freeze(model, include="0", device="cuda")
    assert torch.cuda.max_memory_allocated() - before < 0.56 * bf16_bytes
    assert all(tensor.is_cuda for tensor in model.state_dict().values())
    assert_same(model[:-1](x.cuda()), on_cpu[:-1](x))


def test_a_failure_part_way_leaves_a_working_model(ao, monkeypatch):
    model, x, steps = image_model(), images(), ao.models.freeze_layers
    expected, whole = model(x), ao.freeze(copy.deepcopy(model), include="0")
    quantize = steps.quantize_weight

    def failing(weight, rotate):
        if weight.dim() == 2:
            raise MemoryError
        return quantize(weight, rotate)

    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(steps, "quantize_weight", failing)
        ao.freeze(model, include="0")
    assert ao.conversion_report(model).frozen == {"0"}
    assert relative_error(model(x), expected) < 0.02
    assert_same(ao.freeze(model)(x), whole(x))


def test_mistakes_change_nothing(ao):
    model = image_model()
    with pytest.raises(TypeError, match=r"freeze takes a torch\.nn\.Module, not OrderedDict"):
        ao.freeze(model.state_dict())
    with pytest.raises(ValueError, match="'9', which matches nothing"):
        ao.freeze(model, skip="9")
    with pytest.raises(TypeError, match="rotate must be True or False"):
        ao.freeze(model, "0", "3")
    model[5].weight.data[0, 0] = torch.nan
    with pytest.raises(ValueError, match="the weight of 5 has NaN"):
        ao.freeze(model)
    assert type(model[0]) is nn.Conv2d
    with pytest.raises(ValueError, match="3 is already frozen with rotate=True"):
        ao.freeze(ao.freeze(image_model(), include="0"), rotate=False)


def test_shared_modules_tied_weights_and_hooks(ao):
    shared, tied, to_table, table = *(nn.Linear(8, 8) for _ in range(3)), nn.Embedding(8, 8)
    tied.weight, to_table.weight, calls = shared.weight, table.weight, []
    shared.register_forward_hook(lambda *_: calls.append(1))
    model = ao.freeze(nn.Sequential(table, shared, tied, shared, to_table), include="*")
    model(torch.arange(4))
    assert model[1] is model[3] and calls == [1, 1]
    assert tied.weight_int8 is shared.weight_int8
    assert to_table.weight is table.weight
    assert ao.conversion_report(model).left == {
        "4": "its weight is tied to 0, which stays in float"
    }


def test_a_weight_that_is_computed_stays_in_float(ao):
    class Doubling(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    patched = nn.Linear(8, 8)
    patched.forward = lambda x: -nn.Linear.forward(patched, x)
    pruned = prune.l1_unstructured(nn.Linear(8, 8), "weight", 0.5)
    model = nn.Sequential(Doubling(8, 8), parametrizations.weight_norm(nn.Linear(8, 8)))
    model, x = model.extend([pruned, patched]), torch.randn(2, 8)
    expected = model(x)
    assert_same(ao.freeze(model)(x), expected)
    assert list(ao.conversion_report(model).left.values()) == [
        "Doubling is a subclass, which may compute something else",
        "it is parametrized",
        "a hook computes its weight",
        "its forward method has been replaced",
    ]


def test_a_converted_model_can_be_frozen_and_converting_it_again_changes_nothing(ao):
    model, x = image_model(), images()
    expected = ao.freeze(copy.deepcopy(model), skip="5", include="0")(x)
    assert_same(ao.freeze(ao.convert(model), skip="5", include="0")(x), expected)
    assert_same(ao.convert(model, skip="5")(x), expected)
    assert ao.conversion_report(model).frozen == {"0", "3"}


class Borrower(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.conv = nn.Linear(72, 72), nn.Conv2d(2, 2, 1)

    def forward(self, x):
        weight = self.linear.weight
        x = x.to(weight.device, weight.dtype).view(-1, weight.shape[1])
        x = functional.linear(x @ weight, weight[:36].repeat(2, 1)) + self.linear(x)
        return functional.conv2d(x.view(-1, 2, 6, 6), self.conv.weight)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_parent_that_reads_the_weight_gets_its_values(ao, device, dtype, mode):
    original, x = Borrower(), torch.randn(4, 72)
    frozen = ao.freeze(copy.deepcopy(original), include="*").to(device, dtype)
    with mode():
        y = frozen(x)
    assert (y.dtype, y.device.type) == (dtype, device)
    assert relative_error(y.cpu(), original(x)) < 0.025


def test_such_a_parent_compiles_and_passes_gradients(ao):
    original, x = Borrower(), torch.randn(4, 72, requires_grad=True)
    frozen = ao.freeze(copy.deepcopy(original), include="*")
    (expected,) = torch.autograd.grad(original(x).square().sum(), x)
    for model in (frozen, torch.compile(frozen, backend="aot_eager", fullgraph=True)):
        assert relative_error(torch.autograd.grad(model(x).square().sum(), x)[0], expected) < 0.03


def test_copies_of_the_weight_are_ordinary(ao):
    weight = ao.freeze(nn.Linear(4, 2)).weight
    torch.save(weight, file := io.BytesIO())
    saved = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    for values in (weight.clone(), weight.double(), copy.deepcopy(weight), saved):
        assert type(values) is torch.Tensor
        assert values.tolist() == weight.tolist() == weight.detach().numpy().tolist()
        values.zero_()
    assert weight.any()


def test_the_weight_lends_no_memory(ao):
    weight, other = ao.freeze(nn.Linear(4, 2)).weight, nn.Linear(4, 2)
    with pytest.raises(RuntimeError, match=r"use weight\.clone"):
        torch.from_dlpack(weight)
    if not hasattr(torch._C, "_set_storage_data_ptr_access_error_msg"):
        pytest.skip("this torch cannot guard a storage")
    other.weight.data = weight.data
    with pytest.raises(RuntimeError, match=r"use weight\.clone"):
        other(torch.ones(4))


ONES = torch.ones(8, 8)
WRITES = {
    "data +=": lambda m: operator.iadd(m.weight.data, 1),
    "data =": lambda m: setattr(m.weight, "data", ONES),
    "copy_": lambda m: m.weight.copy_(ONES),
    "an element": lambda m: operator.setitem(m.weight, (0, 0), 1),
    "a mask": lambda m: operator.setitem(m.weight.data, ONES > 0, 1),
    "a view": lambda m: m.weight.detach().T[:2].mul_(2),
    "a chunk": lambda m: m.weight.chunk(2)[1].zero_(),
    "out=": lambda m: torch.add(ONES, ONES, out=m.weight),
    "foreach": lambda m: torch._foreach_add_([m.weight], 1),
    "numpy": lambda m: m.weight.numpy().fill(1),
    "assignment": lambda m: setattr(m, "weight", nn.Parameter(ONES)),
    "integers": lambda m: setattr(m, "weight", ONES.char()),
    "del": lambda m: delattr(m, "weight"),
    "init": lambda m: nn.init.orthogonal_(m.weight),
    "reset_parameters": lambda m: m.reset_parameters(),
    "requires_grad_": lambda m: m.weight.requires_grad_(),
    "requires_grad =": lambda m: setattr(m.weight, "requires_grad", True),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("write", WRITES)
def test_writing_to_the_weight_is_refused(ao, write, mode):
    if write == "integers" and torch.__version__ < "2.5":
        pytest.skip("this torch assigns a buffer without calling register_buffer")
    layer = ao.freeze(nn.Linear(8, 8))
    expected = layer(ONES)
    with (
        mode(),
        pytest.raises(
            (RuntimeError, ValueError), match=r"frozen.*Change the float model|read-only"
        ),
    ):
        WRITES[write](layer)
    assert_same(layer(ONES), expected)


def test_a_weight_that_was_forced_in_is_refused_at_the_next_call(ao):
    layer = ao.freeze(nn.Linear(8, 8))
    layer._buffers["weight"] = ONES.char()  # as an assignment does in torch 2.4
    with pytest.raises(RuntimeError, match=r"frozen.*Change the float model"):
        layer(ONES)


@pytest.mark.parametrize(
    "cast", [lambda m: m.half(), lambda m: m.to(torch.bfloat16), lambda m: m.type(torch.float16)]
)
def test_a_cast_leaves_the_integers_and_scales_alone(ao, device, cast):
    layer = nn.Linear(64, 8, bias=False)
    layer.weight.data *= 1e-6  # whose scales float16 would round to 0
    before = copy.deepcopy(ao.freeze(layer).state_dict())
    cast(layer.to(device))
    torch.testing.assert_close(layer.state_dict(), before, rtol=0, atol=0, check_device=False)
    assert layer.weight.dtype == cast(nn.Linear(1, 1)).weight.dtype
    assert layer.weight.device.type == device


def test_deepcopy_and_pickle(ao, device):
    with torch.inference_mode():
        model, x = ao.freeze(image_model().to(device), skip="5", include="0"), images(device)
    for twin in (pickled(model), copy.deepcopy(model)):
        assert twin[3].weight_int8.data_ptr() != model[3].weight_int8.data_ptr()
        with torch.no_grad():
            assert_same(twin(x), model(x))


def test_compiles_to_one_graph(ao, device):
    model = ao.freeze(image_model().to(device), include="0")
    compiled, x = torch.compile(model, fullgraph=True), images(device).requires_grad_()
    for actual, expected in zip(
        *((m(x), *torch.autograd.grad(m(x).sum(), x)) for m in (compiled, model)), strict=True
    ):
        assert relative_error(actual, expected) < 0.01
    with torch.no_grad():
        compiled(x)
        model.load_state_dict(ao.freeze(image_model(), include="0").state_dict())
        assert relative_error(compiled(x), model(x)) < 0.01


def test_compiles_with_every_size_dynamic(ao, device):
    model, x = ao.freeze(image_model().to(device), include="0"), images(device).requires_grad_()
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    actual, expected = (torch.autograd.grad(m(x).sum(), x)[0] for m in (compiled, model))
    assert relative_error(actual, expected) < 0.01


@pytest.mark.parametrize("strict", [False, pytest.param(True, marks=STRICT_EXPORT)])
def test_exports_with_int8_weights(ao, device, strict):
    model, x = ao.freeze(image_model().to(device), include="0"), images(device)
    shapes = [{0: torch.export.Dim("batch", min=2, max=64)}]
    torch.export.save(
        torch.export.export(model, (x,), dynamic_shapes=shapes, strict=strict), file := io.BytesIO()
    )
    program = torch.export.load(io.BytesIO(file.getvalue()))
    assert_same(program.module()(x[:3]), model(x[:3]))
    large = [tensor for tensor in program.state_dict.values() if tensor.numel() > 100]
    assert [tensor.dtype for tensor in large] == [torch.int8] * 3


class Residual(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer, self.relu = layer, nn.ReLU(inplace=True)

    def forward(self, x):
        return x + self.relu(self.layer(x))


@pytest.mark.filterwarnings("ignore")  # torch deprecates TorchScript
@pytest.mark.parametrize("verb", ["freeze", "convert"])
@pytest.mark.parametrize("is_conv", [False, True])
@pytest.mark.parametrize(
    "how", ["export", pytest.param("strict export", marks=STRICT_EXPORT), "decomposed", "trace"]
)
def test_a_recorded_graph_has_the_whole_gradient_or_raises(ao, verb, is_conv, how):
    model = Residual(nn.Conv2d(16, 16, 1) if is_conv else nn.Linear(16, 16))
    model = getattr(ao, verb)(model, include="layer")
    x = torch.randn(2, 16, 3, 16, requires_grad=True)
    (expected,) = torch.autograd.grad(model(x).sum(), x)
    with torch.no_grad():
        assert_same(torch.compile(model, fullgraph=True, backend="eager")(x), model(x))
    torch.compiler.reset()
    for with_gradients in (False, True):
        with torch.set_grad_enabled(with_gradients):
            if how == "trace":
                graph = torchscript().trace(model, x.clone(), check_trace=False)
            else:
                program = torch.export.export(model, (x.detach(),), strict=how == "strict export")
                graph = (program.run_decompositions() if how == "decomposed" else program).module()
        assert_same(graph(x).detach(), model(x).detach())
        try:
            assert_same(torch.autograd.grad(graph(x).sum(), x)[0], expected)
        except RuntimeError as error:
            assert "has no gradient" in str(error)


@pytest.mark.gpu
@torch.no_grad()
def test_a_cuda_graph_needs_no_warm_up(ao):
    model, x, graph = (
        ao.freeze(image_model().cuda(), include="0"),
        images("cuda"),
        torch.cuda.CUDAGraph(),
    )
    with torch.cuda.graph(graph):
        y = model(x)
    x.normal_()
    model.load_state_dict(ao.freeze(image_model(), include="0").state_dict())
    graph.replay()
    assert_same(y, model(x))


@pytest.mark.gpu
@torch.no_grad()
def test_compiles_with_cuda_graphs(ao):
    model = ao.freeze(image_model().cuda(), include="0")
    compiled = torch.compile(model, mode="reduce-overhead", fullgraph=True)
    for _ in range(4):
        x = images("cuda")
        assert relative_error(compiled(x), model(x)) < 0.01
