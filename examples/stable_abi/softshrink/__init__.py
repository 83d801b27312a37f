"""`softshrink(x, by)` moves each element of `x` toward zero by `by`, and stops at zero."""

import importlib

import torch

from softshrink._archfit import BUILD, check

check()

importlib.import_module("softshrink._cpu")
if BUILD["cuda"] and torch.version.cuda:
    importlib.import_module("softshrink._cuda")

softshrink = torch.ops.softshrink.softshrink

__all__ = ["softshrink"]
