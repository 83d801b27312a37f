import copy
import json
import warnings
from collections import OrderedDict

import pytest
import torch
from torch import nn

from support.copies import pickled
from support.references import relative_error
from support.shell import run

pytestmark = pytest.mark.filterwarnings("ignore:only .* parameters are in int8 layers")


class Tangle(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(10, 16), nn.Linear(16, 10)
        self.head.weight = self.embedding.weight
        self.body = nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.LayerNorm(16))
        self.attention = nn.MultiheadAttention(16, 2)
        self.borrowed, self.wide = nn.Linear(16, 16), nn.Linear(2, 2).double()
        self.depthwise = nn.Conv2d(4, 4, 3, groups=4)

    def project(self, x):
        return x @ self.borrowed.weight

    def forward(self, tokens):
        x = self.body(self.embedding(tokens))
        return self.head(self.project(self.attention(x, x, x)[0]).to(self.head.weight.dtype))


def test_the_report_lists_what_was_left_and_why(ao):
    model = Tangle()
    assert ao.convert(model) is model
    report = ao.conversion_report(model)
    assert list(report.converted) == ["body.0", "body.1", "body.2"]
    assert report.left == {
        "head": "an output head",
        "borrowed": "it may read raw input",
        "attention.out_proj": "MultiheadAttention reads its weight directly",
        "wide": "its parameters are torch.float64",
        "depthwise": "a grouped convolution",
    }
    assert report.other_kinds == {"Embedding": 1, "MultiheadAttention": 1}
    total = sum(parameter.numel() for parameter in model.parameters())
    assert report.share == (17 * 16 + 2 * 16) / total
    assert "1 nn.Linear" in str(report)
    assert f"depthwise: a grouped convolution ({40 / total:.1%})" in str(report)


def test_the_report_is_true_for_the_model_as_it_is(ao):
    model = ao.convert(Tangle(), include="head")
    ao.convert(model, "nn.Linear", skip="borrowed", include="head")
    assert type(model.borrowed) is nn.Linear
    model.extra = nn.Linear(4, 4)
    report = ao.conversion_report(nn.Sequential(model))
    assert list(report.converted) == ["0.head", "0.body.0", "0.body.1", "0.body.2"]
    assert report.left["0.borrowed"] == "skipped" and "did not reach" in report.left["0.extra"]
    with pytest.raises(ValueError, match="has no report"):
        ao.conversion_report(Tangle())


@pytest.mark.parametrize("verb", ["convert", "freeze"])
def test_a_warning_says_when_little_is_int8(ao, verb):
    def model():
        layers = {"tokens": nn.Embedding(200, 16), "a": nn.Linear(16, 16), "b": nn.Linear(16, 64)}
        return nn.Sequential(OrderedDict(layers))

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        getattr(ao, verb)(model())
        getattr(ao, verb)(model(), skip="a")
    experts = model()
    experts.experts = nn.ParameterList([torch.zeros(64, 16, 64)])
    with pytest.warns(UserWarning, match=r"(?s)only 1.6% .*1 ParameterList \(93.5%\)"):
        getattr(ao, verb)(experts)


class Timm(nn.ModuleDict):
    def get_classifier(self):
        return self["fc"]


@pytest.mark.parametrize(
    ("make", "name", "outputs"),
    [
        (nn.ModuleDict, "lm_head", 8),
        (nn.ModuleDict, "classifier", 8),
        (nn.ModuleDict, "to_vocabulary", 50),
        (Timm, "fc", 8),
    ],
)
@pytest.mark.parametrize("verb", ["convert", "freeze"])
def test_a_head_stays_in_float_unless_included(ao, verb, make, name, outputs):
    layers = {"tokens": nn.Embedding(50, 16), "body": nn.Linear(16, 50)}
    model = getattr(ao, verb)(make({**layers, name: nn.Linear(50, outputs)}), include="body")
    assert ao.conversion_report(model).left == {name: "an output head"}
    assert list(
        ao.conversion_report(getattr(ao, verb)(model, include=["body", name])).converted
    ) == [
        "body",
        name,
    ]


@pytest.mark.parametrize("verb", ["convert", "freeze"])
@torch.no_grad()
def test_an_encoder_runs_its_int8_layers_in_evaluation(ao, device, verb):
    layer = nn.TransformerEncoderLayer(64, 4, 256, dropout=0, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 2).to(device), torch.randn(2, 5, 64, device=device)
    padding = torch.arange(5, device=device) >= torch.tensor([[5], [3]], device=device)
    expected = model(x, src_key_padding_mask=padding)
    in_training = getattr(ao, verb)(model)(x, src_key_padding_mask=padding)
    assert "layers.1.linear2" in ao.conversion_report(model).converted
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        in_evaluation = model.eval()(x, src_key_padding_mask=padding)
    matmul = "archfit_ops::" + ("quantize_linear" if verb == "freeze" else "linear")
    assert sum(event.name == matmul for event in profile.events()) == 4
    assert relative_error(in_evaluation, in_training) < 0.005
    assert 0 < relative_error(in_evaluation, expected) < 0.01


def test_subclasses_keep_their_own_forward(ao):
    class Doubling(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    model = ao.convert(nn.Sequential(Doubling(4, 4)))
    assert type(model[0]) is Doubling
    assert "subclass" in ao.conversion_report(model).left["0"]


@pytest.mark.parametrize("verb", ["convert", "freeze"])
def test_a_lazy_layer_is_left_to_take_its_shape(ao, verb):
    model = getattr(ao, verb)(nn.Sequential(nn.LazyLinear(4), nn.Linear(4, 4)))
    assert list(ao.conversion_report(model).converted) == ["1"]
    assert model(torch.ones(2, 3)).shape == (2, 4)


def test_parameters_ties_and_hooks_survive(ao):
    model, calls = Tangle(), []
    parameters = list(map(id, model.parameters()))
    model.head.register_forward_hook(lambda *_: calls.append(1))
    ao.convert(model)(torch.arange(5))
    assert list(map(id, model.parameters())) == parameters
    assert model.head.weight is model.embedding.weight
    assert calls == [1]


def test_state_dicts_and_pickles_go_both_ways(ao):
    original, converted, tokens = Tangle(), ao.convert(Tangle()).eval(), torch.arange(5)
    converted(tokens)
    converted.load_state_dict(original.state_dict())
    restored = Tangle()
    restored.load_state_dict(converted.state_dict())
    assert restored(tokens).equal(original(tokens))
    for twin in (pickled(converted), copy.deepcopy(converted)):
        assert twin(tokens).equal(converted(tokens))


@pytest.mark.parametrize(
    ("options", "converted"),
    [
        ({"ops": ["nn.ReLU", nn.LayerNorm]}, ["body.1", "body.2"]),
        ({"ops": "nn.Linear", "skip": "body", "include": "borrowed"}, ["borrowed"]),
        ({"ops": []}, []),
        ({"skip": ["body"], "include": "*"}, ["head", "borrowed"]),
        ({"skip": ["*.0", nn.ReLU]}, ["body.2"]),
    ],
)
def test_ops_and_skip(ao, options, converted):
    assert list(ao.conversion_report(ao.convert(Tangle(), **options)).converted) == converted


def test_mistakes_change_nothing(ao):
    model = Tangle()
    with pytest.raises(ValueError, match=r"'nn.Conv3d'; the valid ones are nn.Linear, nn.Conv2d"):
        ao.convert(model, ["nn.Linear", "nn.Conv3d"])
    with pytest.raises(ValueError, match="'haed', which matches nothing"):
        ao.convert(model, skip=["haed"])
    with pytest.raises(ValueError, match="include has 'haed'"):
        ao.convert(model, include="haed")
    assert type(model.borrowed) is nn.Linear


def test_the_default_can_be_changed_afterwards(ao, python, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    command, file = (python, "-m", "archfit_ops", "ops"), tmp_path / "archfit-ops" / "config.json"
    run(*command, "nn.Linear", "nn.ReLU")
    assert "the valid ones are" in run(*command, "nn.Tanh", status=2)
    assert json.loads(file.read_text()) == {"ops": ["nn.Linear", "nn.ReLU"]}
    assert set(ao.conversion_report(ao.convert(Tangle())).converted.values()) == {
        "nn.Linear",
        "nn.ReLU",
    }
    file.write_text("{")
    with pytest.raises(ValueError, match=r"config.json is damaged.*--reset"):
        ao.convert(Tangle())
    assert "nn.Conv2d" in run(*command, "--reset")
