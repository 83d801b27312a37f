"""Compares frozen language models with their float32 originals, on real text.

pip install transformers
python examples/models/perplexity.py [MODEL ...] [--text FILE] [--no-rotate] [--int8-head]
"""

import argparse
import copy
import math

import torch
from agreement import add_device_option
from texts import add_text_option, token_rows
from torch.nn import functional
from transformers import AutoModelForCausalLM, AutoTokenizer

from archfit_ops import conversion_report, freeze

KL_GOALS = {"HuggingFaceTB/SmolLM2-135M-Instruct": 0.005, "openai-community/gpt2": 0.003}
PERPLEXITY_GOAL = 0.01
CONTEXT = 1024


@torch.no_grad()
def compare(name: str, args: argparse.Namespace) -> bool:
    """Prints the figures, and returns whether they meet the goals."""
    original = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(args.device)
    frozen = copy.deepcopy(original)
    if args.int8_head:  # untie the head from the embedding, so that it can be frozen
        frozen.lm_head.weight = torch.nn.Parameter(frozen.lm_head.weight.clone())
    freeze(frozen, rotate=args.rotate, include=["lm_head"] * args.int8_head)
    tokenizer = AutoTokenizer.from_pretrained(name)
    rows = token_rows(tokenizer, args.text, math.ceil(args.tokens / CONTEXT), CONTEXT)
    sums = torch.zeros(3, device=args.device)
    for row in rows.to(args.device):
        expected, actual = (m(row[None]).logits[0, :-1].log_softmax(-1) for m in (original, frozen))
        kl = functional.kl_div(actual, expected, reduction="batchmean", log_target=True)
        sums += torch.stack([kl, *(functional.nll_loss(p, row[1:]) for p in (expected, actual))])
    kl, *losses = (sums / len(rows)).tolist()
    before, after = map(math.exp, losses)
    print(f"{name} on {args.device}, {rows.numel()} tokens\n{conversion_report(frozen)}")
    print(f"KL from float32: {kl:.4f}")
    print(f"perplexity: {before:.2f} in float32, {after:.2f} frozen ({after / before - 1:+.2%})\n")
    return kl <= KL_GOALS.get(name, math.inf) and abs(after / before - 1) <= PERPLEXITY_GOAL


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("models", nargs="*", default=list(KL_GOALS))
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--no-rotate", dest="rotate", action="store_false")
    parser.add_argument("--int8-head", action="store_true")
    add_text_option(parser)
    add_device_option(parser)
    args = parser.parse_args()
    if missed := [name for name in args.models if not compare(name, args)]:
        raise SystemExit(f"over the goal for KL or perplexity: {', '.join(missed)}")


if __name__ == "__main__":
    main()
