"""Convolutions that int8 would slow down stay in float, unless they are calibrated or included."""

import copy

import pytest
import torch
from torch import nn

from support.references import assert_same

NARROW = {"2", "6", "8"}


def network():
    """Each input value of its convolutions is in 576, 576, 2,304, 64, 576 and 2,304 products."""
    shapes = [(3, 64, 3, 1), (64, 64, 3, 1), (64, 256, 3, 1), (256, 64, 1, 1), (64, 256, 3, 2)]
    convs = [nn.Conv2d(*shape, padding=1) for shape in (*shapes, (256, 256, 3, 1))]
    return nn.Sequential(*(each for conv in convs for each in (conv, nn.ReLU()))).eval()


def narrow_in(ao, model):
    return {name for name, why in ao.conversion_report(model).left.items() if "narrow" in why}


def test_they_stay_in_float(ao):
    model = ao.freeze(network())
    assert narrow_in(ao, model) == NARROW and ao.conversion_report(model).frozen == {"4", "10"}
    assert narrow_in(ao, ao.freeze(model)) == NARROW
    assert narrow_in(ao, ao.freeze(model, include="6")) == {"2", "8"}
    assert ao.conversion_report(ao.freeze(network()[2:4], include="2")).frozen == {"2"}
    assert ao.conversion_report(ao.freeze(nn.Conv2d(2048, 512, 1))).frozen == {""}
    assert set(ao.conversion_report(ao.convert(network())).converted) >= NARROW


@pytest.mark.parametrize("is_frozen", [False, True])
def test_calibration_takes_them(ao, is_frozen):
    model = ao.freeze(network()) if is_frozen else network()
    ao.freeze(model, calibration=[torch.randn(2, 3, 6, 6)])
    assert ao.conversion_report(model).static >= NARROW


@pytest.mark.parametrize("how", ["default", "included", "calibrated"])
@torch.no_grad()
def test_a_state_dict_decides_whether_they_are_int8(ao, how):
    """Those of the last release have them in int8, as `include` gives them."""
    x = torch.randn(2, 3, 6, 6)
    options = {"included": {"include": NARROW}, "calibrated": {"calibration": [x]}}.get(how, {})
    saved = ao.freeze(network(), **options)
    with torch.device("meta"):
        empty = network()
    for model, assign in (empty, True), (network(), False):
        ao.freeze(model).load_state_dict(copy.deepcopy(saved.state_dict()), assign=assign)
        assert ao.conversion_report(model).frozen == ao.conversion_report(saved).frozen
        assert_same(model(x), saved(x))


@torch.no_grad()
def test_either_kind_loads_over_the_other_and_into_a_part(ao):
    x = torch.randn(2, 3, 6, 6)
    plain, included = ao.freeze(network()), ao.freeze(network(), include=NARROW)
    model = ao.freeze(nn.Sequential(network()))
    model[0].load_state_dict(included.state_dict())
    assert_same(model(x), included(x))
    model[0].load_state_dict(plain.state_dict())
    assert_same(model(x), plain(x))
    assert narrow_in(ao, model[0]) == NARROW
    with pytest.raises(RuntimeError, match="the layer is frozen"):
        included.load_state_dict(network().state_dict())
    assert not narrow_in(ao, included)
