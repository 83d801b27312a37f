"""Fuses a BatchNorm in training with the ReLU after it and the next convolution's quantizer."""

import itertools
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from archfit_ops._compat.torch import child_dict, has_backward_hooks
from archfit_ops.fusion.eager import children
from archfit_ops.fusion.eager.sequences import is_plain_sequential
from archfit_ops.layers.bypassing import global_obstacle
from archfit_ops.layers.conv import INT8_CONV2D
from archfit_ops.layers.forms import Form, can_bypass, form_of
from archfit_ops.layers.norms import INT8_BATCH_NORM
from archfit_ops.layers.relu import BIT_RELU
from archfit_ops.layers.scope import scope


def _has_form_and_no_hook(module: Any, form: Form) -> bool:
    """Returns whether the module has this form, and no forward or backward hook."""
    return form_of(module) is form and can_bypass(module) and not has_backward_hooks(module)


def _followers(modules: Mapping[str, Any], names: tuple[str, ...]) -> list[Any]:
    """Returns the first two of the named children that are not no-ops, padded with None."""
    active = (m for m in map(modules.get, names) if not children.is_no_op(m))
    return [*itertools.islice(active, 2), None, None][:2]


def _obstacle(modules: Mapping[str, Any], name: str, after: tuple[str, ...]) -> str | None:
    relu = _followers(modules, after)[0]
    if _has_form_and_no_hook(modules.get(name), INT8_BATCH_NORM) and _has_form_and_no_hook(
        relu, BIT_RELU
    ):
        return None
    return f"its {name}, or the ReLU after that, has a hook or is not converted"


@dataclass(frozen=True)
class TrainingRule:
    pipelines: tuple[tuple[str, tuple[str, ...]], ...]  # each BatchNorm, and the children after it
    order: tuple[str, ...] | None  # the names of the children, if the module is a Sequential

    description = "a BatchNorm that also applies its ReLU, in training"

    def obstacle(self, module: Any) -> str | None:
        modules = child_dict(module)
        return children.first_obstacle(_obstacle(modules, *each) for each in self.pipelines)

    def __call__(self, module: Any, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        modules = child_dict(module)
        is_stale = self.order is not None and self.order != tuple(modules)
        if is_stale or not torch.is_grad_enabled() or global_obstacle():
            return original(module, *args, **kwargs)
        readers: dict[Any, Any] = {}
        all_children = list(modules.values())
        for name, after in self.pipelines:
            norm, (relu, conv) = modules.get(name), _followers(modules, after)
            is_only_use = (
                _has_form_and_no_hook(norm, INT8_BATCH_NORM) and all_children.count(norm) == 1
            )
            if is_only_use and _has_form_and_no_hook(relu, BIT_RELU):
                readers[norm] = conv if _has_form_and_no_hook(conv, INT8_CONV2D) else None
        outer, scope.readers = scope.readers, readers
        try:
            return original(module, *args, **kwargs)
        finally:
            scope.readers, scope.rectified, scope.prequantized = outer, None, None


def training_rule(
    module: nn.Module, cls: Any, pipelines: Mapping[str, tuple[str, ...]]
) -> TrainingRule | None:
    modules, order = child_dict(module), None
    if is_plain_sequential(cls):
        order = tuple(modules)
        pipelines = {name: order[index + 1 :] for index, name in enumerate(order)}
    found = [
        (name, after)
        for name, after in pipelines.items()
        if form_of(modules.get(name)) is INT8_BATCH_NORM
        if form_of(_followers(modules, after)[0]) is BIT_RELU
    ]
    # A BatchNorm that is also registered deeper in the tree may be called from there too.
    uses = Counter(m for _, m in module.named_modules(remove_duplicate=False)) if found else {}
    found = [(name, after) for name, after in found if uses[modules[name]] == 1]
    return TrainingRule(tuple(found), order) if found else None
