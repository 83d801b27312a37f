"""`record_shapes`, whose cases go to the tuner."""

import pytest
import torch
from torch import nn

from archfit.config.loading import load_project
from archfit.support.files import read_toml
from support.shell import REPOSITORY
from support.small_models import GatedBlock


def test_a_fused_model_gives_each_shape_once(ao, device):
    model = ao.freeze(GatedBlock().to(device, torch.bfloat16), include="*")
    assert ao.record_shapes(model, torch.randn(2, 5, 32, device=device).bfloat16()) == {
        "linear": [{"m": 10, "n": 32, "k": 32}],
        "fused_rows": [{"rows": 10, "columns": 32}],
    }


@pytest.mark.parametrize("verb", ["freeze", "convert"])
def test_convolutions_print_as_a_file_of_cases(ao, tmp_path, verb):
    model = nn.Sequential(nn.Conv2d(8, 32, 3), nn.Conv2d(32, 40, 3, 2), nn.Conv2d(40, 48, 1))
    shapes = ao.record_shapes(getattr(ao, verb)(model, include="*"), torch.randn(2, 8, 9, 9))
    assert model.training and shapes == {
        "conv": [{"pixels": 18, "channels": 32, "filters": 40, "taps": 9}],
        "linear": [{"m": 18, "n": 48, "k": 40}],
    }
    (tmp_path / "shapes.toml").write_text(str(shapes))
    assert read_toml(tmp_path / "shapes.toml") == shapes
    tunables = load_project(REPOSITORY).config.tunables
    assert all(list(shapes[name][0]) == list(tunables[name].cases[0]) for name in shapes)


def test_a_float_model_is_refused(ao):
    with pytest.raises(ValueError, match="freeze or convert first"):
        ao.record_shapes(nn.Linear(4, 4), torch.randn(4))
