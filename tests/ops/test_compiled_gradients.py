"""Compiled training gives every parameter the gradient that eager training does."""

import random

import pytest
import torch
from torch import nn

from support.references import relative_error

# Some have no parameters, so that only their input can tell the compiler to keep their backward.
LAYERS = [
    lambda: nn.Linear(16, 16),
    lambda: nn.Linear(16, 16, bias=False),
    lambda: nn.Conv2d(16, 16, 1, bias=False),
    lambda: nn.Conv2d(16, 16, 3, padding=1, padding_mode="reflect"),
    lambda: nn.LayerNorm(16),
    lambda: nn.LayerNorm(16, elementwise_affine=False),
    lambda: nn.RMSNorm(16, elementwise_affine=False),
    lambda: nn.BatchNorm2d(16, affine=False),
    nn.ReLU,
]


@pytest.mark.parametrize("verb", ["convert", "freeze"])
@pytest.mark.parametrize("seed", range(2))
def test_any_order_of_layers(ao, verb, seed):
    layers = [make() for make in random.Random(seed).sample(LAYERS, len(LAYERS))]
    model = getattr(ao, verb)(nn.Sequential(nn.Linear(16, 16), *layers), include="*")
    x, target = torch.randn(2, 2, 16, 3, 16)
    torch.compiler.reset()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    actual, expected = (
        torch.autograd.grad((run(x) * target).sum(), [*model.parameters()])
        for run in (compiled, model)
    )
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x.detach()  # as a kernel of its own would

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


@pytest.mark.parametrize("verb", ["convert", "freeze", "calibrate"])
def test_a_layer_after_a_users_function_gives_its_gradient_or_raises(ao, verb):
    x, target = torch.randn(2, 2, 16, 3, 16)
    if verb == "calibrate":
        convs = nn.Sequential(*(nn.Conv2d(16, 16, 1, bias=False) for _ in range(3)))
        layers = [ao.freeze(convs, include="*", calibration=[2 * x])]
    else:
        layers = [getattr(ao, verb)(nn.Sequential(make()), include="*") for make in LAYERS]
    x.requires_grad_()
    for layer in layers:

        def loss(x, layer=layer):
            return ((x + layer(Doubled.apply(x))) * target).sum()

        torch.compiler.reset()
        compiled, expected = (
            torch.compile(loss, backend="aot_eager"),
            torch.autograd.grad(loss(x), x),
        )
        try:
            # A norm may take torch's own backward pass, which does not round its input to int8.
            assert relative_error(torch.autograd.grad(compiled(x), x)[0], expected[0]) < 0.02
        except RuntimeError as error:
            assert torch.__version__ < "2.11" and "has no gradient" in str(error)
