"""Whatever loads a frozen model's files gets the same model, or an error."""

import copy
import importlib
import json

import pytest
import torch
from torch import nn

from support.references import assert_same, relative_error
from support.shell import run
from support.small_models import logits, tokens, transformers_model

transformers = pytest.importorskip("transformers")
safetensors = pytest.importorskip("safetensors.torch")
CausalLM = transformers.AutoModelForCausalLM
ROTATED_OR_NOT = pytest.mark.parametrize("rotate", [False, True])
NOT_AS_FLOATS = r"is int8 in this checkpoint.*archfit_ops\.hf\.from_pretrained"
pytestmark = pytest.mark.filterwarnings("ignore:only .* of the model's parameters")


@pytest.fixture
def hf(ao):
    with torch.no_grad():
        yield importlib.import_module("archfit_ops.hf")


def config_in(folder):
    return json.loads((folder / "config.json").read_text()).get("quantization_config")


def mixture():
    sizes = {"vocab_size": 100, "hidden_size": 64, "intermediate_size": 32, "num_local_experts": 2}
    config = transformers.MixtralConfig(num_hidden_layers=2, num_key_value_heads=32, **sizes)
    return CausalLM.from_config(config).eval()


@ROTATED_OR_NOT
def test_one_tower_of_clip(ao, hf, tmp_path, rotate):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
    sizes["num_attention_heads"] = 4
    text, vision = sizes | {"vocab_size": 100}, sizes | {"image_size": 32, "patch_size": 16}
    model = transformers.CLIPModel(transformers.CLIPConfig(text_config=text, vision_config=vision))
    ao.freeze(model.eval(), "text_model.*.fc1", rotate).save_pretrained(tmp_path)
    expected = model.text_model(tokens()).last_hidden_state
    for tower in (
        transformers.CLIPModel.from_pretrained(tmp_path).text_model,
        transformers.CLIPTextModel.from_pretrained(tmp_path),
        hf.from_pretrained(transformers.CLIPTextModel, tmp_path),
    ):
        assert_same(tower(tokens()).last_hidden_state, expected)
    config = json.loads((tmp_path / "config.json").read_text())
    del config["text_config"]["quantization_config"]  # format 1 did not mark the towers
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=NOT_AS_FLOATS):
        transformers.CLIPTextModel.from_pretrained(tmp_path)
    tower = hf.from_pretrained(transformers.CLIPTextModel, tmp_path)
    assert_same(tower(tokens()).last_hidden_state, expected)


@ROTATED_OR_NOT
@pytest.mark.parametrize("lenient", [False, True])
def test_an_unmarked_config_never_puts_integers_in_a_float_layer(ao, hf, tmp_path, rotate, lenient):
    model = ao.freeze(transformers_model("llama"), rotate=rotate)
    model.save_pretrained(tmp_path)
    options = {"ignore_mismatched_sizes": lenient}
    with pytest.raises(ValueError, match=NOT_AS_FLOATS):
        CausalLM.from_pretrained(tmp_path, config=model.config, **options)
    with pytest.raises(ValueError, match=NOT_AS_FLOATS):
        type(model).from_pretrained(None, config=model.config, state_dict=model.state_dict())
    assert_same(logits(hf.from_pretrained(CausalLM, tmp_path, config=model.config)), logits(model))
    with pytest.raises(ValueError, match=NOT_AS_FLOATS):  # which DeepSpeed's ZeRO-3 goes through
        transformers.modeling_utils._load_state_dict_into_zero3_model(
            type(model)(model.config), safetensors.load_file(tmp_path / "model.safetensors")
        )
    model.config.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=NOT_AS_FLOATS):
        transformers.AutoModel.from_pretrained(tmp_path, **options)
    assert_same(logits(hf.from_pretrained(CausalLM, tmp_path, **options)), logits(model))


@ROTATED_OR_NOT
def test_a_shared_config_is_never_changed(ao, hf, tmp_path, rotate):
    model = transformers_model("llama")
    other, before = type(model)(model.config).eval(), model.config.to_dict()
    ao.freeze(model, rotate=rotate).save_pretrained(tmp_path / "int8")
    assert model.config is other.config and other.config.to_dict() == before
    other.save_pretrained(tmp_path / "float")
    assert config_in(tmp_path / "float") is None
    assert_same(logits(CausalLM.from_pretrained(tmp_path / "float")), logits(other))


@pytest.mark.parametrize("family", ["mixtral", "bert", "t5", "phi3"])
def test_an_unrotated_models_config_is_true_of_its_files(ao, hf, tmp_path, family):
    model = mixture() if family == "mixtral" else transformers_model(family)
    ao.freeze(model, rotate=False).save_pretrained(tmp_path)
    config, state = config_in(tmp_path), safetensors.load_file(tmp_path / "model.safetensors")
    assert config["quant_method"] == "compressed-tensors"
    matrices = {k.removesuffix(".weight"): v for k, v in state.items() if k.endswith(".weight")}
    for name, weight in matrices.items():
        if weight.dim() == 2 and not any(word in name for word in ("embed", "shared", "relative")):
            assert (name in config["ignore"]) == weight.is_floating_point(), name
    assert_same(logits(hf.from_pretrained(type(model), tmp_path)), logits(model))
    if pytest.importorskip("compressed_tensors") and family in ("bert", "phi3"):
        assert relative_error(logits(type(model).from_pretrained(tmp_path)), logits(model)) < 0.02


def test_compressed_tensors_finds_the_float_layers_without_the_head(ao, hf, tmp_path):
    pytest.importorskip("compressed_tensors")
    model = ao.freeze(transformers_model("llama"), "*.1.mlp", rotate=False)
    model.save_pretrained(tmp_path)
    base = transformers.AutoModel.from_pretrained(tmp_path)
    assert relative_error(base(tokens())[0], model.model(tokens())[0]) < 0.02


def test_key_mapping_is_honoured(ao, hf, tmp_path):
    model, file = ao.freeze(transformers_model("llama")), tmp_path / "model.safetensors"
    model.save_pretrained(tmp_path)
    state = safetensors.load(file.read_bytes())
    safetensors.save_file({k.replace("layers", "blocks"): v for k, v in state.items()}, file)
    mapping = {"blocks": "layers"}
    assert_same(logits(hf.from_pretrained(CausalLM, tmp_path, key_mapping=mapping)), logits(model))
    assert_same(logits(CausalLM.from_pretrained(tmp_path, key_mapping=mapping)), logits(model))


def test_a_tensor_parallel_plan_is_refused_by_name(hf, tmp_path):
    transformers_model("llama").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="tp_plan asks for tensor parallelism"):
        hf.from_pretrained(CausalLM, tmp_path, tp_plan="auto")


@ROTATED_OR_NOT
def test_a_state_dict_in_place_of_files(ao, hf, rotate):
    model = ao.freeze(transformers_model("llama"), rotate=rotate)
    given = {"config": model.config, "quantization_config": hf.Int8Config()}
    twin = type(model).from_pretrained(None, state_dict=model.state_dict(), **given)
    assert_same(logits(twin), logits(model))


def test_errors_name_the_right_step_and_the_wrong_one_fails_too(ao, hf, python, tmp_path):
    original = transformers_model("llama")
    original.config.quantization_config = {"quant_method": "gptq"}
    original.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="Freeze this model's float original"):
        hf.from_pretrained(CausalLM, tmp_path)
    ao.freeze(original).save_pretrained(tmp_path)
    code = """if True:
        from transformers import LlamaForCausalLM
        LlamaForCausalLM.from_pretrained(".", experts_implementation="eager")
        """
    assert "mismatch" in run(python, "-c", code, cwd=tmp_path, status=1)


def unet(diffusers):
    blocks = {"down_block_types": ["DownBlock2D", "AttnDownBlock2D"], "layers_per_block": 1}
    blocks |= {"up_block_types": ["AttnUpBlock2D", "UpBlock2D"], "block_out_channels": [32, 32]}
    return diffusers.UNet2DModel(sample_size=8, **blocks).eval()


@ROTATED_OR_NOT
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_diffusers_model_saves_and_loads_straight_to_int8(ao, hf, tmp_path, rotate, dtype):
    model, x = unet(pytest.importorskip("diffusers")), torch.randn(2, 3, 8, 8).to(dtype)
    model.save_pretrained(tmp_path / "float")

    def load(name, **options):
        return type(model).from_pretrained(tmp_path / name, torch_dtype=dtype, **options)

    straight = load("float", quantization_config=hf.Int8Config(rotate=rotate))
    model = ao.freeze(load("float"), rotate=rotate)
    model.save_pretrained(tmp_path / "frozen", max_shard_size="50KB")
    straight.save_pretrained(tmp_path / "straight")
    assert "quantization_config" not in model.config
    for twin in (straight, load("frozen"), load("straight")):
        torch.testing.assert_close(twin.state_dict(), model.state_dict(), rtol=0, atol=0)
        assert_same(twin(x, 5).sample, model(x, 5).sample)


def test_a_diffusers_pipeline(ao, hf, python, tmp_path):
    diffusers = pytest.importorskip("diffusers")

    def image(pipeline):
        seed = torch.Generator().manual_seed(0)
        return torch.tensor(pipeline(generator=seed, num_inference_steps=2, output_type="np")[0])

    pipeline = diffusers.DDPMPipeline(unet(diffusers), diffusers.DDPMScheduler())
    pipeline.save_pretrained(tmp_path / "float")
    ao.freeze(pipeline.unet)
    pipeline.save_pretrained(tmp_path / "int8")
    for twin in (
        diffusers.DiffusionPipeline.from_pretrained(tmp_path / "int8"),
        hf.from_pretrained(diffusers.DiffusionPipeline, tmp_path / "int8"),
        hf.from_pretrained(diffusers.DiffusionPipeline, tmp_path / "float"),
    ):
        assert_same(image(twin), image(pipeline))
    code = "import diffusers; diffusers.DiffusionPipeline.from_pretrained('int8')"
    assert "got archfit_ops.hf" in run(python, "-c", code, cwd=tmp_path, status=1)


def test_a_sentence_transformer_with_a_dense_module(ao, hf, tmp_path):
    library = pytest.importorskip("sentence_transformers")
    if pytest.importorskip("huggingface_hub").is_offline_mode():
        pytest.skip("downloads a model")
    modules = importlib.import_module("sentence_transformers.sentence_transformer.modules")
    model = library.SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    model.append(modules.Dense(384, 128))
    ao.freeze(model).save(str(tmp_path))
    twin, texts = library.SentenceTransformer(str(tmp_path), device="cpu"), ["One.", "And another."]
    assert ao.conversion_report(twin).frozen == ao.conversion_report(model).frozen >= {"3.linear"}
    assert_same(*(each.encode(texts, convert_to_tensor=True) for each in (twin, model)))


def run_by_compressed_tensors(folder):
    """The package expands the weights and quantizes the inputs, and applies the online part of the
    transforms, as an engine does. The weights hold the other part already.
    """
    transform = pytest.importorskip("compressed_tensors.transform")
    bare = transformers.AutoConfig.from_pretrained(folder)
    saved = bare.quantization_config.pop("transform_config", None)
    bare.quantization_config["config_groups"].pop("needs_transform_config", None)
    state = safetensors.load_file(folder / "model.safetensors")
    model = transformers.LlamaForCausalLM.from_pretrained(None, config=bare, state_dict=state)
    logits(model)  # it expands them in its first call
    if saved:
        config = transform.TransformConfig.model_validate(saved)
        for scheme in config.config_groups.values():
            scheme.apply = [step for step in scheme.apply if step.is_online()]
        transform.apply_transform_config(model, config)
    return model


@pytest.mark.filterwarnings("ignore:.*(transform_config|exported unrotated)")
@pytest.mark.parametrize(("rotated", "keep"), [(True, True), (True, False), (False, True)])
@pytest.mark.parametrize("changes", [{}, {"attention_bias": True}], ids=["", "biases"])
def test_an_export_runs_in_compressed_tensors_and_reads_back(
    ao, hf, tmp_path, rotated, keep, changes
):
    original = transformers_model("llama", **changes)  # its MLP's 160 takes blocks of 32
    model = ao.freeze(copy.deepcopy(original), skip="*.1.mlp", rotate=rotated)
    before = logits(model)
    hf.export_compressed_tensors(model, tmp_path, rotate=keep)
    assert_same(logits(model), before)
    assert ("transform_config" in config_in(tmp_path)) == (rotated and keep)
    state = safetensors.load_file(tmp_path / "model.safetensors")
    for name, layer in original.named_modules():  # as vLLM's loader takes them
        if name in ao.conversion_report(model).frozen:
            assert state.pop(f"{name}.weight").shape == layer.weight.shape
            assert state.pop(f"{name}.weight_scale").shape == (layer.out_features, 1)
    assert state.keys() <= original.state_dict().keys()
    ours = hf.from_pretrained(CausalLM, tmp_path)
    assert ao.conversion_report(ours).frozen == ao.conversion_report(model).frozen
    for twin in (ours, run_by_compressed_tensors(tmp_path)):
        assert relative_error(logits(twin), logits(original)) < 0.02


@pytest.mark.filterwarnings("ignore:.*transform_config")
@ROTATED_OR_NOT
def test_only_an_engine_that_applies_transforms_can_parse_their_config(ao, hf, tmp_path, rotate):
    """Both engines validate each group's weights, but vLLM first drops those for attention."""
    schema = pytest.importorskip("compressed_tensors.quantization")
    hf.export_compressed_tensors(ao.freeze(transformers_model("llama")), tmp_path, rotate=rotate)
    schema.QuantizationConfig.model_validate(config := config_in(tmp_path))
    refused = []
    for group in config["config_groups"].values():
        try:
            schema.QuantizationArgs.model_validate(group.get("weights"))
        except ValueError:
            refused.append(group["targets"])
    assert [[name.endswith("Attention") for name in each] for each in refused] == [[True]] * rotate


@pytest.mark.filterwarnings("ignore:.*transform_config")
def test_an_export_is_never_read_with_another_ones_files_or_config(ao, hf, tmp_path):
    model, single = ao.freeze(transformers_model("llama")), tmp_path / "model.safetensors"
    hf.export_compressed_tensors(model, tmp_path)
    weights, config = single.read_bytes(), (tmp_path / "config.json").read_bytes()
    hf.export_compressed_tensors(model, tmp_path, rotate=True, max_shard_size="50KB")
    assert relative_error(logits(hf.from_pretrained(CausalLM, tmp_path)), logits(model)) < 0.02
    single.write_bytes(weights)
    with pytest.raises(ValueError, match="an earlier save left it behind"):
        hf.from_pretrained(CausalLM, tmp_path)
    index = tmp_path / "model.safetensors.index.json"
    index.write_text('{"weight_map": {"w": "config.json"}}')  # its files outlive the next save
    hf.export_compressed_tensors(model, tmp_path, rotate=True)
    assert list(tmp_path.glob("model*")) == [single]
    (tmp_path / "config.json").write_bytes(config)
    pytest.importorskip("compressed_tensors")
    with pytest.raises(ValueError, match="ignores its transform_config"):
        CausalLM.from_pretrained(tmp_path)


def test_the_default_export_runs_in_transformers_own_loader(ao, hf, tmp_path):
    model = ao.freeze(transformers_model("llama"))
    hf.export_compressed_tensors(model, tmp_path)
    assert "transform_config" not in config_in(tmp_path)
    pytest.importorskip("compressed_tensors")
    assert relative_error(logits(CausalLM.from_pretrained(tmp_path)), logits(model)) < 0.02


def test_an_export_says_who_can_run_it_and_what_it_cannot_hold(ao, hf, python, tmp_path):
    llama = ao.freeze(transformers_model("llama"))
    with pytest.warns(UserWarning, match="SGLang cannot.*rotate=False"):
        hf.export_compressed_tensors(llama, tmp_path / "llama", rotate=True)
    with pytest.raises(ValueError, match=r"ignores its transform_config.*hf\.from_pretrained"):
        CausalLM.from_pretrained(tmp_path / "llama")
    code = "import transformers as t; t.AutoConfig.from_pretrained('llama'); print('read'); "
    code += "t.AutoModelForCausalLM.from_pretrained('llama')"
    printed = run(python, "-u", "-c", code, cwd=tmp_path, status=1)
    assert "read\n" in printed and "import archfit_ops.hf" in printed
    twin = hf.from_pretrained(CausalLM, tmp_path / "llama", config=llama.config)
    assert relative_error(logits(twin), logits(llama)) < 0.02
    llama.config.save_pretrained(tmp_path / "llama")
    assert_same(logits(hf.from_pretrained(CausalLM, tmp_path / "llama")), logits(twin))
    for model, error, message in (
        (ao.freeze(transformers_model("gpt2")), ValueError, "is a frozen Conv1D"),
        (transformers_model("llama"), ValueError, "give it to freeze first"),
        (ao.freeze(nn.Linear(8, 8)), TypeError, "takes a transformers model"),
    ):
        with pytest.raises(error, match=message):
            hf.export_compressed_tensors(model, tmp_path / "other")
    assert not (tmp_path / "other").exists()
