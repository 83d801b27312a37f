"""What users have stored must open in every later release, and give the answers it gave."""

import importlib
import pickle

import pytest
import torch
from torch import nn

from support.images import Block
from support.references import assert_same
from support.shell import REPOSITORY, run
from support.small_models import GatedBlock
from support.torch_features import torchscript

FIXTURES = REPOSITORY / "tests" / "fixtures"
# Each of these folders was written by that commit, and `answers.pt` has what its models computed.
FIRST, SECOND = FIXTURES / "release-2b6adc7", FIXTURES / "release-5436def"


def assert_same_values(state, saved):
    """Format 1 gave a weight another shape, and a calibration gains its weights on loading."""
    assert state.keys() - {"static_weights"} == saved.keys()
    for key, value in saved.items():
        assert_same(state[key].flatten(), value.flatten())


def answer(release, name):
    return torch.load(release / "answers.pt", weights_only=True)[name].values()


def test_a_converted_model_pickled_by_release_0_1(ao):
    saved = torch.load(FIXTURES / "converted-0.1.pt", weights_only=False)
    model = saved["model"]
    torch.testing.assert_close(model(saved["input"]), saved["output"])
    assert type(model[5]) is nn.Linear and model[5].int8_backward

    report = ao.conversion_report(model)
    assert list(report.converted) == ["0", "1", "2", "5", "6", "7"]
    assert report.left == {"3": "a grouped convolution", "8": "skipped"}
    for printed in (report, model._archfit_conversion_report):
        assert "3: a grouped convolution" in str(printed)

    model.train()(saved["input"]).square().sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


@pytest.mark.parametrize("rotate", [False, True])
def test_a_frozen_state_dict_of_format_1(ao, device, rotate):
    saved = torch.load(FIXTURES / "frozen-format-1.pt", weights_only=True)
    case = saved["rotated" if rotate else "unrotated"]
    with torch.device("meta"):
        model = nn.Sequential(
            nn.Conv2d(3, 8, 3), nn.Flatten(), nn.Linear(72, 103), nn.Linear(103, 4)
        )
    ao.freeze(model, rotate=rotate).load_state_dict(case["state"], assign=True)
    assert_same(model.to(device)(saved["input"].to(device)), case["output"])
    assert_same_values(model.cpu().state_dict(), case["state"])


def test_a_pickled_frozen_model(ao):
    saved = torch.load(FIXTURES / "frozen-pickle-1.pt", weights_only=False)
    assert_same(saved["model"](saved["input"]), saved["output"])
    assert ao.conversion_report(saved["model"]).frozen == {"0", "2", "3"}


@torch.no_grad()
def test_a_pickled_fused_model(ao):
    saved = torch.load(FIXTURES / "fused-pickle-1.pt", weights_only=False)
    assert type(saved["model"]) is GatedBlock and "" in ao.conversion_report(saved["model"]).fused
    assert_same(saved["model"](saved["input"]), saved["output"])


@torch.no_grad()
def test_a_calibrated_state_dict_and_pickle_of_format_1(ao):
    saved = torch.load(FIXTURES / "calibrated-format-1.pt", weights_only=False)
    with torch.device("meta"):
        model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.MaxPool2d(2), Block(8, 8), nn.Conv2d(8, 4, 1))
    ao.freeze(model.eval()).load_state_dict(saved["state"], assign=True)
    for loaded in (model, saved["model"]):
        assert_same(loaded(saved["input"]), saved["output"])
        assert_same_values(loaded.state_dict(), saved["state"])


@pytest.mark.parametrize("name", ["converted", "frozen", "calibrated"])
@torch.no_grad()
def test_a_pickle_with_every_kind_of_layer(ao, name):
    pytest.importorskip("transformers")
    (x, expected), model = (
        answer(SECOND, name),
        torch.load(SECOND / f"{name}.pt", weights_only=False),
    )
    for loaded in (model, pickle.loads(pickle.dumps(model))):
        assert_same(loaded(x), expected)
        assert not any("archfit" in type(module).__module__ for module in loaded.modules())
        assert len(ao.conversion_report(loaded).static) == (3 if name == "calibrated" else 0)
        loaded.load_state_dict(model.state_dict())


@pytest.mark.filterwarnings("ignore")  # torch deprecates TorchScript
@torch.no_grad()
def test_a_trace_of_an_old_calibration_checks_its_weights(ao):
    saved = torch.load(FIXTURES / "calibrated-format-1.pt", weights_only=False)
    traced = torchscript().trace(saved["model"], saved["input"])
    assert_same(traced(saved["input"]), saved["output"])
    saved["model"][0].bias.mul_(8)
    assert traced(saved["input"]).isnan().all()


@pytest.mark.parametrize("how", ["model", "state"])
@torch.no_grad()
def test_an_old_calibration_is_guarded_from_the_moment_it_loads(ao, how):
    saved = torch.load(FIXTURES / "calibrated-format-1.pt", weights_only=False)
    model = saved["model"]
    if how == "state":
        model[0].bias.add_(1)
        model.load_state_dict(
            torch.load(FIXTURES / "calibrated-format-1.pt", weights_only=False)[how]
        )
    model[0].bias.mul_(8)
    assert "calibrate again" in ao.conversion_report(model).uncaptured[""]
    model[0].bias.div_(8)
    model(saved["input"])
    assert not ao.conversion_report(model).out_of_range
    with pytest.warns(UserWarning, match="times the range"):
        model(saved["input"] * 50)


def test_an_old_pickle_opens_in_a_process_that_has_not_imported_the_package(python):
    file = FIXTURES / "calibrated-format-1.pt"
    code = f"import torch; print(torch.load({str(file)!r}, weights_only=False)['model'])"
    assert "frozen" in run(python, "-c", code, cwd=FIXTURES.parent)


@pytest.mark.skipif(torch.__version__ < "2.14", reason="a later torch exported them")
@pytest.mark.parametrize(("release", "name"), [(FIRST, "converted"), (SECOND, "calibrated")])
@torch.no_grad()
def test_an_exported_program(ao, release, name):
    x, expected = answer(release, name)
    assert_same(torch.export.load(release / f"{name}.pt2").module()(x), expected)


@pytest.mark.skipif(torch.__version__ < "2.14", reason="a later torch exported it")
@torch.no_grad()
def test_an_exported_frozen_model_without_calibration(ao):
    x, expected = torch.load(SECOND / "frozen-program-answer.pt", weights_only=True).values()
    assert_same(torch.export.load(SECOND / "frozen.pt2").module()(x), expected)


@pytest.mark.parametrize("name", ["llama", "llama-unrotated", "gpt2", "resnet"])
@torch.no_grad()
def test_a_folder_of_format_1(ao, name):
    transformers, hf = (
        pytest.importorskip("transformers"),
        importlib.import_module("archfit_ops.hf"),
    )
    task = "ImageClassification" if name == "resnet" else "CausalLM"
    auto, (x, expected) = getattr(transformers, f"AutoModelFor{task}"), answer(SECOND, name)
    models = [hf.from_pretrained(auto, SECOND / name)]
    models += [] if name == "llama-unrotated" else [auto.from_pretrained(SECOND / name)]
    for model in models:
        torch.testing.assert_close(model(x).logits, expected, rtol=0, atol=2e-3)
        assert bool(ao.conversion_report(model).static) == (name == "resnet")


def test_a_default_list_of_ops(ao, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(SECOND / "config"))
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.ReLU())
    report = ao.conversion_report(ao.convert(model, include="*"))
    assert report.converted == {"0": "nn.Linear", "2": "nn.ReLU"}


def test_format_1_left_every_subclass_in_float(ao):
    class Subclass(nn.Linear):
        pass

    saved = torch.load(FIXTURES / "frozen-format-1.pt", weights_only=True)["rotated"]["state"]
    last = Subclass(4, 4)
    layers = nn.Conv2d(3, 8, 3), nn.Flatten(), nn.Linear(72, 103), nn.Linear(103, 4), Subclass(4, 4)
    model = ao.freeze(nn.Sequential(*layers))
    assert "4" in ao.conversion_report(model).frozen
    model.load_state_dict(saved | last.state_dict(prefix="4."))
    assert_same(model[4].weight, last.weight)
