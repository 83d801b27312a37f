"""Returns frozen experts to float when peft adapts them, since it adds to their float weights.

peft looks for such weights among the model's parameters, and would silently skip frozen ones.
"""

import contextlib
import functools
from collections.abc import Iterator

import torch
from torch import nn

from archfit_ops._compat.peft import wrap_adapter_injection
from archfit_ops._compat.torch import parameter_dict
from archfit_ops.layers.experts import frozen_experts
from archfit_ops.layers.frozen_format import weight_names
from archfit_ops.models.freeze_layers import unfreeze, weights_of
from archfit_ops.models.kinds import EXPERTS
from archfit_ops.models.report import record_reasons
from archfit_ops.models.selection import ADAPTED, Layer


@contextlib.contextmanager
def _listed_as_parameters(model: nn.Module) -> Iterator[None]:
    """Lists the frozen experts' weights as `meta` parameters inside the block, for peft to find."""
    for module in frozen_experts(model).values():
        for name, weight in weights_of(module).items():
            parameter_dict(module)[name] = nn.Parameter(torch.empty(weight.shape, device="meta"))
    try:
        yield
    finally:
        for module in frozen_experts(model).values():
            for name in weight_names(module):
                parameter_dict(module).pop(name, None)


def _unfreeze_targets(model: nn.Module, targets: list[str]) -> None:
    for path, module in frozen_experts(model).items():
        keys = (f".{path}.{name}" for name in weight_names(module))
        if any(key.endswith(f".{target}") for key in keys for target in targets):
            unfreeze(module)
            record_reasons([Layer(path, module, EXPERTS, ADAPTED)])


@functools.cache
def let_peft_adapt_experts() -> None:
    wrap_adapter_injection(_listed_as_parameters, _unfreeze_targets)
