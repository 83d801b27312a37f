"""Fuses the operators around int8 layers under `torch.compile`, in a pass over Inductor's graph."""

import importlib


def install() -> None:
    """Installs the pass. Inductor is slow to import, so this runs once our operators are traced."""
    importlib.import_module("archfit_ops.fusion.inductor.graph_pass").install()
