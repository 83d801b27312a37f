"""Copies and pickles of an `fx.GraphModule` keep all that freeze or convert gave it."""

import copy
import gc
import weakref

import pytest
import torch
from torch import fx, nn

from support.copies import pickled
from support.references import assert_same

COPIES = pytest.mark.parametrize(
    "copied",
    [pickled, copy.deepcopy, lambda model: pickled(copy.deepcopy(pickled(model)))],
    ids=["pickle", "deepcopy", "each in turn"],
)


def traced():
    """Its two parts stay whole, so that they can be calibrated."""
    parts, graph = nn.Module(), fx.Graph()
    node = graph.placeholder("x")
    for name in "stem", "body":
        layers = nn.Conv2d(8, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 1), nn.ReLU(), nn.Conv2d(8, 8, 1)
        parts.add_module(name, nn.Sequential(*layers))
        node = graph.call_module(name, (node,))
    graph.output(node)
    return fx.GraphModule(parts, graph).eval()


def images():
    return torch.randn(2, 8, 9, 9)


@COPIES
@pytest.mark.parametrize("how", ["convert", "freeze", "calibrate"])
@pytest.mark.parametrize("is_inside", [False, True])
@torch.no_grad()
def test_a_copy_computes_the_same(ao, copied, how, is_inside):
    x = images()
    options = {"calibration": [x]} if how == "calibrate" else {}
    model = (ao.convert if how == "convert" else ao.freeze)(traced(), include=nn.Conv2d, **options)
    model = nn.Sequential(model) if is_inside else model
    twin = copied(model)
    assert ao.conversion_report(twin) == ao.conversion_report(model)
    assert_same(twin(x), model(x))


@COPIES
@torch.no_grad()
def test_a_copy_takes_a_calibration_from_a_state_dict(ao, copied):
    x, original = images(), ao.freeze(traced(), include=nn.Conv2d)
    saved, twin = ao.freeze(traced(), include=nn.Conv2d, calibration=[x]), copied(original)
    twin.load_state_dict(saved.state_dict())
    assert ao.conversion_report(twin).static
    assert not ao.conversion_report(original).static
    assert_same(twin(x), saved(x))


@COPIES
@pytest.mark.parametrize("make", [traced, lambda: fx.symbolic_trace(traced())])
def test_a_copy_refuses_to_be_trained_whole(ao, copied, make):
    twin = copied(ao.freeze(make(), include=nn.Conv2d))
    with pytest.raises(RuntimeError, match="its int8 weights cannot be trained"):
        torch.optim.SGD(twin.parameters()).step()


@COPIES
def test_a_copy_outlives_its_original(ao, copied):
    original = ao.freeze(traced(), include=nn.Conv2d)
    twin, reference = copied(original), weakref.ref(original)
    del original
    gc.collect()  # torch's graph and its module refer to each other
    assert reference() is None
    pickled(twin).load_state_dict(twin.state_dict())
