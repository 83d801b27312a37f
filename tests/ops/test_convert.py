import copy
import io
import json

import pytest
import torch
from torch import nn

from support.shell import run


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
    assert list(report.converted) == ["head", "body.0", "body.1", "body.2"]
    assert report.left == {
        "attention.out_proj": "MultiheadAttention reads its weight directly",
        "borrowed": "Tangle reads its weight directly",
        "wide": "its parameters are torch.float64",
        "depthwise": "a grouped convolution",
    }
    assert type(model.borrowed) is nn.Linear
    assert report.other_kinds == {"Embedding": 1, "MultiheadAttention": 1}
    assert type(ao.convert(model, skip="head").head) is nn.Linear
    assert "2 nn.Linear" in str(report) and "depthwise: a grouped convolution" in str(report)


def test_subclasses_keep_their_own_forward(ao):
    class Doubling(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    model = ao.convert(nn.Sequential(Doubling(4, 4)))
    assert type(model[0]) is Doubling
    assert "subclass" in ao.conversion_report(model).left["0"]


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
    torch.save(converted, file := io.BytesIO())
    file.seek(0)
    for twin in (torch.load(file, weights_only=False), copy.deepcopy(converted)):
        assert twin(tokens).equal(converted(tokens))


@pytest.mark.parametrize(
    ("options", "converted"),
    [
        ({"ops": ["nn.ReLU", nn.LayerNorm]}, ["body.1", "body.2"]),
        ({"ops": "nn.Linear", "skip": "head"}, ["body.0"]),
        ({"ops": []}, []),
        ({"skip": ["body"]}, ["head"]),
        ({"skip": ["*.0", nn.ReLU]}, ["head", "body.2"]),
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
    assert type(model.head) is nn.Linear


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
