"""Runs `hooks.py`, but imports torch first, while archfit has no task for it yet."""

import gc
import importlib

from . import hooks
from .channel import ask


def main() -> None:
    gc.disable()  # until `hooks.main` has imported the rest
    try:
        importlib.import_module(".capture", __package__)
    except Exception:
        ask("task")  # until then, the log belongs to another process
        raise
    hooks.main()
