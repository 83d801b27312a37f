"""Stops training that was meant to reach frozen weights, and would silently leave them out."""

import functools
import weakref
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from archfit_ops.layers.frozen import is_frozen
from archfit_ops.models.selection import adapters_in

_GUARD = "_archfit_training_guard"
_guarded: weakref.WeakSet[nn.Module] = weakref.WeakSet()
_checked: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()


class TrainingGuard:
    """Pickled models name this class. A model holds one so that its copies are guarded too."""

    def __init__(self, model: nn.Module | None) -> None:
        self.model = weakref.ref(model) if model is not None else lambda: None
        if model is not None:
            _watch_optimizers()
            _guarded.add(model)

    def __reduce__(self) -> tuple[Any, ...]:
        return TrainingGuard, (self.model(),)


def guard_training(model: nn.Module) -> None:
    vars(model)[_GUARD] = TrainingGuard(model)


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_check_first_step)


def _check_first_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """An optimizer that has every parameter of a model is meant to train the whole of it."""
    if torch.compiler.is_compiling() or optimizer in _checked:
        return
    trained = {
        id(p) for group in optimizer.param_groups for p in group["params"] if p.requires_grad
    }
    for model in list(_guarded):
        own = set(map(id, model.parameters()))
        is_whole = own and own <= trained and not any(True for _ in adapters_in(model))
        if is_whole and any(map(is_frozen, model.modules())):
            raise RuntimeError(
                f"this optimizer trains the whole of a frozen {type(model).__name__}, but its int8 "
                "weights cannot be trained. Add an adapter such as LoRA, or use convert in place "
                "of freeze. To train only some of the float parameters, such as a head, call "
                "requires_grad_(False) on the others"
            )
    _checked.add(optimizer)
