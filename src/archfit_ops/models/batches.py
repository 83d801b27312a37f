"""Runs a model on the user's batches, and leaves both as they were."""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from archfit_ops._compat.torch import tree_leaves, tree_map_only


def batch_list(batches: Iterable[Any]) -> list[Any]:
    if isinstance(batches, Tensor | Mapping):
        raise TypeError("batches must be an iterable of inputs; for one batch, pass [batch]")
    if not (inputs := list(batches)):
        raise ValueError("batches is empty; give at least one input like those the model will see")
    return inputs


def map_tensors(function: Any, batch: Any) -> Any:
    return tree_map_only(Tensor, function, dict(batch) if isinstance(batch, Mapping) else batch)


def call_with(model: nn.Module, batch: Any) -> Any:
    """Calls the model on a copy of the batch, in case it writes to its input."""
    batch = map_tensors(Tensor.clone, batch)
    if isinstance(batch, dict):
        return model(**batch)
    return model(*batch) if isinstance(batch, tuple | list) else model(batch)


def _float_tensors(value: Any) -> Iterator[Tensor]:
    for leaf in tree_leaves(value):
        if isinstance(leaf, Tensor):
            yield from [leaf] if leaf.is_floating_point() else ()
        elif isinstance(leaf, Mapping):
            yield from _float_tensors(dict(leaf))
        elif dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
            yield from _float_tensors([getattr(leaf, f.name) for f in dataclasses.fields(leaf)])


def flat_output(model: nn.Module, batch: Any) -> Tensor:
    """Returns the output's `logits`, or else all its float tensors, as one float32 vector."""
    output = call_with(model, batch)
    if isinstance(output, Mapping) and "logits" in output:
        output = output["logits"]
    if not (tensors := list(_float_tensors(output))):
        raise TypeError(
            f"the model returned a {type(output).__name__} with no float tensor in it; "
            "wrap it in a module that returns the tensor that matters"
        )
    return torch.cat([tensor.flatten().to(tensors[0].device, torch.float32) for tensor in tensors])


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    fast_path = torch.backends.mha.get_fastpath_enabled()  # which would bypass an encoder's layers
    try:
        model.eval()
        torch.backends.mha.set_fastpath_enabled(False)
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fast_path)
        for module, training in modes.items():
            module.training = training
