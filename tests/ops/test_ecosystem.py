"""convert and freeze on transformers' models, with peft and under accelerate."""

import copy
from pydoc_data.topics import topics

import pytest
import torch
from torch import nn

from support.copies import pickled
from support.references import assert_same, relative_error
from support.shell import run
from support.small_models import image_model, images, logits, tokens, transformers_model

transformers = pytest.importorskip("transformers")
accelerate = pytest.importorskip("accelerate")
peft = pytest.importorskip("peft")

pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out is set to False")
VERBS = pytest.mark.parametrize("verb", ["convert", "freeze"])


def test_they_stay_optional(python):
    code = """if True:
        import sys, torch, archfit_ops as ao
        ao.freeze(ao.convert(torch.nn.Linear(4, 4)))
        print({"transformers", "compressed_tensors", "peft", "accelerate"} & set(sys.modules))
        """
    assert run(python, "-c", code).splitlines()[-1] == "set()"


@VERBS
@pytest.mark.parametrize(("family", "count"), [("llama", 14), ("gpt2", 8), ("t5", 32)])
def test_every_product_but_the_head_is_int8(ao, device, verb, family, count):
    model = transformers_model(family, **{"num_decoder_layers": 2} if family == "t5" else {})
    expected = logits(model.to(device), device)
    report = ao.conversion_report(getattr(ao, verb)(model))
    assert report.left == {"lm_head": "an output head"}
    assert sum(kind in ("nn.Linear", "Conv1D") for kind in report.converted.values()) == count
    assert 0 < relative_error(logits(model, device), expected) < 0.03
    twin = pickled(model)
    assert_same(logits(twin, device), logits(model, device))


def test_conv1d_trains_and_its_frozen_weight_reads_as_before(ao):
    original, x = transformers.pytorch_utils.Conv1D(24, 72), torch.randn(16, 72)
    converted, frozen = ao.convert(copy.deepcopy(original)), ao.freeze(copy.deepcopy(original))
    for layer in (original, converted):
        layer(x).square().sum().backward()
    assert relative_error(converted.weight.grad, original.weight.grad) < 0.02
    assert frozen.state_dict()["weight"].shape == (24, 1, 1, 1, 1, 72)
    assert relative_error(frozen.weight, original.weight) < 0.01
    assert relative_error(frozen(x), original(x)) < 0.02


def test_a_real_language_model_keeps_its_predictions(ao):
    if pytest.importorskip("huggingface_hub").is_offline_mode():
        pytest.skip("downloads a model")
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    text = transformers.AutoTokenizer.from_pretrained(name)(topics["execmodel"][:1500])
    with torch.no_grad():
        expected = model(torch.tensor([text.input_ids])).logits[0].log_softmax(-1)
        actual = ao.freeze(model)(torch.tensor([text.input_ids])).logits[0].log_softmax(-1)
    assert nn.functional.kl_div(actual, expected, reduction="batchmean", log_target=True) < 0.005


@pytest.mark.gpu
def test_a_smollm2_shaped_model_agrees_on_the_gpu_and_the_cpu(ao):
    shape = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
    original = transformers_model("llama", num_attention_heads=9, num_key_value_heads=3, **shape)
    on_cpu, on_gpu = (ao.freeze(copy.deepcopy(original), device=d) for d in ("cpu", "cuda"))
    torch.testing.assert_close(
        on_gpu.state_dict(), on_cpu.state_dict(), rtol=0, atol=0, check_device=False
    )
    names, compared = ao.conversion_report(on_cpu).frozen, []
    for name in names:

        def compare(layer, inputs, output, twin=on_gpu.get_submodule(name)):  # noqa: B008
            assert_same(twin(inputs[0].cuda()), output)
            compared.append(layer)

        on_cpu.get_submodule(name).register_forward_hook(compare)
    # Attention and norms round differently there, which can move a value to the next integer.
    from_cpu = logits(on_cpu)
    int8_error = relative_error(from_cpu, logits(original))
    assert relative_error(logits(on_gpu, "cuda").cpu(), from_cpu) < int8_error < 0.1
    assert len(compared) == 210


def with_lora(model, **options):
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", **options)
    return peft.get_peft_model(model, config)


def train(model, device="cpu", steps=8):
    """The losses. It ends in evaluation mode."""
    trained, losses = [p for p in model.parameters() if p.requires_grad], []
    optimizer, batch = torch.optim.AdamW(trained, lr=0.01), tokens().to(device)
    for _ in range(steps):
        optimizer.zero_grad()
        losses.append(model(input_ids=batch, labels=batch).loss)
        losses[-1].backward()
        optimizer.step()
    return [loss.item() for loss in losses]


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_lora_merged_into_a_converted_model_takes_effect(ao, family):
    model = with_lora(ao.convert(transformers_model(family)), init_lora_weights=False).eval()
    tuned = logits(model)
    with model.disable_adapter():
        untuned = logits(model)
    merged = logits(model.merge_and_unload())
    assert relative_error(merged, tuned) < 0.05 and relative_error(merged, untuned) > 0.3


@VERBS
def test_adapters_stay_in_float(ao, verb):
    model = with_lora(
        transformers_model("llama"), modules_to_save=["o_proj"], exclude_modules=".*o_proj"
    )
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    report = ao.conversion_report(getattr(ao, verb)(model))
    assert set(report.left.values()) == {"an adapter", "an output head"}
    assert all(name.endswith(("base_layer", "original_module")) for name in report.converted)
    assert len(report.converted) == 14
    assert list(map(id, trained)) == [id(p) for p in model.parameters() if p.requires_grad]


@pytest.mark.parametrize("use_dora", [False, True], ids=["lora", "dora"])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_lora_trains_on_a_frozen_base_as_on_a_float_one(ao, device, family, use_dora):
    original, losses = transformers_model(family).to(device), []
    for base in (ao.freeze(copy.deepcopy(original)), original):
        torch.manual_seed(1)
        losses.append(train(with_lora(base, use_dora=use_dora).eval(), device))
    assert losses[0][-1] < losses[0][0] - 0.2
    assert losses[0] == pytest.approx(losses[1], rel=0.01)


@pytest.mark.parametrize("safe_merge", [False, True])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_merging_is_refused_with_the_way_that_works(ao, tmp_path, family, safe_merge):
    original = transformers_model(family)
    model = with_lora(ao.freeze(copy.deepcopy(original)), init_lora_weights=False).eval()
    tuned = logits(model)
    with pytest.raises(RuntimeError, match="save it, load it onto the float model"):
        model.merge_and_unload(safe_merge=safe_merge)
    assert_same(logits(model), tuned)
    model.save_pretrained(tmp_path)
    merged = peft.PeftModel.from_pretrained(original, tmp_path).merge_and_unload()
    assert relative_error(logits(ao.freeze(merged)), tuned) < 0.05


@pytest.mark.parametrize("family", ["roberta", "distilbert"])
def test_a_classifier_of_two_layers_trains_whole(ao, family):
    sizes = {"vocab_size": 100, "hidden_size": 48, "num_hidden_layers": 1}
    config = transformers.AutoConfig.for_model(family, **sizes)
    original = transformers.AutoModelForSequenceClassification.from_config(config)

    def trained(model):
        lora = peft.LoraConfig(task_type="SEQ_CLS", target_modules=r".*\.(query|q_lin)")
        return [
            n for n, p in peft.get_peft_model(model, lora).named_parameters() if p.requires_grad
        ]

    assert sorted(trained(ao.freeze(copy.deepcopy(original)))) == sorted(trained(original))


def test_lora_on_a_frozen_convolution(ao):
    model = peft.get_peft_model(
        ao.freeze(image_model(), include="0"), peft.LoraConfig(target_modules=["0", "3"])
    )
    model(images()).square().sum().backward()
    trained = [name for name, p in model.named_parameters() if p.grad is not None and p.grad.any()]
    assert trained == [f"base_model.model.{i}.lora_B.default.weight" for i in (0, 3)]
    assert set(ao.conversion_report(model).left.values()) == {"an adapter"}


def test_an_adapter_can_be_taken_off_again(ao):
    base = ao.freeze(transformers_model("llama"))
    expected = logits(base)
    assert_same(logits(with_lora(base, init_lora_weights=False).unload()), expected)


def offload_one_block(model, folder):
    outside = ("model.embed_tokens", "model.rotary_emb", "model.norm", "lm_head", "model.layers.0")
    places = dict.fromkeys(outside, "cpu") | {"model.layers.1": "disk"}
    return accelerate.dispatch_model(model, places, offload_dir=folder)


def test_a_dispatched_model_is_converted(ao, tmp_path):
    model = transformers_model("llama")
    expected = logits(ao.convert(copy.deepcopy(model)))
    ao.convert(offload_one_block(model, tmp_path))
    assert len(ao.conversion_report(model).converted) == 14
    assert_same(logits(model), expected)


def test_offloaded_weights_are_not_mistaken_for_a_model_on_meta(ao, tmp_path):
    model = transformers_model("llama")
    expected = logits(ao.freeze(copy.deepcopy(model), skip="model.layers.1"))
    with pytest.warns(UserWarning, match="its weight is offloaded"):
        ao.freeze(offload_one_block(model, tmp_path))
    left = ao.conversion_report(model).left
    assert left["model.layers.1.mlp.up_proj"] == "its weight is offloaded"
    assert_same(logits(model), expected)


def test_accelerate_loads_a_frozen_checkpoint_or_raises(ao, tmp_path):
    saved, model, file = (
        ao.freeze(image_model(), include="0"),
        ao.freeze(image_model(), include="0"),
        str(tmp_path / "a.bin"),
    )
    torch.save(saved.state_dict(), file)
    accelerate.load_checkpoint_in_model(model, file)
    torch.testing.assert_close(model.state_dict(), saved.state_dict(), rtol=0, atol=0)
    with pytest.raises(ValueError, match="shape"):
        accelerate.load_checkpoint_in_model(model, file, device_map={"": "cpu"})


def test_a_frozen_model_can_be_dispatched(ao, tmp_path):
    model = ao.freeze(transformers_model("llama"))
    expected = logits(model)
    assert_same(logits(offload_one_block(model, tmp_path)), expected)
