"""Imports torch while archfit has no task for this process yet, and then runs `hooks.py`."""

import gc
import importlib

from . import hooks
from .channel import ask


def main() -> None:
    gc.disable()  # `hooks.main` enables it again after its own imports.
    try:
        importlib.import_module(".capture", __package__)
    except Exception:
        ask("task")  # Wait before failing, because another process is still using the log.
        raise
    hooks.main()
