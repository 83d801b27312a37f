"""Small models with random weights, for the tests of the int8 layers."""

import pytest
import torch
from torch import nn


def image_model():
    layers = [nn.Conv2d(8, 8, 3), nn.ReLU(), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(72, 40), nn.LayerNorm(40), nn.Linear(40, 8, bias=False))


def images(device="cpu"):
    return torch.randn(4, 8, 5, 5, device=device)


def transformers_model(family, **changes):
    """It needs transformers, but no download."""
    transformers = pytest.importorskip("transformers")
    shared = {"vocab_size": 100, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    shared |= {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    grouped = {"intermediate_size": 160, "num_key_value_heads": 2}
    auto, settings = {
        "llama": (transformers.AutoModelForCausalLM, {"intermediate_size": 160}),
        "qwen3": (transformers.AutoModelForCausalLM, grouped | {"head_dim": 32}),
        "gemma2": (transformers.AutoModelForCausalLM, grouped | {"head_dim": 32}),
        "mixtral": (transformers.AutoModelForCausalLM, grouped),
        "phi3": (transformers.AutoModelForCausalLM, grouped),
        "bert": (transformers.AutoModelForMaskedLM, {"intermediate_size": 160}),
        "gpt2": (transformers.AutoModelForCausalLM, {"n_positions": 32}),
        "t5": (transformers.AutoModelForSeq2SeqLM, {"d_ff": 160, "decoder_start_token_id": 0}),
    }[family]
    config = transformers.AutoConfig.for_model(family, **(shared | settings | changes))
    return auto.from_config(config).eval()


def tokens():
    return torch.randint(3, 100, (2, 12), generator=torch.Generator().manual_seed(0))


@torch.no_grad()
def logits(model, device="cpu"):
    return model(input_ids=tokens().to(device), labels=tokens().to(device)).logits


class GatedBlock(nn.Module):
    """A stored model names this class."""

    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = (nn.Linear(32, 32) for _ in range(3))
        self.act = nn.ReLU()

    def forward(self, x):
        return self.down(self.act(self.gate(x)) * self.up(x))
