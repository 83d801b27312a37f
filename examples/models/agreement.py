"""Measures how far a frozen model's logits are from the original's."""

import argparse
from collections.abc import Callable, Iterable

import torch

from archfit_ops import conversion_report, freeze


def add_device_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")


@torch.no_grad()
def compare_with_float32(
    name: str,
    model: torch.nn.Module,
    logits: Callable[[], torch.Tensor],
    goal: float,
    calibration: Iterable[torch.Tensor] | None = None,
) -> None:
    """Freezes the model, and prints its relative L2 error beside the goal for it."""
    torch.backends.cudnn.allow_tf32 = False  # or the reference would not be float32
    model.eval()
    expected = logits()
    freeze(model, calibration=calibration)
    actual = logits()
    error = float((actual - expected).norm() / expected.norm())
    each = (actual - expected).norm(dim=-1) / expected.norm(dim=-1)
    agreeing = int((actual.argmax(-1) == expected.argmax(-1)).sum())
    print(f"{name} on {actual.device}\n{conversion_report(model)}")
    verdict = "within" if error <= goal else "OVER"
    print(f"relative L2 error: {error:.4f}, {verdict} the goal of {goal}")
    print(f"for one input: median {each.median():.4f}, worst {each.max():.4f}")
    print(f"top-1 agreement: {agreeing} of {len(expected)}")
