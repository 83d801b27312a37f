"""A fused `nn.Sequential` runs fewer operators, and nothing else about it changes."""

import copy
import random

import pytest
import torch
from torch import nn

from support.fusion import assert_agree, both, operators_in, spoil

WIDTH = 64
LAYERS = (
    *(lambda: nn.Linear(WIDTH, WIDTH),) * 5,
    lambda: nn.LayerNorm(WIDTH),
    lambda: nn.LayerNorm(WIDTH, elementwise_affine=False),
    lambda: nn.RMSNorm(WIDTH),
    lambda: nn.BatchNorm1d(WIDTH),
    lambda: nn.ReLU(inplace=True),
    lambda: nn.SiLU(inplace=True),
    *(nn.ReLU, nn.GELU, nn.Tanh, nn.Dropout, nn.Identity, nn.Flatten),
)


@pytest.fixture(autouse=True)
def _inference():
    with torch.no_grad():
        yield


def feed_forward():
    up, down = nn.Linear(WIDTH, 96), nn.Linear(96, WIDTH)
    return nn.Sequential(nn.LayerNorm(WIDTH), up, nn.GELU(), nn.Dropout(), down, nn.Dropout())


def rows(device="cpu"):
    return torch.randn(5, WIDTH, device=device, dtype=torch.bfloat16)


def test_norms_and_activations_quantize(ao, device):
    (fused, unfused), x = both(ao, feed_forward(), device), rows(device)
    actual, operators = operators_in(lambda: fused(x))
    assert operators == {"norm_quantize": 1, "activation_quantize": 1, "linear": 2}
    assert_agree(actual, unfused(x))
    assert operators_in(lambda: copy.deepcopy(fused)(x))[1] == operators
    assert ao.conversion_report(fused).fused[""] == "norms and activations that quantize"
    assert "its layers 2 to 4" in ao.conversion_report(fused.train()).unfused[""]
    assert "it is torch.float32" in ao.conversion_report(fused.eval().float()).unfused[""]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.mlp = nn.LayerNorm(WIDTH), nn.Sequential(*list(feed_forward())[1:])

    def forward(self, x):
        return x + self.mlp(self.norm(x))


def test_a_parents_norm_quantizes_for_the_first_layer(ao, device):
    (fused, unfused), x = both(ao, Block(), device), rows(device)
    actual, operators = operators_in(lambda: fused(x))
    assert operators == {"norm_quantize": 1, "activation_quantize": 1, "linear": 2}
    assert_agree(actual, unfused(x))
    for model in fused, unfused:
        model.mlp.insert(0, nn.ReLU(inplace=True))
    assert_agree(fused(x), unfused(x))


def test_random_layers_hooks_and_later_edits_change_nothing(ao):
    fusions = 0
    for seed in range(150):
        draw = random.Random(seed)
        layers = [draw.choice(LAYERS)() for _ in range(6)]
        models = both(ao, nn.Sequential(*layers, nn.Linear(WIDTH, WIDTH)))
        place, change, x = draw.randrange(7), draw.randrange(6), rows()
        added, seen = draw.choice(LAYERS)().bfloat16().eval(), []
        for model in models:
            kept = [x.clone()]
            if change == 0:
                model[place].register_forward_hook(lambda *call, kept=kept: kept.append(call[2]))
            elif change == 1:
                model[place].register_forward_pre_hook(spoil)
            elif change == 2:
                model.insert(place, added)
            elif change == 3:
                del model[place]
            y, operators = operators_in(lambda model=model, kept=kept: model(kept[0]))
            fusions += operators["linear"]
            seen.append([y, *kept])  # a layer that works in place changes what others hold
        assert all(a.equal(b) for a, b in zip(*seen, strict=True)), seed
    assert fusions > 50
