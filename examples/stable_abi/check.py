"""Compares the installed example with torch's own operator, on the CPU and on any GPU."""

import platform
import sys
from pathlib import Path

import torch

sys.path.remove(str(Path(__file__).resolve().parent))  # the sources would hide the installed one

from softshrink import softshrink


def compare(device: str) -> None:
    x = torch.randn(1000, 333, device=device)
    for view in (x, x.t(), x[::3, 1:], x[:0]):
        torch.testing.assert_close(softshrink(view, 0.5), torch.nn.functional.softshrink(view, 0.5))


devices = ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]
for device in devices:
    compare(device)
if "cuda" in devices:
    with torch.cuda.stream(torch.cuda.Stream()):
        compare("cuda")
print(f"right on {' and '.join(devices)}: Python {platform.python_version()}, {torch.__version__}")
