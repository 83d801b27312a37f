"""Times torchvision's convolutional networks against bf16: python benchmarks/convnets.py

The networks have random weights and are channels-last.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torchvision
from torch import Tensor, nn

from archfit.bench import Suite, main, product
from archfit_ops import convert, freeze

Prepare = Callable[[nn.Module, Tensor], Callable[[Tensor], Any]]
NETWORKS = ("resnet50", "resnet18", "vgg16_bn", "resnext50_32x4d", "densenet121", "mobilenet_v2")


def network(name: str, batch: int) -> tuple[nn.Module, Tensor]:
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = torchvision.models.get_model(name)
        images = torch.randn(batch, 3, 224, 224, dtype=torch.bfloat16)
    model = model.to(torch.bfloat16, memory_format=torch.channels_last)
    return model, images.contiguous(memory_format=torch.channels_last)


def inference(name: str, prepare: Prepare, batch: int) -> Callable[[], Any]:
    model, images = network(name, batch)
    return functools.partial(prepare(model.eval(), images), images)


def training(name: str, prepare: Prepare, batch: int) -> Callable[[], Any]:
    """Returns a forward and backward pass. An optimizer would add the same time to each variant."""
    model, images = network(name, batch)
    run = prepare(model.train(), images)

    def step() -> None:
        with torch.enable_grad():
            run(images).sum().backward()
        model.zero_grad()

    return step


def calibrated(model: nn.Module, images: Tensor) -> nn.Module:
    return freeze(model, calibration=[images[:32]])


def with_first_layers_in_float(model: nn.Module, images: Tensor) -> nn.Module:
    """Leaves the first layers in float, as a trained ResNet needs, though random weights do not."""
    return freeze(model, skip=["conv1", "layer1.0"], calibration=[images[:32]])


BF16: dict[str, Prepare] = {"bf16": lambda model, _: model}
PEERS: dict[str, Prepare] = {
    "compiled": lambda model, _: torch.compile(model, dynamic=False),
    **BF16,
}
SERVED: dict[str, Prepare] = {"calibrated": calibrated, "frozen": lambda model, _: freeze(model)}
CONVERTED: dict[str, Prepare] = {"converted": lambda model, _: convert(model)}


def suite(
    title: str, setup: Callable[..., Any], ours: dict[str, Prepare], peers: dict[str, Prepare]
) -> Suite:
    name = title.removesuffix("-training")
    functions, baselines = (
        {key: functools.partial(setup, name, prepare) for key, prepare in side.items()}
        for side in (ours, peers)
    )
    return Suite(title, product(batch=[128]), functions, baselines)


SUITES = [
    suite("resnet50", inference, SERVED | {"float-start": with_first_layers_in_float}, PEERS),
    *(suite(name, inference, SERVED, PEERS) for name in NETWORKS[1:]),
    *(suite(f"{name}-training", training, CONVERTED, BF16) for name in NETWORKS),
]

if __name__ == "__main__":
    torch.backends.cudnn.benchmark = True
    main(SUITES)
