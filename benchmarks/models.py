"""Whole models in bf16, frozen and converted, eager and compiled: python benchmarks/models.py"""

from collections.abc import Callable
from typing import Any

import torch
import torchvision
from torch import Tensor, nn
from torch.nn import functional

from archfit.bench import Suite, main, product
from archfit_ops import convert, freeze

Build = Callable[..., tuple[nn.Module, Tensor]]
Prepare = Callable[[nn.Module], nn.Module]


class LlamaBlock(nn.Module):
    """One block with the sizes of Llama 3 8B, less the rotary embedding."""

    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.RMSNorm(4096), nn.RMSNorm(4096)
        self.qkv = nn.Linear(4096, (32 + 8 + 8) * 128, bias=False)
        self.out = nn.Linear(4096, 4096, bias=False)
        self.gate_and_up = nn.Linear(4096, 2 * 14336, bias=False)
        self.down = nn.Linear(14336, 4096, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        heads = self.qkv(self.attention_norm(x)).unflatten(-1, (-1, 128)).transpose(1, 2)
        q, k, v = heads.split([32, 8, 8], dim=1)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        gate, up = self.gate_and_up(self.mlp_norm(x)).chunk(2, dim=-1)
        result: Tensor = x + self.down(functional.silu(gate) * up)
        return result


def llama(tokens: int) -> tuple[nn.Module, Tensor]:
    return LlamaBlock(), torch.randn(1, tokens, 4096)


def resnet(batch: int) -> tuple[nn.Module, Tensor]:
    model = torchvision.models.resnet50().to(memory_format=torch.channels_last)
    return model, torch.randn(batch, 3, 224, 224).contiguous(memory_format=torch.channels_last)


def variant(build: Build, prepare: Prepare, compiled: bool) -> Callable[..., Callable[[], Any]]:
    def setup(**case: int) -> Callable[[], Any]:
        with torch.device("cuda"):
            model, x = build(**case)
        model, x = model.bfloat16().train(torch.is_grad_enabled()), x.bfloat16()
        model = prepare(model)
        run = torch.compile(model, dynamic=False) if compiled else model
        return lambda: run(x)

    return setup


def suite(name: str, build: Build, **values: list[int]) -> Suite:
    def pair(prefix: str, prepare: Prepare) -> dict[str, Any]:
        return {
            prefix: variant(build, prepare, False),
            f"{prefix}-compiled": variant(build, prepare, True),
        }

    functions = pair("frozen", freeze) | pair("int8", convert)
    return Suite(name, product(**values), functions, pair("bf16", lambda model: model))


if __name__ == "__main__":
    torch.backends.cudnn.benchmark = True
    main([suite("llama-block", llama, tokens=[4096]), suite("resnet50", resnet, batch=[128])])
