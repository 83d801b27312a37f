"""A pickle or a deep copy of another such copy is as good as the original."""

import copy
import itertools
import pickle

import pytest
import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from support.copies import pickled
from support.images import ResidualNet, with_trained_norms
from support.references import assert_same
from support.shell import REPOSITORY
from support.small_models import GatedBlock, image_model, images, tokens, transformers_model


def cloudpickled(model):
    """Ray, Spark and joblib send a model to their workers in this way."""
    return pickle.loads(pytest.importorskip("cloudpickle").dumps(model))


def converted(ao):
    return ao.convert(image_model(), include="*"), images()


def frozen(ao):
    return ao.freeze(image_model(), include="*"), images()


def lone_layer(ao):
    return ao.freeze(nn.Linear(32, 32), include="*"), torch.randn(3, 32)


def fused(ao):
    return ao.freeze(GatedBlock().bfloat16(), include="*"), torch.randn(3, 32).bfloat16()


def calibrated(ao):
    x = torch.randn(2, 3, 16, 16)
    return ao.freeze(with_trained_norms(ResidualNet()), calibration=[x]), x


def mixture(ao):
    pytest.importorskip("transformers")
    model = transformers_model("mixtral", num_local_experts=4).bfloat16()
    return ao.freeze(model), tokens()


def from_an_earlier_release(ao):
    saved = torch.load(REPOSITORY / "tests/fixtures/calibrated-format-1.pt", weights_only=False)
    return saved["model"], saved["input"]


@pytest.mark.parametrize(
    "make",
    [converted, frozen, lone_layer, fused, calibrated, mixture, from_an_earlier_release],
)
@torch.no_grad()
def test_any_two_copies_in_a_row(ao, make):
    def result(model):
        y = model(x)
        return getattr(y, "logits", y)

    model, x = make(ao)
    expected, report = result(model), ao.conversion_report(model)
    for first, second in itertools.product([pickled, cloudpickled, copy.deepcopy], repeat=2):
        twin = second(first(model))  # the first copy is gone, so nothing may still refer to it
        assert_same(result(twin), expected)
        assert ao.conversion_report(twin) == report
        twin.load_state_dict(model.state_dict())
        assert_same(result(twin), expected)


def test_hooks_that_another_process_adds_displace_no_check(ao, monkeypatch):
    monkeypatch.setattr(RemovableHandle, "next_id", 0)
    model = pickled(converted(ao)[0])
    monkeypatch.setattr(RemovableHandle, "next_id", 0)  # as a new process starts
    ao.freeze(model, include="*")
    before = copy.deepcopy(model.state_dict())
    state = frozen(ao)[0].state_dict() | image_model()[5].state_dict(prefix="5.")
    with pytest.raises(RuntimeError, match="cannot load 5"):
        model.load_state_dict(state)
    for name, value in model.state_dict().items():
        assert_same(value, before[name])


@pytest.mark.parametrize("copied", [pickled, cloudpickled, copy.deepcopy])
def test_a_forward_that_was_taken_from_another_layer_stays_that_layers(ao, copied):
    model = ao.convert(nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32)), include="*")
    model[1].forward, x = model[0].forward, torch.randn(3, 32)
    if copied is pickled and torch.__version__ < "2.11":
        pytest.skip("there, a method is bound to its module, and pickle finds the class's")
    assert_same(copied(model)(x), model(x))


def test_a_pickle_that_holds_its_forms_methods_can_be_copied(ao):
    path = REPOSITORY / "tests/fixtures/frozen-pickle-with-methods.pt"
    saved = torch.load(path, weights_only=False)
    for copied in pickled, copy.deepcopy:
        assert_same(copied(saved["model"])(saved["input"]), saved["output"])
