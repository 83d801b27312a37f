"""Times mixtures of experts, diffusion, vision models and generation: python benchmarks/jobs.py

Each model has random weights, and runs eagerly and compiled into a CUDA graph.
Compiling SDXL takes minutes.
"""

import functools
import importlib
from collections.abc import Callable
from typing import Any

from models import LLAMA_8B, VOCABULARY, Prepare, Setup, bf16, from_config, torchao_fp8

# isort: split
import torch
import transformers
from torch import Tensor, nn

from archfit.bench import Suite, main, product
from archfit_ops import freeze, hf

Job = Callable[..., tuple[nn.Module, dict[str, Any]]]


def normal(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16)


def qwen3_moe(layers: int, tokens: int) -> tuple[nn.Module, dict[str, Any]]:
    """Builds some blocks of Qwen3-30B-A3B, which routes each token to 8 of 128 experts."""
    model = from_config("qwen3_moe", num_hidden_layers=layers, head_dim=128, vocab_size=VOCABULARY)
    return model, {"input_ids": torch.randint(VOCABULARY, (1, tokens))}


def flux(double: int, single: int) -> tuple[nn.Module, dict[str, Any]]:
    """Builds some FLUX blocks of each kind, with one step's inputs for a 1,024 x 1,024 image."""
    diffusers = importlib.import_module("diffusers")
    return diffusers.FluxTransformer2DModel(num_layers=double, num_single_layers=single), {
        "hidden_states": normal(1, 4096, 64),
        "encoder_hidden_states": normal(1, 512, 4096),
        "pooled_projections": normal(1, 768),
        "timestep": torch.full((1,), 0.5),
        "img_ids": torch.rand(4096, 3, dtype=torch.float32) * 64,
        "txt_ids": torch.zeros(512, 3, dtype=torch.float32),
    }


def sdxl(batch: int) -> tuple[nn.Module, dict[str, Any]]:
    """Builds SDXL's whole UNet, with one step's inputs for 1,024 x 1,024 images."""
    diffusers = importlib.import_module("diffusers")
    model = diffusers.UNet2DConditionModel(
        block_out_channels=(320, 640, 1280),
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        transformer_layers_per_block=(1, 2, 10),
        attention_head_dim=(5, 10, 20),
        cross_attention_dim=2048,
        use_linear_projection=True,
        addition_embed_type="text_time",
        addition_time_embed_dim=256,
        projection_class_embeddings_input_dim=2816,
    )
    return model.to(memory_format=torch.channels_last), {
        "sample": normal(batch, 4, 128, 128).contiguous(memory_format=torch.channels_last),
        "timestep": torch.tensor(500),
        "encoder_hidden_states": normal(batch, 77, 2048),
        "added_cond_kwargs": {"text_embeds": normal(batch, 1280), "time_ids": normal(batch, 6)},
    }


def timm_model(name: str) -> Job:
    def job(batch: int) -> tuple[nn.Module, dict[str, Any]]:
        import timm

        x = normal(batch, 3, 224, 224).contiguous(memory_format=torch.channels_last)
        return timm.create_model(name).to(memory_format=torch.channels_last), {"x": x}

    return job


def forward(job: Job, prepare: Prepare, compiled: bool = False) -> Setup:
    def setup(**case: int) -> Callable[[], Any]:
        torch.manual_seed(0)
        torch.set_default_dtype(torch.bfloat16)  # float32 would take thrice the memory
        with torch.device("cuda"):
            model, inputs = job(**case)
        torch.set_default_dtype(torch.float32)
        model = prepare(model.bfloat16().eval())
        run = torch.compile(model, dynamic=False, mode="reduce-overhead") if compiled else model
        for _ in range(2):  # a CUDA graph is recorded on the second call
            run(**inputs)
        return lambda: run(**inputs)

    return setup


def generation(prepare: Prepare, default_config: bool = False) -> Setup:
    """Times `generate` with a static cache, so that transformers runs each step as a CUDA graph."""

    @functools.cache
    def build() -> Any:
        config = transformers.AutoConfig.for_model(
            "llama", vocab_size=128256, eos_token_id=None, **LLAMA_8B
        )
        with torch.device("cuda"):
            make: Any = transformers.AutoModelForCausalLM.from_config
            model = prepare(make(config, dtype=torch.bfloat16).eval())
        torch.cuda.empty_cache()
        return model

    def setup(batch: int, prompt: int, tokens: int) -> Callable[[], Any]:
        model, ids = build(), torch.randint(VOCABULARY, (batch, prompt), device="cuda")
        settings: dict[str, Any] = {
            "max_new_tokens": tokens,
            "attention_mask": torch.ones_like(ids),
        }
        settings["compile_config"] = None if default_config else hf.compile_config()
        call = functools.partial(model.generate, ids, cache_implementation="static", **settings)
        for _ in range(2):  # the graph is recorded again if the cache's address changes
            call()
        return call

    return setup


def with_int8_head(model: nn.Module) -> nn.Module:
    return freeze(model, include="lm_head")


def suite(name: str, job: Job, **case: int) -> Suite:
    ours = {"frozen": forward(job, freeze), "frozen-compiled": forward(job, freeze, compiled=True)}
    peers = {"bf16": forward(job, bf16), "bf16-compiled": forward(job, bf16, compiled=True)}
    peers["fp8-compiled"] = forward(job, torchao_fp8, compiled=True)
    return Suite(name, [case], ours, peers)


SUITES = [
    suite("qwen3-moe", qwen3_moe, layers=4, tokens=4096),
    suite("flux", flux, double=2, single=4),
    suite("sdxl", sdxl, batch=2),
    suite("convnext-tiny", timm_model("convnext_tiny"), batch=128),
    suite("convnext-base", timm_model("convnext_base"), batch=64),
    # These have narrow layers, and should be no slower than bf16.
    suite("vit-tiny", timm_model("vit_tiny_patch16_224"), batch=128),
    suite("swin-tiny", timm_model("swin_tiny_patch4_window7_224"), batch=128),
    suite("resnet50-uncalibrated", timm_model("resnet50"), batch=128),
    suite("mobilenet-uncalibrated", timm_model("mobilenetv2_100"), batch=128),
    Suite(
        "generate",
        product(batch=[1, 16], prompt=[128], tokens=[128]),
        {
            "frozen": generation(freeze),
            "int8-head": generation(with_int8_head),
            "usual-config": generation(freeze, default_config=True),
        },
        {"bf16": generation(bf16), "fp8": generation(torchao_fp8)},
    ),
]

if __name__ == "__main__":
    torch.backends.cudnn.benchmark = True
    with torch._dynamo.config.patch(automatic_dynamic_shapes=False, cache_size_limit=64):
        main(SUITES)
