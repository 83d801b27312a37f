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
    """Registers a frozen model for the check that runs before each optimizer's first step.

    The model holds this object, so its copies are registered too. Pickled models name this class.
    """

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
    if torch.compiler.is_compiling() or optimizer in _checked:
        return
    trained = {
        id(p) for group in optimizer.param_groups for p in group["params"] if p.requires_grad
    }
    for model in list(_guarded):
        if _is_meant_for_frozen_layers(model, trained) and not any(
            True for _ in adapters_in(model)
        ):
            raise RuntimeError(
                f"this optimizer trains the whole of a frozen {type(model).__name__}, or most of "
                "it, but its int8 weights cannot be trained. Add an adapter such as LoRA, or use "
                "convert in place of freeze. To train only a head, or only the norms, call "
                "requires_grad_(False) on the rest; to train both, give each its own optimizer"
            )
    _checked.add(optimizer)


def _is_meant_for_frozen_layers(model: nn.Module, trained: set[int]) -> bool:
    """Whether the optimizer has the whole model, or the blocks of at least half its frozen layers.

    Blocks are counted because a model may keep some parameters fixed, as Whisper does its position
    embeddings. One block is not enough, since a head may have a frozen layer of its own.
    """
    own = [p for p in model.parameters() if id(p) in trained]
    frozen = {name: module for name, module in model.named_modules() if is_frozen(module)}
    if not own or not frozen:
        return False
    if all(id(p) in trained for p in model.parameters()):
        return True
    if all(p.dim() < 2 for p in own):  # only norms and biases
        return False
    biases = {id(p) for module in frozen.values() for p in module.parameters()}
    reached = sum(_block_parameters(model, name, biases) <= trained for name in frozen)
    return reached > 1 and 2 * reached >= len(frozen)


def _block_parameters(model: nn.Module, name: str, biases: set[int]) -> set[int]:
    """Returns the ids of the parameters in the block of the layer `name`.

    A layer's block is the nearest module around it that has parameters other than `biases`.
    """
    while True:
        name = name.rpartition(".")[0]
        found = set(map(id, model.get_submodule(name).parameters()))
        if found - biases or not name:
            return found
