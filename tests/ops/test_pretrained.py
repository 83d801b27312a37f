"""from_pretrained and save_pretrained, also against the real compressed-tensors package."""

import importlib
import json

import pytest
import torch

from support.references import assert_same, relative_error
from support.shell import run
from support.small_models import GatedBlock, logits, transformers_model

transformers = pytest.importorskip("transformers")
safetensors = pytest.importorskip("safetensors.torch")
CausalLM = transformers.AutoModelForCausalLM


@pytest.fixture
def hf(ao):
    return importlib.import_module("archfit_ops.hf")


def saved(model, folder, **options):
    model.save_pretrained(folder, **options)
    return folder


def edit_quantization_config(folder, change):
    config = json.loads((folder / "config.json").read_text())
    change(config["quantization_config"])
    (folder / "config.json").write_text(json.dumps(config))


def assert_same_state(actual, expected):
    torch.testing.assert_close(
        actual.state_dict(), expected.state_dict(), rtol=0, atol=0, check_device=False
    )


@pytest.mark.parametrize("rotate", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("family", ["llama", "gpt2", "t5"])
def test_it_loads_as_int8_and_stays_so(ao, hf, device, tmp_path, family, dtype, rotate):
    original = transformers_model(family)
    load, place = type(original).from_pretrained, {"dtype": dtype, "device_map": device}
    folder, skip = saved(original, tmp_path / "float"), "*.0.*.[oc]*"
    expected = ao.freeze(load(folder, **place), skip, rotate)
    model = load(folder, quantization_config=hf.Int8Config(skip, rotate), **place)
    folder = saved(model, tmp_path / "int8", max_shard_size="20KB")
    twins = [model, hf.from_pretrained(type(original), folder, **place)]
    for twin in [*twins, load(folder, **place)] if rotate else twins:
        assert_same_state(twin, expected)
        assert_same(logits(twin, device), logits(expected, device))


def test_each_weight_is_frozen_before_the_next_is_read(ao, hf, tmp_path, monkeypatch):
    in_memory, convert = [], hf.quantizer._FreezeOnLoad.convert

    def counting(self, *arguments, **keywords):
        result = convert(self, *arguments, **keywords)
        blocks = keywords["model"].model.layers
        in_memory.append(sum(p.dim() == 2 and not p.is_meta for p in blocks.parameters()))
        return result

    monkeypatch.setattr(hf.quantizer._FreezeOnLoad, "convert", counting)
    loaded = hf.from_pretrained(CausalLM, saved(transformers_model("llama"), tmp_path))
    assert in_memory == [0] * 14
    assert loaded.generate(torch.tensor([[5]]), min_new_tokens=3, max_new_tokens=3).shape == (1, 4)


@pytest.mark.parametrize("prepare", ["float", "frozen"])
def test_transformers_reserves_gpu_memory_for_int8_weights(ao, hf, tmp_path, monkeypatch, prepare):
    modeling, reserved = transformers.modeling_utils, []

    def count_as_for_a_gpu(model, places, quantizer):
        reserved.extend(modeling.get_total_byte_count(model, places, quantizer).values())

    monkeypatch.setattr(modeling, "caching_allocator_warmup", count_as_for_a_gpu)
    model = transformers_model("llama")
    saved(ao.freeze(model) if prepare == "frozen" else model, tmp_path)
    held = hf.from_pretrained(CausalLM, tmp_path, device_map="cpu").get_memory_footprint()
    assert reserved == [pytest.approx(held, rel=0.05)]


def test_what_freeze_made_reloads_also_under_another_head(ao, hf, tmp_path):
    model = ao.freeze(transformers_model("llama"), skip="*.up_proj")
    assert_same_state(CausalLM.from_pretrained(saved(model, tmp_path)), model)
    assert_same_state(transformers.AutoModel.from_pretrained(tmp_path), model.model)
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path)
    assert_same_state(classifier.model, model.model)
    assert type(classifier.score) is torch.nn.Linear


def test_a_process_that_froze_a_model_can_reload_it(python, tmp_path):
    saved(transformers_model("llama"), tmp_path / "float")
    code = """if True:
        from archfit_ops import freeze
        from transformers import LlamaForCausalLM
        freeze(LlamaForCausalLM.from_pretrained("float")).save_pretrained("int8")
        print(LlamaForCausalLM.from_pretrained("int8").model.layers[0].mlp.up_proj)
        """
    assert "frozen, rotate=True" in run(python, "-c", code, cwd=tmp_path)


def test_a_process_without_the_quantizer_is_told_to_import_it(ao, hf, python, tmp_path):
    saved(ao.freeze(transformers_model("llama")), tmp_path / "first")
    saved(CausalLM.from_pretrained(tmp_path / "first"), tmp_path / "second")
    code = """if True:
        from transformers import AutoModelForCausalLM
        for folder in ("first", "second"):
            try:
                AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
            except ValueError as error:
                print(error)
        """
    assert run(python, "-c", code, cwd=tmp_path).count("import archfit_ops.hf to load") == 2


def test_a_saved_config_still_makes_a_model(ao, hf, tmp_path):
    model = ao.freeze(transformers_model("llama"))
    twin = CausalLM.from_config(transformers.AutoConfig.from_pretrained(saved(model, tmp_path)))
    ao.freeze(twin).load_state_dict(model.state_dict())
    assert_same(logits(twin), logits(model))


@pytest.mark.filterwarnings("ignore:only .* of the model's parameters")
def test_experts_keep_their_implementation(ao, hf, tmp_path):
    sizes = {"vocab_size": 100, "hidden_size": 64, "intermediate_size": 32}
    config = transformers.MixtralConfig(num_hidden_layers=1, **sizes)
    model = ao.freeze(CausalLM.from_config(config).eval())
    twin = CausalLM.from_pretrained(saved(model, tmp_path))
    assert twin.config._experts_implementation == model.config._experts_implementation
    assert_same(logits(twin), logits(model))


@pytest.mark.filterwarnings("ignore:only .* of the model's parameters")
@pytest.mark.parametrize("rotate", [False, True])
def test_a_model_reloads_if_only_a_part_was_given_to_freeze(ao, hf, tmp_path, rotate):
    model = transformers_model("llama")
    for part in (model.model.layers[0].mlp.up_proj, model.model.layers):
        ao.freeze(part, rotate=rotate)
        assert_same_state(hf.from_pretrained(CausalLM, saved(model, tmp_path)), model)
        if rotate:  # the other layout goes to the compressed-tensors package
            assert_same_state(CausalLM.from_pretrained(tmp_path), model)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("weight_scale", None, "no weight_scale"),
        ("weight", None, "no weight;"),
        ("weight", torch.ones(160, 64), "its weight here is torch.float32"),
        ("weight_rotation", torch.tensor([2, 64], dtype=torch.int32), "upgrade archfit-ops"),
    ],
)
def test_a_damaged_checkpoint_is_refused(ao, hf, tmp_path, key, value, message):
    file = saved(ao.freeze(transformers_model("llama")), tmp_path) / "model.safetensors"
    state = safetensors.load(file.read_bytes()) | {f"model.layers.1.mlp.up_proj.{key}": value}
    safetensors.save_file({k: v for k, v in state.items() if v is not None}, file)
    with pytest.raises(ValueError, match=rf"model\.layers\.1\.mlp\.up_proj: .*{message}"):
        CausalLM.from_pretrained(tmp_path)


def test_a_later_format_and_offloading_are_refused(ao, hf, tmp_path):
    saved(ao.freeze(transformers_model("llama")), tmp_path)
    with pytest.raises(ValueError, match="offloads part of the model"):
        CausalLM.from_pretrained(tmp_path, device_map={"model": "cpu", "lm_head": "disk"})
    edit_quantization_config(tmp_path, lambda config: config.update(format=3))
    with pytest.raises(ValueError, match=r"format 3.*upgrade archfit-ops"):
        CausalLM.from_pretrained(tmp_path)


def written_by_compressed_tensors(model, folder, scheme="W8A8"):
    library = pytest.importorskip("compressed_tensors")
    quantization = library.quantization
    config = quantization.QuantizationConfig(config_groups={scheme: ["Linear"]}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for layer in model.modules():
        if hasattr(layer, "weight_scale"):  # the range that its calibration uses, with -128
            layer.weight_scale.data.copy_(layer.weight.abs().amax(1, keepdim=True) / 127.5)
    compressor = library.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    compressor.update_config(saved(model, folder))
    return folder


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_compressed_tensors_checkpoint_runs_without_expanding(ao, hf, device, tmp_path, dtype):
    original = transformers_model("llama").to(dtype)
    expected = logits(original)
    written_by_compressed_tensors(original, tmp_path)
    model = hf.from_pretrained(CausalLM, tmp_path, device_map=device, use_cache=False)
    assert not model.config.use_cache and len(ao.conversion_report(model).frozen) == 14
    stored, key = (
        safetensors.load_file(tmp_path / "model.safetensors"),
        "model.layers.0.mlp.up_proj",
    )
    assert stored[f"{key}.weight"].min() == -128
    assert_same(model.get_submodule(key).weight_int8, stored[f"{key}.weight"])
    actual = logits(model, device).cpu()
    assert relative_error(actual, expected) < 0.02
    assert relative_error(actual, logits(CausalLM.from_pretrained(tmp_path))) < 0.02


@pytest.mark.parametrize("part", ["", "model"])
def test_compressed_tensors_runs_what_an_unrotated_model_saves(ao, tmp_path, part):
    pytest.importorskip("compressed_tensors")
    model = transformers_model("llama")
    ao.freeze(model.get_submodule(part), skip="*.1.mlp", rotate=False)
    theirs, info = CausalLM.from_pretrained(saved(model, tmp_path), output_loading_info=True)
    assert type(theirs.hf_quantizer).__name__ == "CompressedTensorsHfQuantizer"
    assert not info["missing_keys"] and not info["unexpected_keys"]
    assert relative_error(logits(theirs), logits(model)) < 0.01


def group(config):
    return config["config_groups"]["group_0"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda c: c.update(quant_method="gptq"), "quant_method=gptq"),
        (lambda c: c.update(format="pack-quantized"), "format=pack-quantized"),
        (lambda c: c.update(kv_cache_scheme={"num_bits": 8}), "a kv_cache_scheme"),
        (lambda c: c.update(transform_config={"config_groups": {"u": {}}}), "a transform_config"),
        (lambda c: c.update(sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24-bitmask"),
        (lambda c: group(c).update(input_activations=None), "unquantized input_activations"),
        (lambda c: group(c)["weights"].update(num_bits=4), "weights with num_bits=4"),
        (lambda c: group(c)["weights"].update(type="float"), "weights with type=float"),
        (lambda c: group(c)["weights"].update(strategy="group"), "weights with strategy=group"),
        (lambda c: group(c)["input_activations"].update(dynamic=False), "dynamic=False"),
        (lambda c: group(c)["input_activations"].update(symmetric=False), "symmetric=False"),
    ],
)
def test_another_scheme_is_refused_by_name(ao, hf, tmp_path, change, message):
    saved(ao.freeze(transformers_model("llama"), rotate=False), tmp_path)
    edit_quantization_config(tmp_path, change)
    with pytest.raises(ValueError, match=f"cannot run .*{message}"):
        hf.from_pretrained(CausalLM, tmp_path)


@torch.no_grad()
def test_a_calibrated_model_keeps_its_scales(ao, hf, device, tmp_path):
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[32, 32], depths=[1, 2])
    model = transformers.ResNetForImageClassification(config).to(device)
    x = torch.randn(4, 3, 32, 32, device=device)
    ao.freeze(model, calibration=[{"pixel_values": x}])
    loaded = type(model).from_pretrained(saved(model, tmp_path), device_map=device)
    assert_same_state(loaded, model)
    assert_same(loaded(x).logits, model(x).logits)
    report = ao.conversion_report(loaded)
    assert report.static == report.frozen == ao.conversion_report(model).static


@pytest.mark.skipif(torch.__version__ < "2.11", reason="older releases filter no guards")
def test_the_compile_config_drops_guards_but_still_tells_models_apart(ao, hf):
    keep, counts, x = hf.compile_config().options["guard_filter_fn"], [], torch.randn(3, 32)

    def counted(guards):
        counts.append((sum(kept := keep(guards)), len(guards)))
        return kept

    run = torch.compile(lambda m: m(x), backend="eager", options={"guard_filter_fn": counted})
    for options in {}, {"rotate": False}, {"skip": "up"}:
        model = ao.freeze(GatedBlock(), include="*", **options)
        assert_same(run(model), model(x))
    assert len(counts) == 3 and all(kept < 0.9 * total for kept, total in counts)
