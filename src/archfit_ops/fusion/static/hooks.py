"""Compares a model's hooks and replaced `forward` methods with those that it was calibrated with.

No graph can see what they do, and they may change the values that the scales were measured on.
They are known by their places and names, since only those outlive a copy or a saved file.
"""

import functools
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from archfit_ops.layers.forms import is_form_method

HOOKS = "static_hooks"  # a buffer beside `static_weights`, if there were any: their `checksum`
# These only record outputs, move tensors, or compute a weight from others that are watched.
_HARMLESS = (
    "transformers.utils.output_capturing.",
    "accelerate.hooks.add_hook_to_module.",
    "accelerate.hooks.AlignDevicesHook",
    "torch.nn.utils.",
)


def _attached_to(module: nn.Module) -> Iterator[tuple[str, Any]]:
    yield from (("before", hook) for hook in module._forward_pre_hooks.values())
    yield from (("after", hook) for hook in module._forward_hooks.values())
    for name in ("forward", "_old_forward", "_hf_hook"):  # accelerate sets all three
        found = vars(module).get(name)
        is_own = is_form_method(found) or getattr(found, "__func__", None) is type(module).forward
        if found is not None and not is_own:
            yield "around", found


def hooks_in(modules: Mapping[nn.Module, str]) -> list[tuple[str, str, str]]:
    """Takes modules with their paths. Returns each hook's path, when it runs, and its name."""
    hooks = []
    for module, path in modules.items():
        own = module.__dict__  # every call asks, so the usual module is dismissed quickly
        is_replaced = "forward" in own and not is_form_method(own["forward"])
        if is_replaced or own["_forward_hooks"] or own["_forward_pre_hooks"]:
            for when, hook in _attached_to(module):
                called = hook.func if isinstance(hook, functools.partial) else hook
                named = called if hasattr(called, "__qualname__") else type(called)
                home = getattr(named, "__module__", "")  # a method written in C has none
                if not f"{home}.{named.__qualname__}".startswith(_HARMLESS):
                    hooks.append((path, when, named.__qualname__))
    return hooks


def checksum(hooks: list[tuple[str, str, str]]) -> int:
    """Returns a positive int32, or 0 for no hooks."""
    return (zlib.crc32(repr(sorted(hooks)).encode()) // 2 or 1) if hooks else 0


def hook_problem(modules: Mapping[nn.Module, str], calibrated: int) -> str | None:
    if checksum(hooks := hooks_in(modules)) == calibrated:
        return None
    now = f"it now has one on {hooks[0][0]}" if hooks else "it now has none"
    return (
        f"the model was calibrated with other hooks or replaced forwards ({now}); "
        "undo that, or calibrate again"
    )
