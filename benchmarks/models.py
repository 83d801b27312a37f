"""Times whole models against bf16 and torchao's row-wise fp8: python benchmarks/models.py

The transformers package builds them, with its default arguments and random weights.
"""

import functools
import gc
import importlib.util
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

# transformers imports a package named kernels, and would find this folder's kernels.py instead.
sys.path[:] = [path for path in sys.path if Path(path).resolve() != Path(__file__).resolve().parent]

import torch
import transformers
from torch import Tensor, nn

from archfit.bench import Suite, UnsupportedError, main, product
from archfit_ops import convert, freeze

Build = Callable[..., tuple[nn.Module, Tensor]]
Prepare = Callable[[nn.Module], nn.Module]
Setup = Callable[..., Callable[[], Any]]

VOCABULARY = 4096  # small, so that the embedding does not hide the layers' memory
LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8}
QWEN_1_7B = {"hidden_size": 2048, "intermediate_size": 6144, "num_key_value_heads": 8}


def from_config(family: str, **settings: int) -> nn.Module:
    config = transformers.AutoConfig.for_model(family, **settings)
    model: nn.Module = transformers.AutoModel.from_config(config)  # type: ignore[no-untyped-call]
    return model


def text_model(family: str, **sizes: int) -> Build:
    def build(layers: int, batch: int, tokens: int) -> tuple[nn.Module, Tensor]:
        model = from_config(family, num_hidden_layers=layers, **sizes)
        return model, torch.randint(VOCABULARY, (batch, tokens))

    return build


def vit(batch: int) -> tuple[nn.Module, Tensor]:
    return from_config("vit"), torch.randn(batch, 3, 224, 224, dtype=torch.bfloat16)


def torchao_fp8(model: nn.Module) -> nn.Module:
    if importlib.util.find_spec("torchao") is None:
        raise UnsupportedError("it needs pip install torchao")
    from torchao.quantization import Float8DynamicActivationFloat8WeightConfig, PerRow, quantize_

    # By default it turns on Inductor's slow autotuning, for every model in the process.
    config = Float8DynamicActivationFloat8WeightConfig(
        granularity=PerRow(), set_inductor_config=False
    )
    quantize_(model, config)
    return model


def prepared(build: Build, prepare: Prepare, case: dict[str, int]) -> tuple[nn.Module, Tensor]:
    """Builds and prepares a model, and prints its memory, which the runner does not report."""
    gc.collect()
    before = torch.cuda.memory_allocated()
    with torch.device("cuda"):
        model, x = build(**case)
    model = prepare(model.bfloat16())
    gc.collect()
    held = torch.cuda.memory_allocated() - before - x.nbytes
    name = getattr(prepare, "__name__", "")
    print(f"{type(model).__name__} {name} holds {held / 1e6:.0f} MB", file=sys.stderr)
    return model, x


def inference(build: Build, prepare: Prepare, compiled: bool = False) -> Setup:
    def setup(**case: int) -> Callable[[], Any]:
        model, x = prepared(build, prepare, case)
        run = torch.compile(model.eval(), dynamic=False) if compiled else model.eval()
        return lambda: run(x)

    return setup


def training(build: Build, prepare: Prepare) -> Setup:
    """Times a forward and backward pass. An optimizer would add the same time to each variant."""

    def setup(**case: int) -> Callable[[], Any]:
        model, x = prepared(build, prepare, case)
        grad = torch.randn_like(model.train()(x).last_hidden_state)

        def step() -> None:
            with torch.enable_grad():
                model(x).last_hidden_state.backward(grad)
            model.zero_grad()

        return step

    return setup


def bf16(model: nn.Module) -> nn.Module:
    return model


def unfused(model: nn.Module) -> nn.Module:
    return freeze(model, fuse=False)


def int8_backward(model: nn.Module) -> nn.Module:
    return convert(model, int8_backward=True)


def norms_only(model: nn.Module) -> nn.Module:
    """Converts only the norms, to show how much of a converted model's gain is not from int8."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "only .* parameters are in int8 layers")
        return convert(model, ops=["nn.RMSNorm"])


def suite(
    name: str,
    variant: Callable[[Prepare], Setup],
    case: dict[str, int],
    ours: dict[str, Prepare],
    peers: dict[str, Prepare],
    graph: bool = False,
) -> Suite:
    setups = ({key: variant(prepare) for key, prepare in side.items()} for side in (ours, peers))
    return Suite(name, product(**{k: [v] for k, v in case.items()}), *setups, graph=graph)  # type: ignore[misc, arg-type]


def eager(build: Build) -> Callable[[Prepare], Setup]:
    return functools.partial(inference, build)


def compiled(build: Build) -> Callable[[Prepare], Setup]:
    return functools.partial(inference, build, compiled=True)


llama = text_model("llama", vocab_size=VOCABULARY, **LLAMA_8B)
qwen = text_model("qwen3", vocab_size=VOCABULARY, num_attention_heads=16, **QWEN_1_7B)
PROMPT, TOKEN = ({"layers": 4, "batch": 1, "tokens": tokens} for tokens in (4096, 1))
SENTENCES = {"layers": 12, "batch": 64, "tokens": 256}
FROZEN: dict[str, Prepare] = {"frozen": freeze}
BOTH: dict[str, Prepare] = {**FROZEN, "unfused": unfused}
BF16: dict[str, Prepare] = {"bf16": bf16}
PEERS: dict[str, Prepare] = {**BF16, "torchao-fp8": torchao_fp8}

SUITES = [
    suite("llama", eager(llama), PROMPT, BOTH, PEERS),
    suite("llama-compiled", compiled(llama), PROMPT, FROZEN, PEERS),
    suite("llama-token", eager(llama), TOKEN, BOTH, PEERS, graph=True),
    suite("qwen", eager(qwen), {"layers": 4, "batch": 8, "tokens": 1024}, BOTH, BF16),
    suite("bert", eager(text_model("bert")), SENTENCES, BOTH, BF16),
    suite("gpt2", eager(text_model("gpt2")), SENTENCES, BOTH, BF16),
    suite("vit", eager(vit), {"batch": 128}, BOTH, BF16),
    suite(
        "llama-training",
        functools.partial(training, llama),
        PROMPT | {"layers": 2},
        {"int8-backward": int8_backward, "converted": convert, "norms-only": norms_only},
        BF16,
    ),
]

if __name__ == "__main__":
    main(SUITES)
