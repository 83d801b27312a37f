"""After convert or freeze, a model is still the user's, and training never misses its weights."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional

from support.images import ResidualNet, with_trained_norms
from support.references import assert_same, relative_error
from support.small_models import GatedBlock, logits, tokens, transformers_model

pytestmark = pytest.mark.filterwarnings("ignore:only .* parameters are in int8 layers")
WAYS = {
    "frozen": lambda ao: (
        lambda model: ao.freeze(model, include="*"),
        GatedBlock().bfloat16(),
        torch.randn(4, 32).bfloat16(),
    ),
    "converted": lambda ao: (ao.convert, ResidualNet(), torch.randn(2, 3, 16, 16)),
    "calibrated": lambda ao: (
        lambda model: ao.freeze(model, calibration=[torch.randn(4, 3, 16, 16)]),
        with_trained_norms(ResidualNet()),
        torch.randn(2, 3, 16, 16),
    ),
}
EVERY_WAY = pytest.mark.parametrize("way", WAYS)


@EVERY_WAY
@torch.no_grad()
def test_every_module_keeps_its_class_also_in_copies(ao, way):
    verb, model, x = WAYS[way](ao)
    classes, expected = [type(module) for module in model.modules()], verb(model.eval())(x)
    report = ao.conversion_report(model)
    assert report.converted and (report.fused or report.static)
    for twin in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model)), copy.copy(model)):
        assert [type(module) for module in twin.modules()] == classes
        assert_same(twin(x), expected)
        assert ao.conversion_report(twin) == report


@pytest.mark.skipif(torch.__version__ < "2.11", reason="its compiler needs strong references")
@EVERY_WAY
@torch.no_grad()
def test_a_deleted_model_is_freed_at_once_and_its_copies_live_on(ao, way):
    verb, model, x = WAYS[way](ao)
    expected, twin, forward = (
        verb(model.eval())(x),
        copy.deepcopy(model),
        vars(model).get("forward"),
    )
    references = [weakref.ref(each) for each in (*model.modules(), *model.buffers())]
    gc.collect()
    gc.disable()
    try:
        model(x)
        del model
        assert not any(reference() is not None for reference in references)
    finally:
        gc.enable()
    assert_same(twin(x), expected)
    if way != "converted":  # whose outermost module has its class's own forward
        with pytest.raises(ReferenceError, match="keep the module in a variable"):
            forward(x)


@torch.no_grad()
def test_shallow_copies_and_replicas_compute_with_their_own_state(ao):
    norm, x = ao.convert(nn.BatchNorm2d(8)), torch.randn(4, 8, 3, 3) + 5
    assert copy.copy(norm).eval()(x).mean() > 4
    layer, other = (ao.freeze(nn.Linear(8, 8, bias=False)) for _ in range(2))
    replica = layer._replicate_for_data_parallel()
    replica._parameters["bias"] = None  # as DataParallel fills it
    replica._buffers.update(other._buffers)
    assert_same(replica(x[..., 0, 0]), other(x[..., 0, 0]))
    assert_same(replica.weight.clone(), other.weight.clone())


class AsksForItsClass(GatedBlock):
    def forward(self, x):
        return self.gate(x) + self.up(x) + super(type(self), self).forward(x)


@torch.no_grad()
def test_super_and_a_later_change_of_class(ao):
    class Negated(nn.Linear):
        def forward(self, x):
            return -super().forward(x)

    original, x = AsksForItsClass(), torch.randn(4, 32)
    assert relative_error(ao.freeze(copy.deepcopy(original), include="*")(x), original(x)) < 0.02
    for verb in (ao.convert, ao.freeze):
        layer = verb(copy.deepcopy(original.up))
        layer.__class__ = Negated
        for twin in (layer, copy.deepcopy(layer)):
            assert relative_error(twin(x), -original.up(x)) < 0.02


def test_a_library_that_patches_module_does_not_cast_the_scales(ao, monkeypatch):
    layer, apply = ao.freeze(nn.Linear(8, 8)), nn.Module._apply
    monkeypatch.setattr(nn.Module, "_apply", lambda *args: apply(*args))
    assert (layer.half().bias.dtype, layer.weight_scale.dtype) == (torch.float16, torch.float32)


@pytest.mark.skipif(torch.__version__ < "2.11", reason="it compiles each module by itself")
@pytest.mark.parametrize("verb", ["convert", "freeze"])
@torch.no_grad()
def test_blocks_that_are_compiled_one_by_one_share_a_graph(ao, verb):
    torch.compiler.reset()
    model, graphs = (
        getattr(ao, verb)(nn.Sequential(*(GatedBlock() for _ in range(3))), include="*"),
        [],
    )
    expected = model(x := torch.randn(4, 32))

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    for block in model:
        block.compile(backend=backend, fullgraph=True)
    assert_same(model(x), expected)
    assert len(graphs) == 1


@torch.no_grad()
def test_a_layer_stays_int8_when_accelerate_wraps_and_unwraps_it(ao):
    accelerate = pytest.importorskip("accelerate")
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    layer, x = ao.convert(nn.Linear(32, 32)), torch.randn(4, 32)
    expected, accelerator = layer(x), accelerate.Accelerator(mixed_precision="bf16", cpu=True)
    try:
        assert_same(accelerator.prepare(layer)(x), expected.bfloat16().float())
        accelerator.unwrap_model(layer, keep_fp32_wrapper=False)
    finally:
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    for twin in (layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert_same(twin(x), expected)


def test_accelerate_finds_every_block_by_its_name(ao):
    utilities = pytest.importorskip("accelerate.utils.dataclasses")
    model = ao.freeze(transformers_model("llama", num_hidden_layers=3), skip="*.1.mlp")
    cls = utilities.get_module_class_from_name(model, "LlamaDecoderLayer")
    assert sum(isinstance(module, cls) for module in model.modules()) == 3


@pytest.mark.parametrize("verb", ["convert", "freeze"])
def test_falcons_linear_is_int8(ao, verb):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 100, "hidden_size": 64, "num_attention_heads": 4}
    config = transformers.FalconConfig(num_hidden_layers=1, bias=True, **sizes)
    model = transformers.FalconForCausalLM(config).eval()
    expected, report = logits(model), ao.conversion_report(getattr(ao, verb)(model))
    assert report.left == {"lm_head": "an output head"}
    assert type(model.transformer.h[0].mlp.dense_4h_to_h).__name__ == "FalconLinear"
    assert 0 < relative_error(logits(model), expected) < 0.02


GAIN = 1
SUBCLASSES = {
    "only its own start": (True, None),
    "functional": (True, lambda self, x: functional.linear(x, self.weight, self.bias)),
    "no bias": (False, lambda self, x: x @ self.weight.T),
    "twice the bias": (False, lambda self, x: x @ self.weight.T + self.bias + self.bias),
    "a global": (False, lambda self, x: functional.linear(x, self.weight, self.bias) * GAIN),
    "an option": (False, lambda self, x, n=0: functional.linear(x, self.weight, self.bias) + n),
    "its mode": (False, lambda self, x: x if self.training else nn.Linear.forward(self, x)),
    "a limit": (False, lambda self, x: functional.linear(x * (x < 99), self.weight, self.bias)),
}


@pytest.mark.parametrize("name", SUBCLASSES)
def test_a_subclass_is_frozen_only_if_it_always_computes_the_same(ao, name):
    is_the_same, forward = SUBCLASSES[name]
    layer = type("Subclass", (nn.Linear,), {"forward": forward} if forward else {})(8, 8).eval()
    assert bool(ao.conversion_report(ao.freeze(layer)).frozen) == is_the_same


WRITES = {
    "itself": lambda weight: weight.mul_(2),
    "its data": lambda weight: weight.data.zero_(),
    "a view": lambda weight: weight.T[:2].add_(1),
}


@pytest.mark.parametrize("write", WRITES)
@torch.no_grad()
def test_compiled_code_cannot_write_to_a_frozen_weight(ao, write):
    layer, x = ao.freeze(nn.Linear(8, 8)), torch.randn(2, 8)
    expected = layer(x)

    def run(x):
        WRITES[write](layer.weight)
        return layer(x)

    with pytest.raises(RuntimeError, match="this weight is frozen"):
        torch.compile(run, backend="aot_eager")(x)
    assert_same(layer(x), expected)


def step(model, parameters):
    optimizer = torch.optim.SGD(parameters, lr=0.1)
    model(tokens(), labels=tokens()).loss.backward()
    optimizer.step()


def test_training_the_whole_of_a_frozen_model_raises_before_any_change(ao):
    frozen = ao.freeze(transformers_model("llama"))
    for model in (frozen, copy.deepcopy(frozen), pickle.loads(pickle.dumps(frozen))):
        before = logits(model)
        with pytest.raises(RuntimeError, match=r"whole of a frozen LlamaForCausalLM.*LoRA"):
            step(model, model.parameters())
        assert_same(logits(model), before)
    step(frozen, frozen.lm_head.parameters())
    frozen.model.requires_grad_(False)
    step(frozen, frozen.parameters())
    assert not logits(frozen).equal(before)


@pytest.mark.parametrize("family", ["llama", "bert"])
def test_one_fixed_parameter_does_not_hide_training_the_whole_model(ao, family):
    model = ao.freeze(transformers_model(family))
    for parameter in model.parameters():
        model.requires_grad_(True)
        parameter.requires_grad_(False)
        with pytest.raises(RuntimeError, match="int8 weights cannot be trained"):
            torch.optim.SGD(model.parameters()).step()


@pytest.mark.parametrize("parts", [["cls."], ["LayerNorm"], ["cls.", "bias"]], ids="+".join)
def test_a_head_or_the_norms_or_the_biases_of_a_frozen_model_train(ao, parts):
    model = ao.freeze(transformers_model("bert"))  # its head has a frozen layer
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(any(part in name for part in parts))
    before = logits(model)
    step(model, model.parameters())
    assert not logits(model).equal(before)


def test_trainer_evaluates_a_frozen_model_but_does_not_train_it(ao, tmp_path):
    transformers = pytest.importorskip("transformers")
    data = [{"input_ids": row, "labels": row} for row in tokens()]
    arguments = transformers.TrainingArguments(tmp_path, max_steps=1, use_cpu=True, report_to=[])
    model = ao.freeze(transformers_model("llama"))
    trainer = transformers.Trainer(model, arguments, train_dataset=data, eval_dataset=data)
    assert trainer.evaluate()["eval_loss"] > 0
    with pytest.raises(RuntimeError, match="int8 weights cannot be trained"):
        trainer.train()


@pytest.mark.parametrize("name", ["down_proj", "mlp"])
def test_pefts_modules_to_save_train_in_float_and_load_again(ao, tmp_path, name):
    peft = pytest.importorskip("peft")
    base = ao.freeze(transformers_model("llama"))
    config = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=[name])
    model = peft.get_peft_model(copy.deepcopy(base), config)
    step(model, model.parameters())
    trained = [key for key, p in model.named_parameters() if p.grad is not None and p.grad.any()]
    assert sum("modules_to_save" in key and "down_proj" in key for key in trained) == 2
    with model.disable_adapter():
        assert_same(logits(model), logits(base))
    model.save_pretrained(tmp_path)
    assert_same(logits(peft.PeftModel.from_pretrained(base, tmp_path)), logits(model))
