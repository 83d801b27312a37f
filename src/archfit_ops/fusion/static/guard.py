"""Decides, on each call, whether a traced graph is still what its module's `forward` would do."""

import inspect
from typing import Any

from torch import nn
from torch.jit import ScriptModule

from archfit_ops._compat.torch import child_dict, forward_hooks, forward_pre_hooks
from archfit_ops.fusion.static.symbolic_run import PROGRAM, SymbolicModel, is_torch_layer
from archfit_ops.fusion.static.symbols import UncapturableError
from archfit_ops.fusion.static.tracing import Traced
from archfit_ops.layers.bypassing import global_obstacle
from archfit_ops.layers.forms import form_of, is_form_method

_READ_ON_EVERY_CALL = {*dir(nn.Module()), "channels_last"}


def _is_setting(value: object) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_is_setting, value))
    return value is None or isinstance(value, bool | int | float | str) or inspect.isroutine(value)


def _description(module: nn.Module) -> object:
    """Returns the class, `forward`, form and settings of a leaf layer, which the plan relies on.

    Returns None for other modules, whose behaviour the symbolic run checks.
    """
    if not (is_torch_layer(module) or type(module).__name__ == "FrozenBatchNorm2d"):
        return None
    settings = {
        name: repr(value)
        for name, value in vars(module).items()
        if _is_setting(value) and name not in _READ_ON_EVERY_CALL and "_archfit" not in name
    }
    return type(module), type(module).forward, form_of(module), settings


class _Snapshot:
    """Caches the checks that depend only on the modules' attributes, until one of those changes.

    It has no reference to the root module, which owns it, since that would make a cycle.
    """

    def __init__(self, root: nn.Module, guard: "Guard") -> None:
        named = dict(root.named_modules())
        self.members = [m for m in named.values() if not isinstance(m, ScriptModule)][1:]
        self.classes: list[Any] = [type(root), *map(type, self.members)]
        self.forwards = {cls: cls.forward for cls in self.classes}
        self.live = [part for m in self.members for part in (vars(m), child_dict(m))]
        self.live.append(child_dict(root))
        self.copies = [dict(part) for part in self.live]
        self.root_attributes = {**vars(root), PROGRAM: None}
        self.symbolic = SymbolicModel(root, guard.opaque)
        self.modules = [named.get(path) for path in guard.paths[1:]]
        watched = {path: named.get(path) for path in guard.described if path not in guard.opaque}
        self.changed = [
            path
            for path, module in watched.items()
            if module is None
            or module.training
            or ("forward" in vars(module) and not is_form_method(module.forward))
            or _description(module) != guard.described[path]
        ]
        self.hook_owners = [path for path, module in watched.items() if module is not None]
        self.hooks = [forward_hooks(named[path]) for path in self.hook_owners]
        self.hooks += [forward_pre_hooks(named[path]) for path in self.hook_owners]

    def is_current(self, root: nn.Module) -> bool:
        try:
            return (
                self.live == self.copies
                and {**vars(root), PROGRAM: None} == self.root_attributes
                and [type(root), *map(type, self.members)] == self.classes
                and all(cls.forward is forward for cls, forward in self.forwards.items())
            )
        # A tensor or an array has been replaced, and comparing the two gives no single bool.
        except (RuntimeError, ValueError):
            return False


class Guard:
    """Compares a module's current settings, hooks and symbolic run with those of its trace."""

    def __init__(self, root: nn.Module, traced: Traced) -> None:
        self.steps, self.opaque = traced.steps, set(traced.opaque)
        used = [target for op, target, _, _ in traced.steps if op in ("enter", "call_module")]
        owners = [t.rpartition(".")[0] for op, t, _, _ in traced.steps if op == "get_attr"]
        self.paths = list(dict.fromkeys(["", *used, *owners]))
        self.described = {path: _description(root.get_submodule(path)) for path in used if path}
        self._snapshot: _Snapshot | None = None
        self._lasting_problem: str | None = None

    def modules_of(self, root: nn.Module) -> list[Any] | str:
        """Returns the modules that `paths` names, or else the reason not to run the graph."""
        if problem := self._lasting_problem or global_obstacle():
            return problem
        snapshot = self._snapshot
        if snapshot is None or not snapshot.is_current(root):
            snapshot = self._snapshot = _Snapshot(root, self)
        if snapshot.changed or any(snapshot.hooks):
            hooks = zip(snapshot.hook_owners * 2, snapshot.hooks, strict=True)
            path = [*snapshot.changed, *(path for path, found in hooks if found)][0]
            return f"{path} is in training mode, has a hook or was changed"
        try:
            steps = snapshot.symbolic.record_steps()
        except UncapturableError as error:
            # Removing the symbols that `forward` has kept is too slow to repeat on every call.
            if snapshot.symbolic.has_leaked:
                self._lasting_problem = str(error)
            return str(error)
        if steps != self.steps:
            return "its forward no longer computes what was traced; undo that, or calibrate again"
        return [root, *snapshot.modules]
