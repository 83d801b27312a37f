"""Fused models run fewer operators, and nothing else about them changes.

The CPU's operators are the separate steps themselves, so there the results must be the same bits.
"""

import copy
import inspect
import runpy

import pytest
import torch
from torch import nn
from torch.nn import functional

from support.copies import pickled
from support.fusion import assert_agree, both, operators_in, spoil
from support.references import assert_same, relative_error
from support.small_models import logits, tokens, transformers_model
from support.torch_features import torchscript

DECODER = {"norm_quantize": 4, "sibling_linears": 4, "activation_quantize": 2, "linear": 2}
DECODER |= {"quantize_linear": 2}
OPERATORS = {
    "llama": DECODER | {"norm": 1},
    "qwen3": DECODER | {"norm": 5},
    "gemma2": DECODER | {"norm": 5},
    "phi3": DECODER | {"norm": 1, "sibling_linears": 2, "linear": 4},
    "gpt2": {
        "norm_quantize": 2,
        "activation_quantize": 2,
        "linear": 4,
        "quantize_linear": 4,
        "norm": 3,
    },
    "bert": {
        "quantize_rotated": 4,
        "quantize_linear": 5,
        "sibling_linears": 2,
        "finished_linear": 2,
        "norm": 5,
    },
}


@pytest.mark.parametrize("family", OPERATORS)
def test_transformers_models(ao, device, family):
    fused, unfused = both(ao, transformers_model(family), device)
    actual, operators = operators_in(lambda: logits(fused, device))
    expected, separate = operators_in(lambda: logits(unfused, device))
    assert operators == OPERATORS[family] and set(separate) == {"quantize_linear"}
    assert_agree(actual, expected, exactly=family != "gpt2")  # whose GELU rounds at every step
    with torch.inference_mode():
        assert_same(logits(fused, device), actual)


def test_a_fused_model_looks_copies_and_pickles_as_before(ao):
    fused, unfused = both(ao, transformers_model("gpt2"))
    assert repr(fused) == repr(unfused) and list(fused.state_dict()) == list(unfused.state_dict())
    assert ao.conversion_report(fused).converted == ao.conversion_report(unfused).converted
    for ours, theirs in zip(fused.modules(), unfused.modules(), strict=True):
        assert type(ours) is type(theirs)
        assert inspect.signature(ours.forward) == inspect.signature(theirs.forward)
    unpickled = pickled(fused)
    expected, operators = operators_in(lambda: logits(fused))
    for twin in copy.deepcopy(fused), unpickled:
        actual, again = operators_in(lambda twin=twin: logits(twin))
        assert actual.equal(expected) and again == operators
    ao.freeze(fused, fuse=False)
    assert set(operators_in(lambda: logits(fused))[1]) == {"quantize_linear"}


def test_the_report_says_what_is_fused_and_why_the_rest_is_not(ao):
    model = ao.freeze(transformers_model("llama").bfloat16(), skip=iter(["model.layers.0"]))
    report, mlp = ao.conversion_report(model), "model.layers.1.mlp"
    assert not [name for name in report.fused if name.startswith("model.layers.0")]
    assert "share a quantization" in report.fused["model.layers.1.self_attn"]
    assert f"{mlp}: an MLP whose activation quantizes" in repr(report) and not report.unfused
    with model.get_submodule(mlp).act_fn.register_forward_hook(lambda *call: None):
        assert "its act_fn" in ao.conversion_report(model).unfused[mlp]
    assert "it is torch.float32" in ao.conversion_report(model.float()).unfused[mlp]
    report = ao.conversion_report(ao.freeze(model, fuse=False))
    assert "fuse=False" in report.unfused[mlp] and not report.fused
    layers = ao.freeze(nn.Sequential(nn.Linear(32, 32), nn.ReLU()), include="0")
    assert "no steps that can be merged" in ao.conversion_report(layers).unfused[""]


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@torch.no_grad()
def test_patches_are_one_float_matmul(ao, device, layout):
    original = nn.Sequential(nn.Conv2d(3, 32, (4, 8), (4, 8)), nn.Conv2d(32, 64, 3))
    original.to(device, torch.bfloat16)
    model = ao.freeze(copy.deepcopy(original))
    assert ao.conversion_report(model).fused == {"0": "patches in one float matmul"}
    x = torch.randn(2, 3, 18, 35, device=device).to(torch.bfloat16, memory_format=layout)
    actual, expected = model[0](x), original[0](x)
    assert relative_error(actual, expected) < 0.005 and actual.stride() == expected.stride()


@pytest.mark.parametrize("family", ["qwen3", "bert"])
@pytest.mark.parametrize("register", ["register_forward_hook", "register_forward_pre_hook"])
def test_a_hook_on_any_module_sees_and_changes_what_it_would(ao, family, register):
    models = both(ao, transformers_model(family, num_hidden_layers=1))
    layer = "model.layers.0" if family == "qwen3" else "bert.encoder.layer.0"
    for name, _ in models[0].get_submodule(layer).named_modules(prefix=layer):
        with (
            getattr(models[0].get_submodule(name), register)(spoil),
            getattr(models[1].get_submodule(name), register)(spoil),
        ):
            assert logits(models[0]).equal(logits(models[1])), name


def test_a_global_hook_sees_every_call(ao):
    called = []
    for model in both(ao, transformers_model("llama")):
        with nn.modules.module.register_module_forward_hook(lambda *_: called.append(1)):
            logits(model)
        called.append(0)
    assert called[: len(called) // 2] == called[len(called) // 2 :]


class Three(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = (nn.Linear(32, 32) for _ in range(3))
        self.norm, self.act, self.drop = nn.LayerNorm(32), nn.ReLU(inplace=True), nn.Dropout(0.5)

    def forward(self, x):
        return self.a(x) + self.b(x) * self.c(x)


class WritesBetween(Three):
    def forward(self, x):
        first = self.a(x)
        x.data.mul_(-2)
        return first + self.b(x)


class WritesThroughAnAlias(Three):
    def forward(self, x):
        alias, first = x.view(-1), self.a(x)
        alias[::2] = 3
        second = self.b(x)
        alias += 1
        return first + second + self.c(x)


class WritesInAChild(Three):
    def forward(self, x):
        return self.a(x) + self.act(x) + self.b(x)


class WritesInABranch(Three):
    def forward(self, x):
        first = self.a(x)
        if not self.training:
            x *= 2
        return first + self.b(x)


class WritesInAnotherMethod(Three):
    def forward(self, x):
        return self.a(x) + self.b(x) if self.training else self.evaluate(x)

    def evaluate(self, x):
        return self.a(x) + self.b(x.neg_())


class WritesInAnUnusedValue(Three):
    def forward(self, x):
        _ = x.neg_()
        return self.b(self.act(self.a(x)))


class WritesInAProperty(Three):
    @property
    def negated(self):
        return self.kept.neg_()

    def forward(self, x):
        self.kept = x
        return self.a(x) + self.negated + self.b(x)


class Rebinds(Three):
    def forward(self, x):
        x = self.a(x)
        return self.b(x) + x


class WritesAfterItsNorm(Three):
    def __init__(self):
        super().__init__()
        self.inner = Three()

    def forward(self, x):
        x = self.norm(x)
        x.data.neg_()
        return self.inner(x)


class WritesOnEntry(Three):
    def forward(self, x):
        x.data.neg_()
        return self.a(x) + self.b(x)


class HandsOverToAWriter(WritesAfterItsNorm):
    def __init__(self):
        super().__init__()
        self.inner = WritesOnEntry()

    def forward(self, x):
        return self.inner(self.norm(x))


class GatesByItsOwnResult(Three):
    def __init__(self):
        super().__init__()
        self.act = nn.SiLU(inplace=True)

    def forward(self, x):
        hidden = self.a(x)
        return self.b(self.act(hidden) * hidden)


class BroadcastsItsGate(Three):
    def __init__(self):
        super().__init__()
        self.a = nn.Linear(32, 1)

    def forward(self, x):
        return self.c(self.act(self.a(x)) * self.b(x))


class Drops(Three):
    def forward(self, x):
        return self.b(self.drop(self.act(self.a(x))))


@pytest.mark.parametrize(
    "cls", [Three, *Three.__subclasses__(), HandsOverToAWriter], ids=lambda cls: cls.__name__
)
@pytest.mark.parametrize("training", [False, True])
@torch.inference_mode()
def test_a_changed_input_is_quantized_again(ao, cls, training):
    x, results = torch.randn(5, 32).bfloat16(), []
    for model in both(ao, cls()):
        torch.manual_seed(0)
        results.append(model.train(training)(x.clone()))
    assert_same(*results)


@torch.no_grad()
def test_any_module_can_share_and_a_failed_call_leaves_nothing_behind(ao):
    (fused, unfused), x = both(ao, Three()), torch.randn(5, 32).bfloat16()
    assert operators_in(lambda: fused(x))[1] == {"quantize_rotated": 1, "sibling_linears": 1}
    with pytest.raises(ValueError, match="must be"):
        fused(x[:, :16])
    fused.a(x)
    x.data.neg_()
    assert_same(fused.b(x), unfused.b(x))


@pytest.mark.parametrize("loaded", ["*", "+"])
@torch.no_grad()
def test_source_that_was_edited_after_its_import_is_not_believed(ao, tmp_path, loaded):
    source = "def forward(self, x):\n    return self.c(self.act(self.a(x)) {} self.b(x))\n"
    (file := tmp_path / "edited.py").write_text(source.format(loaded))
    model, forward = Three(), runpy.run_path(str(file))["forward"]
    model.__class__ = type("Edited", (nn.Module,), {"forward": forward})
    file.write_text(source.format("*"))
    (fused, unfused), x = both(ao, model), torch.randn(5, 32).bfloat16()
    y, operators = operators_in(lambda: fused(x))
    assert_same(y, unfused(x))
    assert ("activation_quantize" in operators) == (loaded == "*")


@pytest.mark.parametrize(
    ("family", "module", "method"),
    [
        ("gpt2", "transformer.h.0.ln_2", "forward"),
        ("gpt2", "transformer.h.0.mlp.dropout", "forward"),
        ("bert", "bert.encoder.layer.0.output.LayerNorm", "forward"),
        ("llama", "model.layers.0.mlp.act_fn", "forward"),
        ("gemma2", "model.norm", "_norm"),
    ],
)
def test_a_method_that_is_patched_on_its_class_runs(ao, monkeypatch, family, module, method):
    frozen_before, unfused = both(ao, transformers_model(family, activation_function="relu"))
    cls = type(unfused.get_submodule(module))
    original = getattr(cls, method)
    monkeypatch.setattr(cls, method, lambda self, x: original(self, x) + 1)
    for fused in frozen_before, ao.freeze(copy.deepcopy(unfused)):
        assert_same(logits(fused), logits(unfused))


@pytest.mark.filterwarnings("ignore")  # torch deprecates TorchScript
@torch.no_grad()
def test_scripted_children_and_tracing(ao):
    model, x = Three(), torch.randn(5, 32).bfloat16()
    model.scripted = torchscript().script(nn.Tanh())
    ao.convert(copy.deepcopy(model))
    fused, unfused = both(ao, model)
    assert_same(torchscript().trace(fused, x)(x), unfused(x))


@torch.no_grad()
def test_vmap(ao):
    (fused, unfused), x = both(ao, Three()), torch.randn(5, 32).bfloat16()
    assert_same(torch.vmap(fused)(x[None])[0], unfused(x))


@torch.no_grad()
def test_a_norm_keeps_the_order_of_a_permuted_input(ao):
    x = torch.randn(2, 5, 64).bfloat16().transpose(0, 1)
    fused, unfused = (model.model.norm(x) for model in both(ao, transformers_model("llama")))
    assert fused.stride() == unfused.stride()


def test_convert_fuses_only_norms_and_gives_back_those_it_skips(ao):
    _, model = both(ao, transformers_model("llama"))
    fused = ao.conversion_report(ao.convert(model)).fused
    assert len(fused) == 5 and all(name.endswith("norm") for name in fused)
    assert "model.norm" not in ao.conversion_report(ao.convert(model, skip=["model.norm"])).fused


def test_adapters_gradients_and_autocast(ao, device):
    pytest.importorskip("peft")
    from peft import LoraConfig, get_peft_model

    results = []
    for model in both(ao, transformers_model("llama"), device):
        torch.manual_seed(0)
        config = LoraConfig(target_modules=["k_proj", "up_proj"], init_lora_weights=False)
        model, ids = get_peft_model(model, config), tokens().to(device)
        model(input_ids=ids, labels=ids).loss.backward()
        gradients = torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad])
        with torch.autocast(device, torch.float16):
            cast = logits(model, device)
        results.append((logits(model, device), cast, gradients))
    for actual, expected in zip(*results, strict=True):
        assert relative_error(actual, expected) <= (0.05 if actual.is_cuda else 0)


def test_gradient_checkpointing_still_runs_each_layer_twice(ao):
    model, _ = both(ao, transformers_model("llama"))
    model.train().gradient_checkpointing_enable()
    _, operators = operators_in(lambda: model(tokens(), labels=tokens()).loss.backward())
    assert operators["linear"] == 2 * 14


@pytest.mark.gpu
@torch.no_grad()
def test_a_fused_model_replays_in_a_cuda_graph(ao):
    model, _ = both(ao, transformers_model("llama"), "cuda")
    ids = tokens().cuda()[:, :1]
    model(ids)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = model(ids).logits
    ids += 1
    graph.replay()
    assert_same(y, model(ids).logits)


@torch.no_grad()
def test_fused_classes_do_not_share_a_limit_on_compilations(ao):
    model, _ = both(ao, transformers_model("llama"))
    layer, x, graphs = model.model.layers[0], torch.randn(3, 64).bfloat16(), []
    with torch._dynamo.config.patch(cache_size_limit=1):
        for module in layer.input_layernorm, layer.mlp:
            torch.compile(module, backend=lambda graph, _: graphs.append(graph) or graph)(x)
    assert len(graphs) == 2


class SwitchedNorm(nn.LayerNorm):
    """Like timm's, it has another way to work."""

    halves = False

    def forward(self, x):
        if self.halves:
            x = x / 2
        else:
            x = functional.layer_norm(x, self.normalized_shape, self.weight, self.bias, self.eps)
        return x


class NormOfItsOwn(nn.LayerNorm):
    def forward(self, x):
        return Lookalike.layer_norm(x, self.normalized_shape, self.weight, self.bias, self.eps)


class Lookalike:
    @staticmethod
    def layer_norm(x, *_):
        return -x


class NormThenMlp(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.norm, self.mlp = norm(32), Three()

    def forward(self, x):
        return self.mlp(self.norm(x))


@torch.no_grad()
@pytest.mark.parametrize("norm", [SwitchedNorm, NormOfItsOwn])
def test_a_subclass_of_layer_norm_is_fused_only_while_it_is_one(ao, device, norm):
    fused, unfused = both(ao, NormThenMlp(norm), device)
    x = torch.randn(5, 32, device=device).bfloat16()
    for halves in (False, True, False):
        fused.norm.halves = unfused.norm.halves = halves
        y, operators = operators_in(lambda: fused(x))
        assert_agree(y, unfused(x))
        assert operators["norm_quantize"] == (norm is SwitchedNorm and not halves)


class ActivatesWhenCalled:
    def __call__(self, x):
        return super().__call__(x).relu_()


class ComputesItsWeight:
    @property
    def weight(self):
        return nn.Module.__getattr__(self, "weight") * 2


class ComputesItsBias:
    def __getattr__(self, name):
        value = super().__getattr__(name)
        return value + 2 if name == "bias" else value


class NormAndTwoLinears(nn.Module):
    def __init__(self, norm, linear):
        super().__init__()
        self.norm, self.mlp = norm(32), Mlp(linear)

    def forward(self, x):
        return self.mlp(self.norm(x))


class Mlp(nn.Module):
    def __init__(self, linear):
        super().__init__()
        self.up, self.act, self.down = linear(32, 64), nn.GELU(), linear(64, 32)

    def forward(self, x):
        return self.down(self.act(self.up(x)))


@torch.no_grad()
@pytest.mark.parametrize("base", [nn.LayerNorm, nn.Linear])
@pytest.mark.parametrize("mixin", [ActivatesWhenCalled, ComputesItsWeight, ComputesItsBias])
@pytest.mark.filterwarnings("ignore:.*int8")
def test_what_a_subclass_does_outside_forward_still_counts(ao, device, mixin, base):
    classes = {
        nn.LayerNorm: nn.LayerNorm,
        nn.Linear: nn.Linear,
        base: type("Own", (mixin, base), {}),
    }
    model = NormAndTwoLinears(*classes.values()).to(device, torch.bfloat16).eval()
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.3)
    x = torch.randn(5, 32, device=device).bfloat16()
    expected = model(x).float()
    error = ao.freeze(model, include="*")(x).float() - expected
    assert error.norm() < 0.05 * expected.norm()


def test_a_linear_that_computes_its_weight_stays_in_float(ao):
    model = Mlp(nn.Linear)
    model.up = type("Own", (ComputesItsWeight, nn.Linear), {})(32, 64)
    assert "up: its class computes its weight" in str(
        ao.conversion_report(ao.freeze(model, include="*"))
    )


class WritesWhenSwitched(nn.LayerNorm):
    in_place = True

    def forward(self, x):
        if self.in_place:
            return x.neg_()
        return functional.layer_norm(x, self.normalized_shape, self.weight, self.bias, self.eps)


class NormBetweenSiblings(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.norm, self.k = nn.Linear(32, 32), WritesWhenSwitched(32), nn.Linear(32, 32)

    def forward(self, x):
        q = self.q(x)
        normalized = self.norm(x)
        k = self.k(x)
        return q + normalized + k


@torch.no_grad()
def test_siblings_share_nothing_across_a_norm_that_is_switched_to_something_else(ao, device):
    fused, unfused = both(ao, NormBetweenSiblings(), device)
    x = torch.randn(5, 32, device=device).bfloat16()
    assert_agree(fused(x.clone()), unfused(x.clone()))


class EveryPattern(nn.Module):
    def __init__(self):
        pytest.importorskip("transformers")
        from transformers.activations import NewGELUActivation
        from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
        from transformers.models.llama.modeling_llama import LlamaRMSNorm

        super().__init__()
        norms = LlamaRMSNorm(64), GemmaRMSNorm(64), nn.RMSNorm(64), nn.LayerNorm(64)
        acts = nn.SiLU(), nn.GELU(), nn.GELU("tanh"), NewGELUActivation()
        self.norms, self.acts = nn.ModuleList(norms), nn.ModuleList(acts)
        self.gates, self.ups = (nn.ModuleList(nn.Linear(64, 2048) for _ in acts) for _ in range(2))
        self.downs = nn.ModuleList(nn.Linear(2048, 64) for _ in acts)

    def forward(self, x):
        for i, norm in enumerate(self.norms):
            y = norm(x)
            hidden = self.acts[i](self.gates[i](y))
            x = (x if i < 3 else y) + self.downs[i](hidden if i % 2 else hidden * self.ups[i](y))
        return x


@torch.no_grad()
def test_inductor_fuses_norms_activations_twins_and_residuals(ao, device):
    fused, unfused = both(ao, EveryPattern(), device)
    options = {"fx_graph_cache": False, "implicit_fallbacks": False}
    compiled = torch.compile(fused, fullgraph=True, options=options)
    x = torch.randn(2, 9, 64, device=device).bfloat16()
    torch._dynamo.mark_dynamic(x, 1)
    assert_agree(compiled(x), unfused(x), exactly=False)
    assert operators_in(lambda: compiled(x))[1] == {
        "add_norm_quantize": 4,
        "activation_quantize": 4,
        "sibling_linears": 2,
        "linear": 6,
    }


class DiffusionPatterns(nn.Module):
    """A UNet's residual block, a ConvNeXt's, and a modulated one with a parallel MLP."""

    def __init__(self):
        super().__init__()
        self.group_norm, self.conv = nn.GroupNorm(4, 32), nn.Conv2d(32, 32, 3)
        self.depthwise, self.norm = nn.Conv2d(32, 32, 3, groups=32), nn.LayerNorm(32)
        self.geglu, self.down = nn.Linear(32, 128), nn.Linear(64, 32)
        self.up, self.out = nn.Linear(32, 64), nn.Linear(96, 32)
        self.modulations = nn.ModuleList(nn.Linear(128, 64) for _ in range(2))

    def forward(self, image, terms):
        terms = torch.cat([layer(functional.silu(terms)) for layer in self.modulations], -1)
        shift, gate, scale, offset = terms[:, None].chunk(4, -1)
        image = self.conv(functional.silu(self.group_norm(image + shift.mT[..., None])))
        values, gates = self.geglu(self.norm(self.depthwise(image).permute(0, 2, 3, 1))).chunk(
            2, -1
        )
        branch = self.down(values * functional.gelu(gates)).flatten(1, 2)
        x = branch.flip(1) + gate * branch
        hidden = self.up(functional.layer_norm(x, [32]) * (1 + scale) + offset)
        return x + self.out(torch.cat([branch, functional.gelu(hidden, approximate="tanh")], -1))


@torch.no_grad()
def test_inductor_fuses_the_patterns_of_diffusion_and_vision(ao, device):
    fused, unfused = both(ao, DiffusionPatterns().to(memory_format=torch.channels_last), device)
    options = {"fx_graph_cache": False, "implicit_fallbacks": False}
    compiled = torch.compile(fused, fullgraph=True, options=options)
    image = torch.randn(2, 7, 9, 32, device=device).bfloat16().permute(0, 3, 1, 2)
    inputs = image, torch.randn(2, 128, device=device).bfloat16()
    assert_agree(compiled(*inputs), unfused(*inputs), exactly=False)
    assert operators_in(lambda: compiled(*inputs))[1] == {
        "group_norm_quantize": 1,
        "conv2d": 1,
        "add_norm_quantize": 2,
        "activation_quantize": 3,
        "linear": 6,
    }


class ValuesWithTwoRoles(nn.Module):
    def __init__(self):
        super().__init__()
        self.depthwise, self.conv = nn.Conv2d(32, 32, 1, groups=32), nn.Conv2d(32, 32, 1)
        self.linear, self.vector = nn.Linear(32, 32), nn.Parameter(torch.randn(32))

    def forward(self, image):
        pixels = self.depthwise(image).permute(0, 2, 3, 1)
        total = self.linear(functional.layer_norm(pixels, [32]) * pixels) + self.vector
        image = self.conv(functional.group_norm(image, 4, self.vector, self.vector))
        return self.linear(functional.layer_norm(total, [32]) * total), image


@torch.no_grad()
def test_inductor_keeps_both_roles_of_a_value(ao):
    fused, unfused = both(ao, ValuesWithTwoRoles())
    image = torch.randn(2, 3, 3, 32).bfloat16().permute(0, 3, 1, 2)
    results = torch.compile(fused, fullgraph=True, options={"fx_graph_cache": False})(image)
    for actual, expected in zip(results, unfused(image), strict=True):
        assert_agree(actual, expected, exactly=False)


def test_t5s_norm_is_one_kernel(ao, device):
    t5 = pytest.importorskip("transformers.models.t5.modeling_t5")
    fused, unfused = both(ao, nn.Sequential(nn.Linear(64, 64), t5.T5LayerNorm(64)), device)
    x = torch.randn(3, 64, device=device, dtype=torch.bfloat16)
    with torch.no_grad():
        actual, operators = operators_in(lambda: fused(x))
        assert operators == {"quantize_linear": 1, "norm": 1}
        assert_agree(actual, unfused(x))
        assert_same(fused[1](x.float()), unfused[1](x.float()))  # as after its float32 layers
