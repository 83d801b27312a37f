"""Freezes a sentiment classifier and compares its logits with float32's, on real sentences.

    pip install transformers
    python examples/models/distilbert.py [FILE]

The file has a sentence on each line. The default, reviews.txt, holds film reviews, which are
what the model was trained on; literature.txt holds lines of public-domain books.
"""

import argparse
from pathlib import Path

import torch
from agreement import add_device_option, compare_with_float32
from transformers import AutoModelForSequenceClassification, AutoTokenizer

NAME = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
BATCH_SIZE = 16


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument(
        "file", nargs="?", type=Path, default=Path(__file__).with_name("reviews.txt")
    )
    add_device_option(parser)
    args = parser.parse_args()
    lines = args.file.read_text(encoding="utf-8-sig").splitlines()
    sentences = [line for line in lines if line.strip() and not line.startswith("#")]
    if not sentences:
        parser.error(f"{args.file} holds no sentence; put one on each line")
    model = AutoModelForSequenceClassification.from_pretrained(NAME).to(args.device)
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    sentences.sort(key=len)  # for less padding
    batches = [
        tokenizer(sentences[i : i + BATCH_SIZE], padding=True, truncation=True, return_tensors="pt")
        for i in range(0, len(sentences), BATCH_SIZE)
    ]

    def logits() -> torch.Tensor:
        return torch.cat([model(**batch.to(args.device)).logits for batch in batches])

    compare_with_float32(NAME, model, logits, goal=0.03)


if __name__ == "__main__":
    main()
