"""A fused step never hides a patch of a torch function that its modules would have called."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.nn import functional

from support.fusion import assert_agree, both, operators_in
from support.images import with_trained_norms
from support.references import relative_error
from support.shell import run

pytestmark = pytest.mark.filterwarnings("ignore:only .* parameters are in int8 layers")


@pytest.fixture(autouse=True)
def _inference():
    with torch.no_grad():
        yield


def shifted(function):
    return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs) + 1)


class Chain(nn.Module):
    def __init__(self, between):
        super().__init__()
        self.up, self.act, self.down = nn.Linear(64, 64), between, nn.Linear(64, 64)

    def forward(self, x):
        return self.down(self.act(self.up(x)))


class Longer(Chain):
    def forward(self, x):
        return x + self.act(self.up(x))


def sequence(between):
    return nn.Sequential(nn.Linear(64, 64), between, nn.Dropout(), nn.Linear(64, 64))


@pytest.mark.parametrize(
    ("make", "between", "owner", "name"),
    [
        (Chain, nn.GELU, functional, "gelu"),
        (Chain, nn.ReLU, torch, "relu"),
        (Longer, nn.SiLU, functional, "silu"),
        (sequence, nn.ReLU, functional, "relu"),
        (sequence, nn.ReLU, functional, "dropout"),
        (sequence, lambda: nn.LayerNorm(64), functional, "layer_norm"),
        (Longer, lambda: nn.LayerNorm(64), torch, "layer_norm"),
        (Chain, lambda: nn.RMSNorm(64), functional, "rms_norm"),
    ],
)
def test_a_patch_takes_effect_for_as_long_as_it_lasts(ao, device, make, between, owner, name):
    fused, unfused = both(ao, make(between()), device)
    x = torch.randn(5, 64, device=device, dtype=torch.bfloat16)
    before, operators = operators_in(lambda: fused(x))
    assert operators != operators_in(lambda: unfused(x))[1]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, shifted(getattr(owner, name)))
        assert fused(x).equal(unfused(x))
        assert not fused(x).equal(before)
        assert f"torch's {name} has been patched" in ao.conversion_report(fused).unfused.values()
    assert operators_in(lambda: fused(x))[1] == operators


def test_one_of_torchs_functions_may_replace_another(ao, monkeypatch):
    (fused, unfused), x = both(ao, Chain(nn.GELU())), torch.randn(5, 64).bfloat16()
    monkeypatch.setattr(functional, "gelu", lambda x, approximate: x.tanh())
    assert_agree(fused(x), unfused(x))
    monkeypatch.undo()
    monkeypatch.setattr(torch, "relu", torch.tanh)
    fused, unfused = both(ao, Chain(nn.ReLU()))
    assert_agree(fused(x), unfused(x))


@pytest.mark.parametrize("name", ["relu", "batch_norm", "max_pool2d"])
def test_a_calibrated_model_follows_a_patch(ao, monkeypatch, name):
    layers = nn.Conv2d(8, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2)
    original = with_trained_norms(nn.Sequential(*layers, nn.Conv2d(32, 32, 3)))
    x = torch.randn(4, 8, 16, 16)
    model = ao.freeze(copy.deepcopy(original), calibration=[x], include=nn.Conv2d)
    assert ao.conversion_report(model).static
    monkeypatch.setattr(functional, name, shifted(getattr(functional, name)))
    assert relative_error(model(x), original(x)) < 0.05
    assert ao.conversion_report(model).uncaptured[""] == f"torch's {name} has been patched"


PATCHES_BEFORE_THE_IMPORT = """
import functools, torch
from torch import nn
from torch.nn import functional

gelu = functional.gelu
functional.gelu = functools.wraps(gelu)(lambda x, **options: gelu(x) + 1)
import archfit_ops

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.kept = nn.Linear(64, 64), functional.gelu

    def forward(self, x):
        return self.kept(self.layer(x)) + functional.gelu(self.layer(x + 1))

model = archfit_ops.freeze(Model().bfloat16().eval(), include="*")
x = torch.randn(5, 64).bfloat16()
with torch.no_grad():
    for functional.gelu in functional.gelu, gelu:
        assert model(x).equal(Model.forward(model, x))
"""


def test_a_patch_may_come_before_the_import(python, tmp_path):
    (script := tmp_path / "patches.py").write_text(PATCHES_BEFORE_THE_IMPORT)
    run(python, script)
