"""Builds a PyTorch CUDA extension for the GPUs, torch and toolkit of the user's machine."""

import importlib
from typing import TYPE_CHECKING, Any

from archfit.support.release import VERSION

if TYPE_CHECKING:
    from archfit.config.declarations import Extension, Flags, Source
    from archfit.packaging_.distribution import setup
    from archfit.planning.facts import facts
    from archfit.support.errors import ArchfitError
    from archfit.tuner.api import tune

__version__ = VERSION
__all__ = ["ArchfitError", "Extension", "Flags", "Source", "facts", "setup", "tune"]

# The public names are imported on first use, because tuning workers import this package in
# environments that may lack its dependencies.
_MODULE_OF = {
    "ArchfitError": "support.errors",
    "Extension": "config.declarations",
    "Flags": "config.declarations",
    "Source": "config.declarations",
    "facts": "planning.facts",
    "setup": "packaging_.distribution",
    "tune": "tuner.api",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'archfit' has no attribute {name!r}")
    return getattr(importlib.import_module(f"archfit.{_MODULE_OF[name]}"), name)
