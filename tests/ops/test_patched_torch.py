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
        (reason,) = set(ao.conversion_report(fused).unfused.values())
        assert reason.endswith(f".{name} has been patched")
    assert operators_in(lambda: fused(x))[1] == operators


@torch.no_grad()
def relu(x):
    return x.tanh()


class Proxy:
    """It passes for the function, as wrapt's do."""

    def __init__(self, function):
        self.function = function

    __class__ = property(lambda self: type(self.function))

    def __getattr__(self, name):
        return getattr(self.function, name)

    def __eq__(self, other):
        return self.function == other

    def __call__(self, x):
        return x.tanh()


@pytest.mark.parametrize(
    "patch", [torch.tanh, relu, Proxy(torch.relu)], ids=["other", "decorated", "proxy"]
)
def test_a_patch_may_look_like_torchs_own(ao, monkeypatch, patch):
    (fused, unfused), x = both(ao, Chain(nn.ReLU())), torch.randn(5, 64).bfloat16()
    before = fused(x)
    monkeypatch.setattr(torch, "relu", patch)
    assert_agree(fused(x), unfused(x))
    assert not fused(x).equal(before)


def test_freezing_under_a_patch_still_fuses_once_it_is_gone(ao):
    class Functional(Chain):
        def forward(self, x):
            return x + functional.gelu(self.up(x))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(functional, "gelu", shifted(functional.gelu))
        fused, _ = both(ao, Functional(None))
        assert ao.conversion_report(fused).unfused[""] == "F.gelu has been patched"
    assert "" in ao.conversion_report(fused).fused


def test_a_patch_of_linear_does_not_reach_a_convolution(ao, monkeypatch):
    layers = nn.Conv2d(3, 8, 4, 4), nn.Flatten(), nn.Linear(32, 32)
    model, x = (
        ao.freeze(nn.Sequential(*layers).bfloat16().eval()),
        torch.randn(2, 3, 8, 8).bfloat16(),
    )
    assert "0" in ao.conversion_report(model).fused
    before = model[0](x)
    monkeypatch.setattr(functional, "linear", shifted(functional.linear))
    assert model[0](x).equal(before)


def convnet():
    layers = nn.Conv2d(8, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2)
    return with_trained_norms(
        nn.Sequential(*layers, nn.Conv2d(32, 32, 1), nn.ReLU6(), nn.Conv2d(32, 32, 3))
    )


@pytest.mark.parametrize(
    "path", ["F.relu", "F.batch_norm", "F.hardtanh", "F.max_pool2d", "torch.max_pool2d"]
)
def test_a_calibrated_model_follows_a_patch(ao, monkeypatch, path):
    original, x = convnet(), torch.randn(4, 8, 16, 16)
    model = ao.freeze(copy.deepcopy(original), calibration=[x], include=nn.Conv2d)
    assert ao.conversion_report(model).static
    owner, name = functional if path.startswith("F.") else torch, path.partition(".")[2]
    monkeypatch.setattr(owner, name, shifted(getattr(owner, name)))
    assert relative_error(model(x), original(x)) < 0.05
    assert ao.conversion_report(model).uncaptured[""] == f"{path} has been patched"


def test_no_scale_is_measured_under_a_patch(ao):
    original, x = convnet(), torch.randn(4, 8, 16, 16)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(functional, "relu", lambda x, inplace: x.relu() / 10)
        model = ao.freeze(copy.deepcopy(original), calibration=[x], include=nn.Conv2d)
    assert relative_error(model(x), original(x)) < 0.05
    assert "during calibration, F.relu has been" in ao.conversion_report(model).uncaptured[""]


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
