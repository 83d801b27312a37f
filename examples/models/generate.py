"""Generates text the fast way, on a GPU: a static cache, compiled into a CUDA graph.

pip install transformers accelerate
python examples/models/generate.py [MODEL] [--tokens N] [--int8-head]
"""

import argparse
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from archfit_ops import hf


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompt", default="An assignment statement")
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--int8-head", action="store_true")
    args = parser.parse_args()
    config = hf.Int8Config(include=["lm_head"] * args.int8_head)
    model = AutoModelForCausalLM.from_pretrained(
        args.model, quantization_config=config, device_map="cuda", dtype=torch.bfloat16
    )
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    prompt = tokenizer(args.prompt, return_tensors="pt").to("cuda")

    for run in ("compiling", "recording", "replaying"):
        start = time.perf_counter()
        tokens = model.generate(
            **prompt,
            max_new_tokens=args.tokens,
            cache_implementation="static",
            compile_config=hf.compile_config(),
        )[0, prompt.input_ids.shape[1] :].tolist()
        print(f"{run}: {len(tokens) / (time.perf_counter() - start):.1f} tokens a second")
    print(args.prompt + tokenizer.decode(tokens, skip_special_tokens=True))


if __name__ == "__main__":
    main()
