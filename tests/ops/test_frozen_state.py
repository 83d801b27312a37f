"""Saving and loading the state dict of a frozen model."""

import copy
import io

import pytest
import torch

from support.references import assert_same
from support.small_models import image_model, images

ANY_WAY = pytest.mark.parametrize(
    "options", [{}, {"strict": False}, {"strict": False, "assign": True}], ids=str
)


def through_torch(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def through_safetensors(state):
    safetensors = pytest.importorskip("safetensors.torch")
    return safetensors.load(safetensors.save(state))


@pytest.mark.parametrize("rotate", [False, True])
def test_the_layout(ao, rotate):
    state = ao.freeze(image_model().bfloat16(), rotate=rotate)[3].state_dict()
    assert {name: (tensor.dtype, *tensor.shape) for name, tensor in state.items()} == {
        "weight": (torch.int8, 40, 1, 1, 1, 1, 72),
        "weight_scale": (torch.float32, 40, 1),
        "bias": (torch.bfloat16, 40),
        **({"weight_rotation": (torch.int32, 2)} if rotate else {}),
    }


@pytest.mark.parametrize("target", ["float", "meta", "to_empty"])
@pytest.mark.parametrize("through", [through_torch, through_safetensors])
@pytest.mark.parametrize("rotate", [False, True])
def test_it_loads_back(ao, device, rotate, through, target):
    model, x = ao.freeze(image_model().to(device), rotate=rotate, include="0"), images(device)
    with torch.device("cpu" if target == "float" else "meta"):
        twin = ao.freeze(image_model(), rotate=rotate, include="0")
    if target == "to_empty":
        twin.to_empty(device=device)
    twin.load_state_dict(through(model.state_dict()), assign=target == "meta")
    assert_same(twin.to(device)(x), model(x))
    assert twin[0].weight_int8.is_contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(twin.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_scales_in_the_models_dtype_are_widened(ao):
    model = ao.freeze(image_model(), rotate=False, include="0")
    state = model.state_dict()
    state["3.weight_scale"] = state["3.weight_scale"].bfloat16()
    model.load_state_dict(state, assign=True)
    assert_same(model[3].weight_scale, state["3.weight_scale"].float())


def test_a_state_dict_without_the_layer_passes_only_if_not_strict(ao):
    missing = ao.freeze(image_model())[5].load_state_dict({}, strict=False).missing_keys
    assert missing == ["weight", "weight_scale", "weight_rotation"]


@ANY_WAY
@pytest.mark.parametrize(
    ("saved", "loading", "message"),
    [
        ("rotated", "unrotated", r"3: its weight is rotated.*rotate=True"),
        ("unrotated", "rotated", r"3: its weight is unrotated.*rotate=False"),
        ("float", "rotated", r"0: the layer is frozen.*freeze afterwards"),
        ("rotated", "converted", r"0: its weight is int8.*freeze the model first"),
        ("rotated", "skipped", r"3: its weight is int8.*same skip"),
    ],
)
def test_one_kind_never_loads_as_another(ao, saved, loading, message, options):
    prepare = {
        "float": lambda model: model,
        "converted": lambda model: ao.convert(model, include="0"),
        "rotated": lambda model: ao.freeze(model, include="0"),
        "unrotated": lambda model: ao.freeze(model, rotate=False, include="0"),
        "skipped": lambda model: copy.deepcopy(ao.freeze(model, skip="3", include="0")),
    }
    model = prepare[loading](image_model())
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(RuntimeError, match=message):
        model.load_state_dict(prepare[saved](image_model()).state_dict(), **options)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@ANY_WAY
@pytest.mark.parametrize("rotate", [False, True])
@pytest.mark.parametrize("through", [through_torch, through_safetensors])
def test_an_untouched_model_does_not_take_the_integers_for_floats(ao, through, rotate, options):
    state, model = (
        through(ao.freeze(image_model(), rotate=rotate, include="0").state_dict()),
        image_model(),
    )
    with pytest.raises(RuntimeError, match=r"(?s)size mismatch for 0\.weight.*for 3\.weight"):
        model.load_state_dict(state, **options)
    assert all(layer.weight.abs().max() <= 1 for layer in (model[0], model[3]))


@pytest.mark.parametrize("name", ["0.weight", "3.weight"])
def test_a_loader_that_copies_by_hand_fails_too(ao, name):
    saved, own = (
        ao.freeze(image_model(), include="0").state_dict()[name],
        image_model().state_dict()[name],
    )
    with pytest.raises(RuntimeError):
        own.copy_(saved)
    with pytest.raises(RuntimeError):
        own[:] = saved


def test_loading_copies_unless_told_to_assign(ao):
    state, twin = (
        ao.freeze(image_model(), include="0").state_dict(),
        ao.freeze(image_model(), include="0"),
    )
    bias, w_q = twin[3].bias, twin[3].weight_int8
    twin.load_state_dict(state)
    assert twin[3].bias is bias and twin[3].weight_int8 is w_q


def test_a_part_of_a_model_is_guarded_too(ao):
    state = ao.freeze(image_model())[3].state_dict()
    with pytest.raises(RuntimeError, match="the layer is not frozen"):
        ao.convert(image_model())[3].load_state_dict(state, strict=False)


@ANY_WAY
@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("weight_scale", None, "no weight_scale"),
        ("weight", None, "no weight;"),
        ("weight_scale", torch.ones(40), r"weight_scale is \[40\], but the layer's is \[40, 1\]"),
        ("weight", torch.ones(72, 40).char(), r"weight is \[72, 40\]"),
        ("weight_rotation", torch.tensor([2, 64]), "upgrade archfit-ops"),
        ("weight_zero_point", torch.ones(40, 1), "weight_zero_point, which format 2 lacks"),
        ("input_scale", torch.ones(1), "another int8 scheme"),
    ],
)
def test_entries_that_do_not_fit_are_refused(ao, key, value, message, options):
    layer = ao.freeze(image_model())[3]
    state = {k: v for k, v in (layer.state_dict() | {key: value}).items() if v is not None}
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict(state, **options)
