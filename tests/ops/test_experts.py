"""Mixtures of experts: transformers' fused ones, and lists of modules."""

import copy
import importlib
import io
import json
import pickle
import warnings

import pytest
import torch
from torch import nn

from support.references import assert_same, relative_error
from support.small_models import GatedBlock, logits, tokens

transformers = pytest.importorskip("transformers")
safetensors = pytest.importorskip("safetensors.torch")
CausalLM = transformers.AutoModelForCausalLM

# Between them: two namings of the files, a shared expert, transposed weights with biases and a
# gate of their own, and files that keep the experts stacked.
FAMILIES = {
    "qwen3_moe": {"num_experts": 5, "moe_intermediate_size": 32},
    "mixtral": {"num_local_experts": 4},
    "qwen2_moe": {
        "num_experts": 4,
        "moe_intermediate_size": 40,
        "shared_expert_intermediate_size": 32,
    },
    "gpt_oss": {"num_local_experts": 4, "head_dim": 16},
    "granitemoe": {"num_local_experts": 4},
}


@pytest.fixture
def hf(ao):
    return importlib.import_module("archfit_ops.hf")


def mixture(family="qwen3_moe", **changes):
    sizes = {"vocab_size": 100, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1}
    sizes |= {
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "num_experts_per_tok": 2,
    } | changes
    model = CausalLM.from_config(
        transformers.AutoConfig.for_model(family, **sizes, **FAMILIES[family])
    )
    for name, parameter in model.named_parameters():
        if "experts" in name or parameter.abs().max() == 0:  # or they would hardly matter
            nn.init.normal_(parameter, std=0.1)
    return model.eval()


def experts_in(model):
    return next(m for name, m in model.named_modules() if name.endswith(".experts"))


def routed(experts, count, device="cpu", dtype=torch.float32):
    x = torch.randn(count, 64, device=device).to(dtype)
    weights, choices = torch.rand(count, experts.num_experts, device=device).topk(2)
    return x, choices, weights.to(dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("family", FAMILIES)
def test_frozen_experts_compute_what_the_float_ones_do(ao, device, family, dtype):
    original = experts_in(mixture(family)).to(device, dtype)
    frozen = ao.freeze(copy.deepcopy(original))
    assert type(frozen) is type(original) and not any(p.dim() == 3 for p in frozen.parameters())
    assert relative_error(frozen.down_proj, original.down_proj) < 0.01
    inputs = routed(original, 37, device, dtype)
    with torch.no_grad():
        y = frozen(*inputs)
        assert y.dtype == dtype and 0 < relative_error(y, original(*inputs)) < 0.03
        assert_same(frozen(*(each[5:9] for each in inputs)), y[5:9])


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_gradients_reach_the_tokens_the_router_and_the_biases(ao, device, family):
    original = experts_in(mixture(family)).to(device)
    frozen, (x, choices, weights) = ao.freeze(copy.deepcopy(original)), routed(original, 9, device)

    def gradients(experts):
        biases = [p for p in experts.parameters() if p.dim() == 2]
        y = experts(x.requires_grad_(), choices, weights.requires_grad_())
        return y, *torch.autograd.grad(y.square().sum(), [x, weights, *biases])

    for actual, expected in zip(gradients(frozen), gradients(original), strict=True):
        assert relative_error(actual, expected) < 0.04


def test_a_choice_of_no_expert_adds_nothing(ao, device):
    frozen = ao.freeze(experts_in(mixture())).to(device)
    x, choices, weights = routed(frozen, 6, device)
    expected = frozen(x, choices, weights * weights.new_tensor([1, 0]))
    choices[:, 1] = frozen.num_experts  # as transformers marks another rank's
    assert_same(frozen(x, choices, weights), expected)
    torch.testing.assert_close(frozen(x.requires_grad_(), choices, weights), expected)


def test_the_report_compare_and_sensitivity_know_them(ao):
    original, name = mixture(), "model.layers.0.mlp.experts"
    assert 0 < ao.sensitivity(original, [tokens()]).errors[name] < 0.03
    found = ao.compare(original, ao.freeze(copy.deepcopy(original)), [tokens()])
    assert found.report.converted[name] == "Experts" and 0 < found.errors[name] < 0.03
    assert ao.conversion_report(ao.freeze(mixture(), "*.experts")).left[name] == "skipped"
    shapes = ao.record_shapes(ao.freeze(mixture()), input_ids=tokens())["grouped_linear"]
    assert shapes == [{"m": 48, "groups": 5, "n": 64, "k": k} for k in (64, 32)]
    with pytest.warns(UserWarning, match="frozen, but not trained"):
        assert experts_in(ao.convert(original)).down_proj.requires_grad


def test_they_are_copied_cast_and_never_written_to(ao):
    model = ao.freeze(mixture())
    for twin in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert_same(logits(twin), logits(model))
    experts = experts_in(model.bfloat16())
    assert (experts.down_proj.dtype, experts.down_proj_scale.dtype) == (torch.bfloat16, torch.float)
    for write in (
        experts.down_proj[0].zero_,
        lambda: setattr(experts, "down_proj", experts.gate_up_proj),
    ):
        with pytest.raises(RuntimeError, match="frozen"):
            write()


def test_state_dicts(ao):
    model, file = ao.freeze(mixture("gpt_oss")), io.BytesIO()
    torch.save(model.state_dict(), file)
    twin = ao.freeze(mixture("gpt_oss"))
    twin.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert_same(logits(twin), logits(model))
    frozen, original = experts_in(model), experts_in(mixture("gpt_oss"))
    with pytest.raises(RuntimeError, match="size mismatch"):
        original.load_state_dict(frozen.state_dict(), strict=False)
    with pytest.raises(RuntimeError, match="the layer is frozen"):
        frozen.load_state_dict(original.state_dict(), strict=False)
    with pytest.raises(RuntimeError, match="its weight is rotated"):
        ao.freeze(original, rotate=False).load_state_dict(frozen.state_dict())


def test_format_1_had_float_experts_and_int8_routers(ao):
    old = ao.freeze(mixture("qwen2_moe"), "*.experts", include="*.shared_expert_gate")
    state = {k: v.flatten(1) if v.dtype == torch.int8 else v for k, v in old.state_dict().items()}
    model = ao.freeze(mixture("qwen2_moe"))
    model.load_state_dict(state)
    assert_same(logits(model), logits(old))


@pytest.mark.parametrize("family", FAMILIES)
def test_loading_straight_to_int8_and_saving(ao, hf, tmp_path, family):
    model = mixture(family)
    model.save_pretrained(tmp_path / "float")
    loaded = CausalLM.from_pretrained(tmp_path / "float", quantization_config=hf.Int8Config())
    expected = logits(ao.freeze(model))
    assert_same(logits(loaded), expected)
    for index, source in enumerate([model, loaded]):
        source.save_pretrained(tmp_path / str(index))
        twin = CausalLM.from_pretrained(tmp_path / str(index))
        assert experts_in(twin).down_proj_int8.equal(experts_in(model).down_proj_int8)
        assert_same(logits(twin), expected)


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral", "granitemoe"])
def test_an_export_has_the_float_files_names(ao, hf, tmp_path, family):
    model = mixture(family)
    model.save_pretrained(tmp_path / "float")
    ao.freeze(model).save_pretrained(tmp_path / "own")
    hf.export_compressed_tensors(CausalLM.from_pretrained(tmp_path / "own"), tmp_path / "export")
    floats, state = (
        safetensors.load_file(tmp_path / name / "model.safetensors") for name in ("float", "export")
    )
    ignored = json.loads((tmp_path / "export/config.json").read_text())["quantization_config"][
        "ignore"
    ]
    assert {key.removesuffix("_scale") for key in state} == set(floats)
    for key, weight in floats.items():
        if "experts" in key or "put_linear" in key:
            assert key.removesuffix(".weight") not in ignored
            assert relative_error(state[key] * state[f"{key}_scale"], weight) < 0.015
    twin = hf.from_pretrained(CausalLM, tmp_path / "export")
    assert relative_error(experts_in(twin).gate_up_proj, experts_in(model).gate_up_proj) < 0.015
    twin.save_pretrained(tmp_path / "again")
    assert_same(logits(hf.from_pretrained(CausalLM, tmp_path / "again")), logits(twin))


def test_skipped_experts_are_exported_like_the_others(ao, hf, tmp_path):
    model = mixture(num_hidden_layers=2)
    model.save_pretrained(tmp_path / "float")
    ao.freeze(model, "*.0.mlp.experts").save_pretrained(tmp_path / "own")
    hf.export_compressed_tensors(CausalLM.from_pretrained(tmp_path / "own"), tmp_path / "export")
    floats, state = (
        safetensors.load_file(tmp_path / name / "model.safetensors") for name in ("float", "export")
    )
    assert {key.removesuffix("_scale") for key in state} == set(floats)
    assert "model.layers.0.mlp.experts.4.up_proj" in (tmp_path / "export/config.json").read_text()
    assert_same(
        experts_in(hf.from_pretrained(CausalLM, tmp_path / "export")).down_proj,
        experts_in(model).down_proj,
    )
    pytest.importorskip("compressed_tensors")
    with pytest.raises(ValueError, match="own loader cannot read this mixture"):
        CausalLM.from_pretrained(tmp_path / "export")


def test_experts_that_no_engine_could_read_are_not_exported(ao, hf, tmp_path):
    with pytest.raises(ValueError, match="do not store as Linears"):
        hf.export_compressed_tensors(ao.freeze(mixture("gpt_oss")), tmp_path)


def test_lora_leaves_them_in_int8_unless_it_adapts_them(ao):
    pytest.importorskip("peft")
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(ao.freeze(mixture()), LoraConfig(target_modules=["q_proj"]))
    model(input_ids=tokens(), labels=tokens()).loss.backward()
    assert experts_in(model).down_proj_int8 is not None
    assert any(p.grad.any() for p in model.parameters() if p.requires_grad)


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen2_moe"])
@pytest.mark.parametrize("targets", ["all-linear", ["gate_proj", "up_proj", "down_proj"]])
def test_lora_adapts_the_same_weights_before_and_after_freezing(ao, family, targets):
    pytest.importorskip("peft")
    from peft import LoraConfig, get_peft_model

    def adapted(model):
        return get_peft_model(model, LoraConfig(target_modules=copy.copy(targets)))

    def trained(model):
        model(input_ids=tokens(), labels=tokens()).loss.backward()
        return {name for name, p in model.named_parameters() if p.grad is not None}

    expected = trained(adapted(mixture(family)))
    assert trained(adapted(ao.freeze(mixture(family)))) == expected
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "only .* parameters are in int8 layers")
        assert trained(ao.freeze(adapted(mixture(family)))) == expected


def test_they_compile_and_export_whole(ao, device):
    frozen = ao.freeze(experts_in(mixture()).to(device))
    x, choices, weights = routed(frozen, 11, device)
    expected = frozen(x, choices, weights)
    program = torch.export.export(frozen, (x, choices, weights)).module()
    assert_same(program(x, choices, weights), expected)
    compiled = torch.compile(frozen, backend="aot_eager", fullgraph=True)
    gradients = [
        torch.autograd.grad(run(x.requires_grad_(), choices, weights).sum(), x)[0]
        for run in (compiled, frozen)
    ]
    torch.testing.assert_close(*gradients)


@pytest.mark.gpu
@torch.no_grad()
def test_a_cuda_graph_follows_new_choices(ao):
    frozen = ao.freeze(experts_in(mixture()).to("cuda", torch.bfloat16))
    inputs, graph = routed(frozen, 300, "cuda", torch.bfloat16), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = frozen(*inputs)
    inputs[1].random_(2)
    graph.replay()
    assert_same(y, frozen(*inputs))


class ListedExperts(nn.Module):
    def __init__(self, router):
        super().__init__()
        self.experts = nn.ModuleList(GatedBlock() for _ in range(4))
        self.shared_experts, self.router_name = GatedBlock(), router
        self.add_module(router, nn.Linear(32, 4))


@pytest.mark.parametrize("router", ["gate", "router", "scores"])
def test_a_list_of_experts_is_int8_and_its_router_is_not(ao, router):
    layers = [
        f"{parent}.{child}"
        for parent in ("experts.0", "shared_experts")
        for child in ("gate", "up")
    ]
    report = ao.conversion_report(ao.freeze(ListedExperts(router), include="*experts"))
    assert report.left == {router: "a router of experts"} and report.frozen.issuperset(layers)


def test_a_backbone_is_no_router(ao):
    backbone = transformers.ResNetBackbone(
        transformers.ResNetConfig(depths=[2], hidden_sizes=[128])
    )
    model = ao.freeze(nn.ModuleDict({"backbone": backbone}))
    assert isinstance(backbone.out_features, list) and ao.conversion_report(model).frozen


def test_switch_transformers_list_of_experts(ao, hf, tmp_path):
    sizes = {"vocab_size": 100, "d_model": 64, "d_ff": 96, "num_heads": 2, "num_experts": 3}
    sizes |= {"num_layers": 2, "num_sparse_encoder_layers": 1, "router_jitter_noise": 0.0}
    cls = transformers.SwitchTransformersEncoderModel
    model = cls(transformers.SwitchTransformersConfig(**sizes)).eval()
    model.save_pretrained(tmp_path / "float")
    loaded = cls.from_pretrained(tmp_path / "float", quantization_config=hf.Int8Config())
    report = ao.conversion_report(loaded)
    assert set(report.left.values()) == {"a router of experts"}
    assert sum(".experts." in name for name in report.frozen) == 6
    hf.export_compressed_tensors(loaded, tmp_path / "export")
    twin = hf.from_pretrained(cls, tmp_path / "export")
    assert relative_error(twin(tokens())[0], model(tokens())[0]) < 0.1
