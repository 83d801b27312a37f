"""torch's own norms and transformer layers run fewer operators, and nothing else changes."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from support.fusion import assert_agree, both, operators_in, spoil
from support.torch_features import torchscript


@pytest.fixture(autouse=True)
def _inference():
    with torch.no_grad():
        yield


def tokens(device="cpu"):
    return torch.randn(2, 5, 64, device=device, dtype=torch.bfloat16)


@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize("activation", ["relu", "gelu", nn.SiLU(), functional.tanh])
def test_transformer(ao, device, activation, norm_first):
    settings = {"activation": activation, "norm_first": norm_first, "batch_first": True}
    encoder = nn.TransformerEncoder(
        nn.TransformerEncoderLayer(64, 2, 96, **settings), 1, None, False
    )
    decoder = nn.TransformerDecoder(nn.TransformerDecoderLayer(64, 2, 96, **settings), 1)
    model = nn.Transformer(64, 2, custom_encoder=encoder, custom_decoder=decoder, batch_first=True)
    fused, unfused = both(ao, model, device)
    inputs, padding = (tokens(device), tokens(device)), torch.eye(2, 5, device=device).bool()
    actual, operators = operators_in(lambda: fused(*inputs, src_key_padding_mask=padding))
    assert operators["norm"] == 5
    assert operators["activation_quantize"] == (0 if activation is functional.tanh else 2)
    assert_agree(actual, unfused(*inputs, src_key_padding_mask=padding))


@pytest.mark.parametrize("register", ["register_forward_hook", "register_forward_pre_hook"])
def test_a_hook_on_any_part_sees_and_changes_what_it_would(ao, register):
    models, x = both(ao, nn.TransformerEncoderLayer(64, 2, 96, activation=nn.GELU())), tokens()
    assert ao.conversion_report(models[0]).fused[""] == "an MLP whose activation quantizes"
    for name in "linear1", "activation", "dropout", "linear2", "dropout2", "norm1":
        hooks = [getattr(model.get_submodule(name), register)(spoil) for model in models]
        assert models[0](x.clone()).equal(models[1](x.clone())), name
        for hook in hooks:
            hook.remove()


def test_what_is_replaced_later_is_respected(ao):
    models, x = both(ao, nn.TransformerEncoderLayer(64, 2, 96)), tokens()
    for model in models:
        model.activation = functional.mish
    assert models[0](x).equal(models[1](x))
    for model in models:
        model.activation = functional.relu
        model._ff_block = lambda x, model=model: model.linear2(model.linear1(x).cos())
    assert models[0](x).equal(models[1](x))
    assert models[0].float()(x.float()).equal(models[1].float()(x.float()))


def test_the_linears_give_others_their_usual_results(ao):
    models, x = both(ao, nn.TransformerEncoderLayer(64, 2, 96)), tokens()
    for model in models:
        model.norm1.register_forward_hook(
            lambda _, inputs, y, model=model: model.linear2(model.linear1(y).tanh())
        )
    actual, operators = operators_in(lambda: models[0](x))
    assert actual.equal(models[1](x)) and operators["activation_quantize"] == 1


def test_a_layer_whose_mlp_was_removed(ao):
    layer = nn.TransformerEncoderLayer(64, 2, 96)
    layer.other = nn.Linear(64, 64)
    del layer.linear1, layer.linear2
    assert ao.conversion_report(ao.freeze(layer, include="*")).frozen == {"other"}


def test_a_part_with_no_int8_layer_can_be_scripted(ao):
    head = nn.Sequential(nn.LayerNorm(64), nn.Tanh()).bfloat16()
    ao.freeze(nn.Sequential(nn.Linear(64, 64), head), include="0")
    assert torchscript().script(head)(x := tokens()).equal(head(x))


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.act, self.down = nn.Linear(64, 96), nn.GELU(), nn.Linear(96, 64)

    def forward(self, x):
        return self.down(self.act(self.up(x)))


@pytest.mark.parametrize("was_fused", [False, True])
def test_skipped_norms_and_activations_run_as_they_are(ao, was_fused):
    layer = nn.TransformerEncoderLayer(64, 2, 96, activation=nn.GELU())
    sequence = nn.LayerNorm(64), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 64)
    model = nn.Sequential(*sequence, Mlp(), layer).bfloat16().eval()
    if was_fused:
        ao.freeze(model, include="*")
    ao.freeze(model, skip=[nn.LayerNorm, nn.GELU], include="*")
    assert operators_in(lambda: model(tokens()))[1] == {"quantize_linear": 6}


def test_a_layer_norm_takes_transposed_rows(ao, device):
    fused, unfused = both(ao, nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64)), device)
    x = torch.randn(2, 64, 5, device=device, dtype=torch.bfloat16).mT
    (actual, operators), expected = operators_in(lambda: fused[1](x)), unfused[1](x)
    assert operators == {"norm": 1} and actual.stride() == expected.stride()
    assert_agree(actual, expected)
