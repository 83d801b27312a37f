"""Reads the hooks that accelerate adds to modules for a `device_map`, without importing it."""

from typing import Any

from torch import nn

# A hook replaces the module's `forward`, and keeps the original under this name.
ORIGINAL_FORWARD = "_old_forward"


def has_accelerate_hook(module: nn.Module) -> bool:
    return "_hf_hook" in vars(module)


def accelerate_hooks(module: nn.Module) -> list[Any]:
    """Returns the module's hooks. accelerate keeps several of them inside one `SequentialHook`."""
    hook = vars(module).get("_hf_hook")
    return [] if hook is None else list(getattr(hook, "hooks", [hook]))
