"""Compares a model's hooks and replaced `forward` methods with those that it was calibrated with.

A graph cannot see what they do, and they may change the values that the scales were measured on.
They are identified by module path and name, since only those survive copying and saving.
"""

import functools
import zlib
from collections.abc import Iterator, Mapping
from operator import attrgetter
from types import MethodType
from typing import Any, NamedTuple

from torch import nn
from torch.jit import ScriptModule

from archfit_ops._compat.accelerate import ORIGINAL_FORWARD, accelerate_hooks
from archfit_ops._compat.torch import (
    COMPILED_CHILD,
    child_dict,
    forward_hooks,
    forward_pre_hooks,
    has_forward_hooks,
)
from archfit_ops.layers.forms import is_form_method

# This buffer holds the `checksum` of the hooks at calibration, if there were any.
HOOKS = "static_hooks"
# These only record outputs, move tensors, or compute a weight from others that are watched.
_HARMLESS = (
    "transformers.utils.output_capturing.",
    "accelerate.hooks.add_hook_to_module.",
    "accelerate.hooks.AlignDevicesHook",
    "accelerate.hooks.CpuOffload",
    "torch.nn.utils.",
)


class Hook(NamedTuple):
    path: str
    when: str  # "before", "after" or "around" `forward`; stored checksums cover these words
    name: str


def _attached_to(module: Any) -> Iterator[tuple[str, Any]]:
    """Yields each hook or replaced `forward` of a module, with when it runs."""
    yield from (("before", hook) for hook in forward_pre_hooks(module).values())
    yield from (("after", hook) for hook in forward_hooks(module).values())
    own = vars(module)
    if isinstance(module, ScriptModule) or COMPILED_CHILD in child_dict(module):
        return  # torch itself sets the `forward` of scripted and compiled modules
    yield from (("around", hook) for hook in accelerate_hooks(module))
    for found in (own.get("forward"), own.get(ORIGINAL_FORWARD)):
        is_original = found is None or found == MethodType(type(module).forward, module)
        if not (is_original or is_form_method(found)):
            yield "around", found


def hooks_in(modules: Mapping[nn.Module, str]) -> list[Hook]:
    """Returns the hooks that may change values, given a mapping from modules to their paths."""
    hooks = []
    for module, path in modules.items():
        own = module.__dict__  # this runs on every call, so the case of no hooks must be fast
        is_replaced = "forward" in own and not is_form_method(own["forward"])
        if is_replaced or has_forward_hooks(module):
            for when, hook in _attached_to(module):
                called = hook.func if isinstance(hook, functools.partial) else hook
                named = called if hasattr(called, "__qualname__") else type(called)
                home = getattr(named, "__module__", "")  # a method written in C has none
                if not f"{home}.{named.__qualname__}".startswith(_HARMLESS):
                    place = path.replace(f".{COMPILED_CHILD}", "")
                    hooks.append(Hook(place, when, named.__qualname__))
    return hooks


def checksum(hooks: list[Hook]) -> int:
    """Returns a positive int32, or 0 for no hooks. The order of one module's hooks matters."""
    text = repr([tuple(hook) for hook in sorted(hooks, key=attrgetter("path"))])
    return (zlib.crc32(text.encode()) // 2 or 1) if hooks else 0


def hook_problem(modules: Mapping[nn.Module, str], calibrated: int) -> str | None:
    """Returns a reason if the hooks do not have the checksum `calibrated`, or else None."""
    if checksum(hooks := hooks_in(modules)) == calibrated:
        return None
    places = ", ".join(dict.fromkeys(hook.path for hook in hooks)) or "no module"
    return (
        f"the model's hooks and replaced forwards, now on {places}, are not those that it was "
        "calibrated with; restore those, or calibrate again"
    )
