"""Real text for the language-model examples."""

import argparse
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from torch import Tensor


def add_text_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--text",
        type=Path,
        help="a UTF-8 file; by default, the Python Software Foundation's language reference, "
        "which ships with Python",
    )


def token_rows(tokenizer: Any, file: Path | None, rows: int, length: int) -> Tensor:
    """Returns the start of the text as `[rows, length]` tokens."""
    text = file.read_text(encoding="utf-8-sig") if file else "\n".join(topics.values())
    tokens = tokenizer(text, return_tensors="pt", verbose=False).input_ids[0]
    if len(tokens) < rows * length:
        raise SystemExit(
            f"the text has {len(tokens)} tokens; give one with {rows * length} or more"
        )
    return tokens[: rows * length].view(rows, length)
