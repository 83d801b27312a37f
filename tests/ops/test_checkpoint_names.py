"""Models whose files name, merge, split or permute their Linears differently from the model."""

import importlib
import json

import pytest
import torch
from torch import nn

from support.references import relative_error
from support.small_models import tokens

transformers = pytest.importorskip("transformers")
safetensors = pytest.importorskip("safetensors.torch")
pytestmark = pytest.mark.filterwarnings("ignore:only .* parameters are in int8")

TEXT = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "vocab_size": 100}
TEXT |= {"num_attention_heads": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
VISION = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1}
VISION |= {"num_attention_heads": 2}
GROUPED = TEXT | {"num_key_value_heads": 2, "head_dim": 32}
LATENT = TEXT | {"num_key_value_heads": 2, "kv_lora_rank": 32, "q_lora_rank": 32}
SPLIT = {"num_local_experts": 2, "num_experts_per_tok": 1, "shared_intermediate_size": 32}
SETTINGS = {
    "nomic_bert": TEXT,  # its files merge whole layers
    "hrm_text": TEXT | {"head_dim": 32, "num_layers_per_stack": 1},  # and these only `weight`
    "minimax_m3_vl": {"text_config": GROUPED | SPLIT, "vision_config": VISION},  # these split it
    "kimi_k25": {"text_config": LATENT, "vision_config": VISION},  # these permute its rows
    "deepseek_v4": GROUPED | {"n_routed_experts": 2, "num_experts_per_tok": 1},  # these rename it
}
SETTINGS["minimax_m3_vl"] |= {"projector_hidden_size": 64}
SETTINGS["deepseek_v4"] |= {"moe_intermediate_size": 32, "o_lora_rank": 16, "q_lora_rank": 16}
HEADS = {"minimax_m3_vl": "AutoModelForImageTextToText", "deepseek_v4": "AutoModelForCausalLM"}


@pytest.fixture
def hf(ao):
    return importlib.import_module("archfit_ops.hf")


def model_of(family):
    auto = getattr(transformers, HEADS.get(family, "AutoModel"))
    return auto.from_config(transformers.AutoConfig.for_model(family, **SETTINGS[family])).float()


def frozen(ao, model, *skip, rotate=False):
    head = ["lm_head"] * hasattr(model, "lm_head")
    return ao.freeze(model, [nn.Conv2d, *skip], rotate, include=head)


def assert_reloads(hf, model, folder):
    twin = hf.from_pretrained(type(model), folder)
    torch.testing.assert_close(twin.state_dict(), model.state_dict(), rtol=0, atol=0)
    return twin


@pytest.mark.parametrize("rotate", [False, True])
@pytest.mark.parametrize("family", SETTINGS)
def test_they_save_and_load_twice(ao, hf, tmp_path, family, rotate):
    model = frozen(ao, model_of(family), rotate=rotate)
    model.save_pretrained(tmp_path / "first")
    assert_reloads(hf, model, tmp_path / "first").save_pretrained(tmp_path / "second")
    assert_reloads(hf, model, tmp_path / "second")


@pytest.mark.parametrize("family", SETTINGS)
def test_an_export_has_a_scale_beside_each_weight(ao, hf, tmp_path, family):
    model = model_of(family)
    model.save_pretrained(tmp_path / "float")
    frozen(ao, model, rotate=True).save_pretrained(tmp_path / "own")
    hf.export_compressed_tensors(hf.from_pretrained(type(model), tmp_path / "own"), tmp_path / "x")
    floats, state = (
        safetensors.load_file(tmp_path / n / "model.safetensors") for n in ("float", "x")
    )
    int8 = [key for key, value in state.items() if value.dtype == torch.int8]
    assert int8 and set(state) == {*floats, *(f"{key}_scale" for key in int8)}
    for key in int8:
        errors = (state[key] * state[f"{key}_scale"] - floats[key]).norm(dim=-1)
        assert (errors < 0.025 * floats[key].norm(dim=-1)).all(), key


@pytest.mark.parametrize("family", ["nomic_bert", "hrm_text"])
def test_transformers_own_loader_finds_the_scales(ao, hf, tmp_path, family):
    pytest.importorskip("compressed_tensors")
    model = frozen(ao, model_of(family))
    hf.export_compressed_tensors(model, tmp_path)
    theirs = transformers.AutoModel.from_pretrained(tmp_path)
    with torch.no_grad():
        outputs = [each.eval()(tokens(), use_cache=False)[0] for each in (theirs, model)]
    assert relative_error(*outputs) < 0.02


def test_files_with_the_models_own_names_are_exported_with_the_usual_ones(ao, hf, tmp_path):
    model = model_of("nomic_bert")
    model.save_pretrained(tmp_path / "usual")
    model.save_pretrained(tmp_path / "own", save_original_format=False)
    hf.export_compressed_tensors(hf.from_pretrained(type(model), tmp_path / "own"), tmp_path / "x")
    usual, state = (
        safetensors.load_file(tmp_path / n / "model.safetensors") for n in ("usual", "x")
    )
    assert {key.removesuffix("_scale") for key in state} == set(usual)


def test_a_transformed_layer_is_not_merged_with_a_plain_one(ao, hf, tmp_path):
    model = frozen(ao, model_of("nomic_bert"), "*.v_proj", rotate=True)
    ao.freeze(model.layers[0].self_attn.v_proj, rotate=False, include="*")
    with pytest.raises(ValueError, match=r"merge layers into \S+Wqkv.weight, and only some"):
        hf.export_compressed_tensors(model, tmp_path, rotate=True)


@pytest.mark.parametrize("family", ["nomic_bert", "hrm_text"])
def test_a_float_layer_is_not_merged_with_int8_ones(ao, hf, tmp_path, family):
    model = frozen(ao, model_of(family), "*.k_proj")
    model.save_pretrained(tmp_path)
    assert_reloads(hf, model, tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    assert config["quantization_config"]["quant_method"] == "archfit_ops.hf"
    with pytest.raises(ValueError, match=r"merge frozen and skipped layers into \S+qkv"):
        hf.export_compressed_tensors(model, tmp_path / "export")


@pytest.mark.parametrize("rotate", [False, True])
@pytest.mark.parametrize("family", ["nomic_bert", "hrm_text", "deepseek_v4"])
def test_files_whose_scales_were_left_behind_still_load(
    ao, hf, tmp_path, monkeypatch, family, rotate
):
    """Earlier releases wrote such files, with transformers' conversions as they are."""
    model = frozen(
        ao, model_of(family), "*.experts" if family == "deepseek_v4" else nn.Conv2d, rotate=rotate
    )
    with monkeypatch.context() as patch:
        patch.setattr("archfit_ops._compat.transformers_loading.set_conversions", lambda *_: None)
        model.save_pretrained(tmp_path)
    assert_reloads(hf, model, tmp_path)
