import copy

import pytest
import torch
from torch import nn

from support.references import assert_same, relative_error


def fragile_model():
    """Layer 2 meets a huge input channel that it ignores, which ruins the scale of the others."""
    model = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(4)), nn.Dropout(0.5))
    model[1].weight.data[0] *= 3000
    model[2].weight.data[:, 0] = 0
    return model


@pytest.mark.parametrize("rotate", [False, True])
def test_following_the_skip_list_meets_the_budget(ao, device, rotate):
    model, x = fragile_model().to(device), torch.randn(32, 64, device=device)
    found = ao.sensitivity(model, iter(x.split(16)), budget=0.03, rotate=rotate)
    assert found.skip == ["2"] and next(iter(found.errors)) == "2"
    assert "skip=['2']" in str(found)
    expected = model.eval()(x)
    for skip, promised in (([], found.total), (found.skip, found.remaining)):
        frozen = ao.freeze(copy.deepcopy(model), skip, rotate)
        assert relative_error(frozen(x), expected) == pytest.approx(promised, rel=0.02)
    assert found.remaining <= 0.03 < found.total


def test_the_extreme_budgets(ao):
    model, batches = fragile_model(), [torch.randn(8, 64)]
    assert ao.sensitivity(model, batches, budget=100).skip == []
    exact = ao.sensitivity(model, batches, budget=0, include="0")
    assert sorted(exact.skip) == ["0", "1", "2", "3"] and exact.remaining == 0


def test_the_model_is_left_as_it_was_even_after_an_error(ao):
    model, x = fragile_model(), torch.randn(8, 64)
    in_float = ao.sensitivity(model, [x])
    ao.convert(model, skip="0", rotate=True)[1].eval()
    before, expected = [(type(m), dict(vars(m))) for m in model], model[:4](x)
    assert ao.sensitivity(model, [x]) == in_float
    with pytest.raises(RuntimeError):
        ao.sensitivity(model, [x[:, :3]])
    assert [(type(m), vars(m)) for m in model] == before
    assert_same(model[:4](x), expected)


def test_batches_and_outputs_of_every_form(ao):
    class Wrapper(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)

        def forward(self, x, gain=1):
            return {"logits": self.encoder(x * gain), "other": torch.full((4,), 1e6)}

    model, x = Wrapper(), torch.randn(2, 4, 16)
    found = [ao.sensitivity(model, [batch]) for batch in (x, (x, 1), [x], {"x": x, "gain": 1})]
    assert all(other == found[0] for other in found)
    assert sorted(found[0].errors) == ["encoder.linear1", "encoder.linear2"]
    assert min(found[0].errors.values()) > 1e-4


def test_mistakes(ao):
    model, x = fragile_model(), torch.randn(8, 64)
    with pytest.raises(ValueError, match="batches is empty"):
        ao.sensitivity(model, [])
    with pytest.raises(TypeError, match=r"pass \[batch\]"):
        ao.sensitivity(model, x)
    with pytest.raises(ValueError, match="not finite"):
        ao.sensitivity(model, [x * torch.nan])
    with pytest.raises(ValueError, match="budget must be"):
        ao.sensitivity(model, [x], -1)
    with pytest.raises(ValueError, match="measure before freezing"):
        ao.sensitivity(ao.freeze(model), [x])
