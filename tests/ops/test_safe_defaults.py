"""With no arguments and no data, neither freeze nor convert ruins a model; compare shows that."""

import copy
import dataclasses
import itertools
import statistics
from pydoc_data.topics import topics

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from support.images import ResidualNet, with_trained_norms
from support.references import assert_same, relative_error
from support.small_models import tokens, transformers_model

pytestmark = pytest.mark.filterwarnings("ignore:only .* parameters are in int8 layers")


def mlp(*widths):
    layers = [each for pair in itertools.pairwise(widths) for each in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def on_raw_features(*widths, offset=0):
    """Returns an MLP and its inputs, whose scales differ by 10,000 and matter equally."""
    model, sizes = mlp(*widths), torch.logspace(-2, 2, widths[0])[torch.randperm(widths[0])]
    model[0].weight.data /= sizes
    model[0].bias.data -= model[0].weight.data @ (offset * sizes)
    return model, (torch.randn(64, widths[0]) + offset) * sizes


@pytest.mark.parametrize("verb", ["convert", "freeze"])
@pytest.mark.parametrize("seed", range(12))
@torch.no_grad()
def test_any_mlp_on_raw_features_stays_close(ao, verb, seed):
    torch.manual_seed(seed)
    inputs, hidden = (5, 20, 64, 128, 300, 512)[seed % 6], (64, 128)[seed // 6]
    outputs = (8, inputs, hidden)[seed % 3]
    original, x = on_raw_features(inputs, hidden, hidden, outputs, offset=seed % 2 * 30)
    model = getattr(ao, verb)(copy.deepcopy(original))
    assert {"2", "4"} <= set(ao.conversion_report(model).converted)
    assert relative_error(model(x), original(x)) < 0.025
    forced = getattr(ao, verb)(copy.deepcopy(original), include="0")
    assert relative_error(forced(x), original(x)) > 0.1


@pytest.mark.parametrize("widths", [(20, 128, 128, 2), (32, 128, 32)])
def test_a_model_that_was_trained_on_raw_features_keeps_its_accuracy(ao, widths):
    """Its first layer's columns end up nearly even, so they do not give it away."""
    model, features = mlp(*widths), torch.randn(1000, widths[0])
    x, labels = features * torch.logspace(-2, 2, widths[0]), (features.sum(1) > 0).long()
    optimizer = torch.optim.Adam(model.parameters(), 0.003)
    for _ in range(200):
        optimizer.zero_grad()
        functional.cross_entropy(model(x), labels).backward()
        optimizer.step()
    expected = model(x).argmax(1)
    forced = ao.freeze(copy.deepcopy(model), include="0")
    assert (forced(x).argmax(1) == expected).float().mean() < 0.97
    assert (ao.freeze(model)(x).argmax(1) == expected).float().mean() > 0.99


@pytest.mark.parametrize("has_table", [False, True])
@pytest.mark.parametrize(
    "widths",
    [
        (16, 64, 64, 8),
        (32, 64, 64, 2),
        (64, 128, 128, 2),
        (32, 64, 32, 2),
        (64, 32, 64),
        (30, 30, 2),
        (64, 64, 2),
        (32, 64, 16, 64, 32),
        (128, 256, 128, 2),
        (64, 64, 64),
        (256, 1024, 256),
    ],
)
def test_a_round_number_of_features_stays_in_float(ao, widths, has_table):
    """The columns are even, so the widths alone must tell."""
    model = nn.ModuleDict({"mlp": mlp(*widths)})
    if has_table:
        model["category"] = nn.Embedding(10, widths[0])
    assert set(ao.conversion_report(ao.freeze(model)).left) == {"mlp.0"}


@pytest.mark.parametrize("widths", [(64, 64, 8), (128, 256, 8)])
def test_an_embedding_does_not_hide_uneven_columns(ao, widths):
    layers, _ = on_raw_features(*widths)
    model = nn.ModuleDict({"category": nn.Embedding(10, widths[0]), "mlp": layers})
    assert set(ao.conversion_report(ao.freeze(model)).left) == {"mlp.0"}


def test_half_of_a_width_is_hidden_only_after_a_gate(ao):
    gated = nn.Sequential(nn.Linear(64, 192), nn.GLU(), nn.Linear(96, 64))
    assert set(ao.conversion_report(ao.freeze(gated)).left) == {"0"}
    towers = nn.ModuleList([mlp(128, 256, 256), mlp(128, 256, 256)])
    assert set(ao.conversion_report(ao.freeze(towers)).left) == {"0.0", "1.0"}


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.category = nn.Embedding(9, 64)
        self.left, self.right = mlp(64, 64, 64), mlp(200, 64, 64)
        self.extra = nn.ModuleDict({"time": nn.Linear(3, 64)})


def test_every_tower_starts_in_float_and_hidden_layers_do_not(ao):
    left = ao.conversion_report(ao.freeze(Towers())).left
    assert set(left) == {"left.0", "right.0", "extra.time"}


def test_the_first_layers_stay_in_float_whatever_follows_them(ao):
    forked = nn.ModuleList([mlp(128, 256, 128), nn.Linear(128, 2), nn.Linear(128, 1)])
    bands = nn.Sequential(nn.Conv2d(32, 32, 1), nn.ReLU(), nn.Conv2d(32, 32, 1))
    gated = transformers_model("llama").model.layers[0].mlp
    for model, left in (
        (forked, {"0.0", "1", "2"}),
        (bands, {"0"}),
        (gated, {"gate_proj", "up_proj"}),
    ):
        assert set(ao.conversion_report(ao.freeze(model)).left) == left


class TabularAttention(nn.Module):
    """Neither its name, its order nor its widths give away the layers that read `x`."""

    def __init__(self):
        super().__init__()
        self.table, self.norm = nn.Embedding(10, 64), nn.LayerNorm(64)
        self.hidden, self.first, self.critic = (nn.Linear(64, 64) for _ in range(3))
        self.stack = nn.ModuleList(nn.Linear(64, 64) for _ in range(2))

    def forward(self, x):
        return self.hidden(self.first(x).relu()), self.value(x)

    def value(self, x):
        for layer in self.stack:
            x = layer(x).relu()
        return self.critic(x)


class Normalized(TabularAttention):
    def value(self, x):
        return self.critic(self.norm(x)) + super().value(x)


class Joined(TabularAttention):
    def value(self, x):
        parts = [self.table.weight]
        parts.append(x)
        return super().value(self.first(x)) + self.critic(torch.cat(parts))


class Branched(TabularAttention):
    def value(self, x):
        if self.training:
            x = self.first(x)
        return super().value(x)


class Indirect(TabularAttention):
    def value(self, x):
        return [layer(x) for layer in self.children()]


class Counted(TabularAttention):
    def value(self, x):
        mask, rate = x.ne(0), float(x.mean())
        for i in range(len(self.stack) - 1, -1, -1):
            x = functional.dropout(self.stack[i](x), rate)
        return checkpoint(lambda part: self.critic(part * mask), x, use_reentrant=False)


class Zipped(TabularAttention):
    def __init__(self):
        super().__init__()
        self.norms, self.cache = nn.ModuleList(nn.LayerNorm(64) for _ in self.stack), None

    def value(self, x):
        raw = x
        for layer, norm in zip(self.stack, self.norms, strict=True):
            x = norm(layer(x))
        if self.cache is not None:
            x = self.cache.update(raw, x)
        return self.critic(x)


class Renamed(TabularAttention):
    def value(self, x_embeds):
        return super().value(x_embeds)


@pytest.mark.parametrize(
    ("kind", "others"),
    [
        (Counted, {"stack.1"}),
        (Zipped, {"stack.0"}),
        (Renamed, {"stack.0"}),
        (TabularAttention, {"stack.0"}),
        (Normalized, {"stack.0", "critic"}),
        (Joined, {"critic"}),
        (Branched, {"stack.0"}),
        (Indirect, {"hidden", "critic", "stack.0", "stack.1"}),
    ],
)
def test_the_source_of_forward_must_clear_a_layer(ao, kind, others):
    assert set(ao.conversion_report(ao.freeze(kind())).left) == {"first", *others}


def test_with_no_source_no_child_is_cleared(ao):
    kind = type("Typed", (TabularAttention,), {"forward": eval("lambda self, x: self.first(x)")})
    assert not ao.conversion_report(ao.freeze(kind())).frozen


def test_a_traced_graph_is_judged_by_place_and_width(ao):
    model = torch.fx.symbolic_trace(mlp(20, 256, 256, 256))
    assert set(ao.conversion_report(ao.freeze(model)).left) == {"0"}


def test_a_layer_that_was_trained_on_features_from_a_table_stays_in_float(ao):
    sizes, ids = torch.logspace(-2, 2, 64), torch.arange(10)
    table = nn.Embedding.from_pretrained(torch.randn(10, 64) * sizes)
    model = nn.Sequential(table, nn.Linear(64, 64), nn.LayerNorm(64), nn.Linear(64, 64))
    model[1].weight.data /= sizes
    expected = model(ids)
    assert relative_error(ao.freeze(model)(ids), expected) < 0.02


class OwnBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(64, 192), nn.Linear(64, 64)

    def forward(self, x, angles):
        q, k, v = self.qkv(x).chunk(3, -1)
        return x + self.out(functional.scaled_dot_product_attention(q * angles, k * angles, v))


class OwnTransformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norm = nn.Embedding(10, 64), nn.LayerNorm(64)
        self.blocks = nn.ModuleList(OwnBlock() for _ in range(2))

    def forward(self, ids, mask):
        x = self.table(ids) * mask + torch.arange(ids.size(1))[:, None]
        for block in self.blocks:
            x = block(x, ids)
        return self.norm(x)


def test_a_users_own_transformer_is_all_int8(ao):
    assert not ao.conversion_report(ao.freeze(OwnTransformer())).left


@pytest.mark.parametrize(
    ("family", "block"),
    [("llama", "model.layers.0"), ("bert", "bert.encoder.layer.0"), ("gpt2", "transformer.h.0")],
)
def test_a_transformers_block_on_its_own_is_all_int8(ao, family, block):
    assert not ao.conversion_report(ao.freeze(transformers_model(family).get_submodule(block))).left


@pytest.mark.parametrize("is_first", [True, False], ids=["by order", "by columns"])
@pytest.mark.parametrize("include", [(), "*"])
def test_a_model_on_meta_takes_the_state_dicts_choice(ao, is_first, include):
    original, x = on_raw_features(64, 64, 64)
    original = original if is_first else nn.Sequential(mlp(64, 64), original)
    saved, empty = ao.freeze(copy.deepcopy(original), include=include), copy.deepcopy(original)
    assert len(ao.conversion_report(saved).left) == (0 if include else 1 if is_first else 2)
    for model in (ao.freeze(empty.to("meta")), ao.freeze(copy.deepcopy(original))):
        with pytest.raises(RuntimeError, match="freeze afterwards"):
            model.load_state_dict(original.state_dict(), assign=True)
        model.load_state_dict(saved.state_dict(), assign=True)
        assert_same(model(x), saved(x))
        assert ao.conversion_report(model).left == ao.conversion_report(saved).left


def pretrained(auto, name, **options):
    if pytest.importorskip("huggingface_hub").is_offline_mode():
        pytest.skip("downloads a model")
    return getattr(pytest.importorskip("transformers"), auto).from_pretrained(name, **options)


@torch.no_grad()
def test_every_token_of_dinov2_survives(ao):
    """The image is bright and smooth, so its patches differ by little."""
    original = pretrained("AutoModel", "facebook/dinov2-small")
    x = functional.interpolate(torch.randn(1, 3, 3, 3), 112, mode="bicubic") * 0.3 + 1.5

    def worst_cosine(**options):
        actual = ao.freeze(copy.deepcopy(original), **options)(x).last_hidden_state
        return functional.cosine_similarity(actual, original(x).last_hidden_state, dim=-1).min()

    assert worst_cosine() > 0.98 > worst_cosine(include=nn.Conv2d)


@pytest.mark.parametrize("norm", [nn.LayerNorm, nn.RMSNorm])
@pytest.mark.parametrize("kind", ["outliers", "a mean"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_norms_gradients_with_outliers_or_a_large_mean(ao, device, norm, kind, dtype):
    original, x, grad = norm(768).to(device), *torch.randn(2, 64, 768, device=device)
    if kind == "outliers":
        x[:, [5, 300, 301]] *= 60
    else:
        x += 100
    x, grad, results = x.to(dtype), grad.to(dtype), []
    for layer, own in ((ao.convert(copy.deepcopy(original).to(dtype)), dtype), (original, None)):
        leaf = x.to(own or torch.float32, copy=True).requires_grad_()
        layer(leaf).backward(grad.to(leaf.dtype))
        results.append((leaf.grad, layer.weight.grad, layer.weight.grad[6:300]))
    assert max(map(relative_error, *results)) < 0.05


def test_gpt2s_gradients(ao):
    name, still = (
        "openai-community/gpt2",
        {"attn_pdrop": 0.0, "resid_pdrop": 0.0, "embd_pdrop": 0.0},
    )
    model = pretrained("AutoModelForCausalLM", name, **still).train()
    ids = torch.tensor([pretrained("AutoTokenizer", name)(topics["execmodel"][:500]).input_ids])

    def gradients():
        return torch.autograd.grad(model(ids, labels=ids).loss, list(model.parameters()))

    expected, _ = gradients(), ao.convert(model)
    assert statistics.median(map(relative_error, gradients(), expected)) < 0.06


def test_compare_measures_the_error_and_names_its_cause(ao, device):
    original, x = on_raw_features(20, 64, 64, 8)
    model = ao.freeze(copy.deepcopy(original), include="0", device=device).train()
    found = ao.compare(original, model, iter(x.split(32)))
    assert found.total == pytest.approx(relative_error(model(x.to(device)).cpu(), original(x)))
    assert (
        next(iter(found.errors)) == "0" and found.errors["0"] > 0.1 > 0.02 > found.errors["2"] > 0
    )
    assert found.report == ao.conversion_report(model) and model.training
    assert f"output error: {found.total:.4f}" in repr(found) and "not fused" in repr(found)
    assert not any(module._forward_hooks for module in original.modules())


@dataclasses.dataclass
class Sample:
    value: torch.Tensor


class Sampler(nn.Linear):
    def __init__(self):
        super().__init__(32, 32)
        self.inner = nn.Linear(32, 32)

    def forward(self, x, steps):
        return Sample(self.inner(x) + steps * torch.randn_like(x))


def test_compare_takes_any_model(ao):
    ids, x = tokens(), torch.randn(4, 32)
    for original, batch, prepare in (
        (transformers_model("gpt2"), {"input_ids": ids}, lambda m: ao.freeze(m.bfloat16())),
        (transformers_model("llama"), ids, ao.convert),
        (Sampler(), (x, 1), ao.freeze),
    ):
        found = ao.compare(original, prepare(copy.deepcopy(original)), [batch])
        assert min(found.errors.values()) > 0 and 0 < found.total < 0.03


def test_compare_finds_saturation(ao):
    original, x = with_trained_norms(ResidualNet()), torch.randn(4, 3, 16, 16)
    model = ao.freeze(copy.deepcopy(original), calibration=[x], include=nn.Conv2d)
    usual, bright = ao.compare(original, model, [x]), ao.compare(original, model, [x * 1.9])
    assert usual.saturated["stem.0"] < 0.002 and 0.02 < bright.saturated["stem.0"] < 0.15
    assert "inputs that saturate" in repr(bright) and bright.total > usual.total


def test_mistakes_with_compare(ao):
    original, x = mlp(32, 32, 32), torch.randn(4, 32)
    model = ao.freeze(copy.deepcopy(original))
    for arguments, error, message in (
        ((model, model, [x]), ValueError, r"keep the original: compare\(model, freeze\(copy"),
        ((original, original, [x]), ValueError, "no int8 layers"),
        ((mlp(32, 32), model, [x]), ValueError, "no layer like 2"),
        ((original, model, x), TypeError, r"pass \[batch\]"),
        ((original, model, [x * torch.nan]), ValueError, "not finite"),
    ):
        with pytest.raises(error, match=message):
            ao.compare(*arguments)
