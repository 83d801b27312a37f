"""Compares a model's hooks and replaced `forward` methods with those that it was calibrated with.

No graph can see what they do, and they may change the values that the scales were measured on.
"""

import zlib
from collections.abc import Mapping
from itertools import repeat

import torch
from torch import Tensor, nn

from archfit_ops.layers.forms import runs_own_forward

HOOKS = "static_hooks"  # a buffer beside `static_weights`, if there were hooks: where they were
_PROBLEM = "its hooks are not those that it was calibrated with; undo that, or calibrate again"
_ONLY_OBSERVES = "transformers.utils.output_capturing"  # it leaves its hooks on for good
Hooks = dict[str, list[object]]


def _hooks_of(module: nn.Module) -> list[object]:
    hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
    hooks += [] if runs_own_forward(module) else [module.forward]
    return [hook for hook in hooks if getattr(hook, "__module__", None) != _ONLY_OBSERVES]


def _hooks_in(members: Mapping[nn.Module, str]) -> Hooks:
    return {path: hooks for module, path in members.items() if (hooks := _hooks_of(module))}


def _checksum(hooks: Hooks) -> int:
    """Returns a positive int32, or 0 for no hooks. Their names may differ in another program."""
    places = sorted((path, len(found)) for path, found in hooks.items())
    return (zlib.crc32(repr(places).encode()) // 2 or 1) if hooks else 0


def hooks_entry(members: Mapping[nn.Module, str]) -> Tensor | None:
    checksum = _checksum(_hooks_in(members))
    return torch.tensor(checksum, device="cpu") if checksum else None


class HookWatch:
    def __init__(self, entry: Tensor | None) -> None:
        self._saved = 0 if entry is None or entry.is_meta else int(entry)
        self._accepted: Hooks | None = None  # the first ones that were in the saved places
        self._last: tuple[object, ...] = ()
        self._problem: str | None = None

    def follow(self, members: Mapping[nn.Module, str]) -> None:
        self._members, self._attributes, self._last = members, list(map(vars, members)), ()
        self._tables = [t for m in members for t in (m._forward_pre_hooks, m._forward_hooks)]

    def problem(self) -> str | None:
        """Every call asks, so it only looks closely after a change."""
        forwards = list(map(dict.get, self._attributes, repeat("forward")))
        if (forwards, self._tables) != self._last:
            hooks = _hooks_in(self._members)
            if self._accepted is None and _checksum(hooks) == self._saved:
                self._accepted = hooks
            self._problem = None if hooks == self._accepted else _PROBLEM
            self._last = forwards, list(map(dict, self._tables))
        return self._problem
