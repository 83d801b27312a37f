"""Freezes a language model, saves and reloads it, fine-tunes it with LoRA, and samples from it.

pip install transformers accelerate peft
python examples/models/language_model.py [MODEL] [--text FILE] [--steps N]
"""

import argparse
import tempfile
from typing import Any

import torch
from agreement import add_device_option
from peft import LoraConfig, PeftModel, get_peft_model
from texts import add_text_option, token_rows
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from archfit_ops import conversion_report, freeze
from archfit_ops.hf import Int8Config

LENGTH, HELD_OUT = 128, 4


@torch.no_grad()
def loss_on(model: Any, rows: Tensor) -> float:
    return float(model.eval()(input_ids=rows, labels=rows).loss)


def fine_tune(model: Any, rows: Tensor) -> None:
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)
    model.train()
    for row in rows.split(1):
        model(input_ids=row, labels=row).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=16)
    parser.add_argument("--prompt", default="An assignment statement")
    add_text_option(parser)
    add_device_option(parser)
    args = parser.parse_args()
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    rows = token_rows(tokenizer, args.text, args.steps + HELD_OUT, LENGTH).to(args.device)
    training, held_out = rows[: args.steps], rows[args.steps :]

    # Each weight is quantized as it is read, so the whole float model is never in memory.
    place = {"device_map": args.device, "dtype": "auto" if rows.is_cuda else torch.float32}
    model = AutoModelForCausalLM.from_pretrained(
        args.model, quantization_config=Int8Config(), **place
    )
    print(conversion_report(model))
    print(f"{model.get_memory_footprint() / 1e6:.0f} MB; loss {loss_on(model, held_out):.3f}")

    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        model = AutoModelForCausalLM.from_pretrained(folder, **place)
    print(f"saved and reloaded: loss {loss_on(model, held_out):.3f}")

    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"))
    fine_tune(model, training)
    print(f"after {args.steps} steps of LoRA: loss {loss_on(model, held_out):.3f}")

    # The adapter can be served beside the frozen weights. Merging it needs the float weights.
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder, save_embedding_layers=False)
        in_float = AutoModelForCausalLM.from_pretrained(args.model, **place)
        model = freeze(PeftModel.from_pretrained(in_float, folder).merge_and_unload())
    print(f"merged and frozen again: loss {loss_on(model, held_out):.3f}")

    prompt = tokenizer(args.prompt, return_tensors="pt").to(args.device)
    sampled = model.generate(**prompt, max_new_tokens=32, do_sample=True, temperature=0.7)
    print(tokenizer.decode(sampled[0], skip_special_tokens=True))


if __name__ == "__main__":
    main()
