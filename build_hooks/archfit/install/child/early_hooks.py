"""Runs `hooks.py`, but imports torch first, while archfit has no task for it yet."""

import gc
import importlib

from . import hooks


def main() -> None:
    gc.disable()  # until `hooks.main` has imported the rest
    importlib.import_module(".capture", __package__)
    hooks.main()
