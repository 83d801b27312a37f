"""Times models whose layers are too narrow to gain from int8 alone: python benchmarks/narrow.py

They run eagerly. A CUDA graph shows the GPU's time, and the `-host` suites show the host's.
Use transformers 5.27 or later: older releases give attention a slow mask during graph capture.
"""

import dataclasses
from collections.abc import Callable

from models import BF16, BOTH, FROZEN, Build, eager, from_config, suite

# isort: split
import torch
from torch import Tensor, nn
from torch.nn import functional

from archfit.bench import main


class FunctionalMlp(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(7))

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = torch.relu(layer(x))
        return x


class FunctionalSwiGlu(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.gate, self.up = nn.Linear(width, 3 * width), nn.Linear(width, 3 * width)
        self.down = nn.Linear(3 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.down(functional.silu(self.gate(x)) * self.up(x))
        return y


def functional_swiglus(width: int) -> nn.Module:
    return nn.Sequential(*(FunctionalSwiGlu(width) for _ in range(4)))


def sequential_mlp(width: int) -> nn.Module:
    return nn.Sequential(*(m for _ in range(7) for m in (nn.Linear(width, width), nn.ReLU())))


def torch_encoder(width: int) -> nn.Module:
    layer = nn.TransformerEncoderLayer(width, 8, 4 * width, batch_first=True)
    return nn.TransformerEncoder(layer, 4)


def minilm() -> nn.Module:
    return from_config("bert", hidden_size=384, num_hidden_layers=6, intermediate_size=1536)


def vit_tiny() -> nn.Module:
    import timm

    model: nn.Module = timm.create_model("vit_tiny_patch16_224")
    return model


def swin_tiny() -> nn.Module:
    import torchvision

    model: nn.Module = torchvision.models.swin_t()
    return model


def on_floats(make: Callable[[], nn.Module], *shape: int) -> Build:
    return lambda batch: (make(), torch.randn(batch, *shape, dtype=torch.bfloat16))


def on_tokens(make: Callable[[], nn.Module], length: int) -> Build:
    return lambda batch: (make(), torch.randint(1000, (batch, length)))


def encoder_of(family: str) -> Callable[[], nn.Module]:
    return lambda: from_config(family).get_submodule("encoder")


MODELS = {
    "sequential-mlp-256": (on_floats(lambda: sequential_mlp(256), 256), 65536),
    "sequential-mlp-768": (on_floats(lambda: sequential_mlp(768), 768), 4096),
    "functional-mlp-256": (on_floats(lambda: FunctionalMlp(256), 256), 65536),
    "functional-mlp-768": (on_floats(lambda: FunctionalMlp(768), 768), 4096),
    "functional-swiglu-256": (on_floats(lambda: functional_swiglus(256), 256), 65536),
    "torch-encoder-256": (on_floats(lambda: torch_encoder(256), 256, 256), 128),
    "torch-encoder-512": (on_floats(lambda: torch_encoder(512), 256, 512), 64),
    "minilm": (on_tokens(minilm, 128), 256),
    "t5-small": (on_tokens(encoder_of("t5"), 256), 64),
    "whisper-tiny": (on_floats(encoder_of("whisper"), 80, 3000), 16),
    "vit-tiny": (on_floats(vit_tiny, 3, 224, 224), 128),
    "torchvision-swin-tiny": (on_floats(swin_tiny, 3, 224, 224), 64),
}
SUITES = [
    each
    for name, (build, batch) in MODELS.items()
    for each in (
        suite(name, eager(build), {"batch": batch}, BOTH, BF16, graph=True),
        dataclasses.replace(
            suite(f"{name}-host", eager(build), {"batch": 1}, FROZEN, BF16), clock="host"
        ),
    )
]

if __name__ == "__main__":
    main(SUITES)
