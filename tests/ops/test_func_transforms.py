"""Under `torch.func`, a model gives the right gradient or refuses. It never gives zeros."""

import copy

import pytest
import torch
from torch import func, nn

from support.references import relative_error

REFUSAL = "no gradient inside torch.func"


def loss_of(model):
    return lambda x: model(x).square().sum()


def of_the_biases(model):
    biases = {name: p.detach() for name, p in model.named_parameters() if "bias" in name}
    return lambda x: func.grad(lambda p: func.functional_call(model, p, x).sum())(biases)


def with_a_backward_pass(model):
    def gradient(x):
        x = x.clone().requires_grad_()
        return torch.autograd.grad((func.vmap(model)(x[None]) * x).sum(), x)[0]

    return gradient


TRANSFORMS = {
    "grad": lambda model: func.grad(loss_of(model)),
    "vjp": lambda model: lambda x: func.vjp(model, x)[1](x)[0],
    "vmap of grad": lambda model: lambda x: func.vmap(func.grad(loss_of(model)))(x[None]),
    "grad of vmap": lambda model: lambda x: func.grad(loss_of(func.vmap(model)))(x[None]),
    "backward of vmap": with_a_backward_pass,
    "parameters": of_the_biases,
}


def both_ways(function):
    """Yields the function, and then its compiled form."""
    yield function
    torch.compiler.reset()
    yield torch.compile(function, backend="aot_eager")


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("how", ["converted linear", "frozen linear", "conv", "calibrated"])
def test_an_int8_product_refuses(ao, how, transform):
    x = torch.randn(2, 16, 3, 16)
    if "linear" in how:
        model = nn.Linear(16, 16)
    else:
        model = nn.Sequential(nn.Conv2d(16, 16, 1), nn.ReLU(), nn.Conv2d(16, 16, 1)).eval()
    if how == "calibrated":
        ao.freeze(model, include="*", calibration=[x])
    else:
        (ao.freeze if "frozen" in how else ao.convert)(model, include="*")
    for run in both_ways(TRANSFORMS[transform](model.requires_grad_(False))):
        with pytest.raises(RuntimeError, match=REFUSAL):
            run(x)


@pytest.mark.parametrize("transform", ["grad", "grad of vmap"])
def test_norms_and_relus_give_torchs_gradient(ao, transform):
    original, x = nn.Sequential(nn.LayerNorm(16), nn.RMSNorm(16), nn.ReLU()), torch.randn(4, 16)
    model = ao.convert(copy.deepcopy(original), ["nn.LayerNorm", "nn.RMSNorm", "nn.ReLU"])
    assert len(ao.conversion_report(model).converted) == 3
    for run in both_ways(TRANSFORMS[transform](model)):
        torch.testing.assert_close(run(x), TRANSFORMS[transform](original)(x))


def test_a_gradient_that_does_not_pass_through_a_frozen_layer_works(ao):
    original, x = nn.Linear(16, 16).requires_grad_(False), torch.randn(4, 16)
    model = ao.freeze(copy.deepcopy(original), include="*")
    for run in both_ways(func.grad(lambda head: (func.vmap(model)(x) * head).sum())):
        assert relative_error(run(torch.ones(4, 16)), original(x)) < 0.03


@pytest.mark.skipif(torch.__version__ < "2.11", reason="its graph breaks carry no message")
def test_vmap_compiles_to_one_graph_only_without_gradients(ao):
    model, x = (
        ao.freeze(nn.Linear(16, 16), include="*").requires_grad_(False),
        torch.randn(2, 4, 16),
    )
    torch.compiler.reset()
    compiled = torch.compile(func.vmap(model), backend="aot_eager", fullgraph=True)
    with pytest.raises(RuntimeError, match=r"only under torch\.no_grad"):
        compiled(x)
    with torch.no_grad():
        torch.testing.assert_close(compiled(x), model(x))
