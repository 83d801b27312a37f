"""What earlier releases wrote must open, and give the answers that it gave then."""

import torch

from support.shell import REPOSITORY

FIXTURES = REPOSITORY / "tests" / "fixtures"


def test_a_converted_model_pickled_by_release_0_1(ao):
    saved = torch.load(FIXTURES / "converted-0.1.pt", weights_only=False)
    model = saved["model"]
    torch.testing.assert_close(model(saved["input"]), saved["output"])
    assert type(model[5]) is ao.layers.Int8Linear and model[5].int8_backward

    report = ao.conversion_report(model)
    assert list(report.converted) == ["0", "1", "2", "5", "6", "7"]
    assert report.left == {"3": "a grouped convolution", "8": "skipped"}
    assert "3: a grouped convolution" in str(report)

    model.train()(saved["input"]).square().sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())
