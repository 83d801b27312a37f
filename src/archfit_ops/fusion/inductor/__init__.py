"""Fusion under `torch.compile`."""

import importlib


def install() -> None:
    """Inductor is slow to import, so it gets our pass only once our operators are traced."""
    importlib.import_module("archfit_ops.fusion.inductor.graph_pass").install()
