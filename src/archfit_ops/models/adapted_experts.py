"""peft adapts stacked experts by adding to their float weights, so frozen ones must thaw for it.

It finds them among the model's parameters, and would otherwise skip them without a word.
"""

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from archfit_ops.layers.experts import frozen_experts
from archfit_ops.layers.frozen_format import weight_names
from archfit_ops.models.freeze_layers import thaw, weights_of
from archfit_ops.models.kinds import EXPERTS
from archfit_ops.models.report import record_reasons
from archfit_ops.models.selection import ADAPTED, Layer


@contextlib.contextmanager
def _listed_as_parameters(model: nn.Module) -> Iterator[None]:
    for module in frozen_experts(model).values():
        for name, weight in weights_of(module).items():
            module._parameters[name] = nn.Parameter(torch.empty(weight.shape, device="meta"))
    try:
        yield
    finally:
        for module in frozen_experts(model).values():
            for name in weight_names(module):
                module._parameters.pop(name, None)


def _thaw_targets(model: nn.Module, targets: list[str]) -> None:
    for path, module in frozen_experts(model).items():
        keys = (f".{path}.{name}" for name in weight_names(module))
        if any(key.endswith(f".{target}") for key in keys for target in targets):
            thaw(module)
            record_reasons([Layer(path, module, EXPERTS, ADAPTED)])


@functools.cache
def let_peft_adapt_experts() -> None:
    tuner = sys.modules["peft.tuners.tuners_utils"].BaseTuner
    if not hasattr(tuner, "_inject_parameters"):  # a release that adapts no experts
        return
    inject_adapter, inject_parameters = tuner.inject_adapter, tuner._inject_parameters

    @functools.wraps(inject_adapter)
    def list_and_inject(self: Any, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        with _listed_as_parameters(model):
            return inject_adapter(self, model, *args, **kwargs)

    @functools.wraps(inject_parameters)
    def thaw_and_inject(
        self: Any, peft_config: Any, model: nn.Module, *args: Any, **kwargs: Any
    ) -> Any:
        _thaw_targets(model, peft_config.target_parameters)
        return inject_parameters(self, peft_config, model, *args, **kwargs)

    tuner.inject_adapter, tuner._inject_parameters = list_and_inject, thaw_and_inject
