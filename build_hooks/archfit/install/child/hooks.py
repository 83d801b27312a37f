"""Calls one hook of a package's build backend."""

import gc
import importlib
import sys
from typing import Any

from . import plugins
from .channel import ask
from .watching import VariableWatcher


def _load_backend(name: str, folders: list[str]) -> Any:
    sys.path[:0] = folders
    module, _, attributes = name.partition(":")
    backend = importlib.import_module(module)
    for attribute in filter(None, attributes.split(".")):
        backend = getattr(backend, attribute)
    return backend


def main() -> None:
    task = ask("task")
    plugins.allowed.update(task["plugins"])
    plugins.hide_others()
    if task["machine"] is not None:
        # Collecting garbage among torch's objects would slow its import, and later the exit.
        gc.disable()
        from . import capture, planned_machine

        gc.freeze()
        gc.enable()
        planned_machine.show_to_torch(task["machine"])
        capture.take_over(task["hook"], task["arguments"][-1] or {})
    watcher = VariableWatcher()
    hook = getattr(_load_backend(task["backend"], task["backend_path"]), task["hook"], None)
    result = hook(*task["arguments"]) if hook else None
    ask("done", result=result, variables=sorted(watcher.variables))
