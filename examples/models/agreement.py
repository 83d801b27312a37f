"""How far a converted model's logits are from the original's."""

import argparse
from collections.abc import Callable

import torch

from archfit_ops import conversion_report, convert


def add_device_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")


@torch.no_grad()
def compare_with_float32(
    name: str, model: torch.nn.Module, logits: Callable[[], torch.Tensor], limit: float
) -> None:
    """Converts the model, and exits with an error if the relative L2 error is over `limit`."""
    torch.backends.cudnn.allow_tf32 = False  # or the reference would not be float32
    model.eval()
    expected = logits()
    convert(model)
    actual = logits()
    error = float((actual - expected).norm() / expected.norm())
    agreeing = int((actual.argmax(-1) == expected.argmax(-1)).sum())
    print(conversion_report(model))
    print(f"{name} on {actual.device}: relative L2 error {error:.4f} (limit {limit})")
    print(f"top-1 agreement: {agreeing} of {len(expected)}")
    if not error <= limit:
        raise SystemExit("the error is over the limit")
