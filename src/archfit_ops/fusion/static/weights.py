"""Notices when the float tensors that a calibration's scales depend on get other values.

The kernels would follow a changed BatchNorm, but its results could then saturate.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from archfit_ops._torch import version_of

WEIGHTS = "static_weights"  # a captured module's buffer: `summary` as it was when calibrating
_RELATIVE, _ABSOLUTE = 0.02, 1e-6  # wide enough for casts to 16 bits


def _before_last_convolution(root: nn.Module, graph: fx.Graph) -> list[nn.Module]:
    """A head comes after every scale, so it can be trained or replaced freely."""
    used, count = dict[nn.Module, None](), 0
    for node in graph.nodes:
        if node.op == "get_attr":
            used[root.get_submodule(node.target.rpartition(".")[0])] = None
        elif node.op == "call_module":
            module = root.get_submodule(node.target)
            count = len(used) if isinstance(module, nn.Conv2d) else count
            used |= dict.fromkeys(module.modules())
    return list(used)[:count]


def _summary(modules: Sequence[nn.Module]) -> Tensor:
    """Returns each vector's values, and the length of each row of the larger tensors."""
    parts = [
        tensor.flatten().float() if tensor.dim() < 2 else tensor.flatten(1).float().norm(dim=1)
        for module in modules
        for name, tensor in sorted({**module._parameters, **module._buffers}.items())
        if tensor is not None and tensor.is_floating_point()
        if not name.startswith(("static_", "weight_scale"))
        if name not in module._non_persistent_buffers_set
    ]
    return torch.cat(parts).detach().cpu() if parts else torch.zeros(0, device="cpu")


def summary(root: nn.Module, graph: fx.Graph) -> Tensor:
    return _summary(_before_last_convolution(root, graph))


class _Stamp:
    """Notes which tensors some modules have, where they are, and how often each was written."""

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        tables: list[Any] = [table for m in modules for table in (m._parameters, m._buffers)]
        self._tables = [table for table in tables if table]
        self._identities = self._identities_now()
        found = (tensor for table in self._tables for tensor in table.values())
        tensors = [t for t in found if t is not None and t.dtype != torch.int8]
        # torch.export puts placeholders in the tensors' places while it runs.
        self.has_values = all(type(t) in (Tensor, nn.Parameter) and not t.is_meta for t in tensors)
        self._tensors = [t for t in tensors if self.has_values and not t.is_inference()]
        self._marks = self._marks_now()

    def _identities_now(self) -> list[int]:
        return [id(tensor) for table in self._tables for tensor in table.values()]

    def _marks_now(self) -> list[int]:
        return [*map(Tensor.data_ptr, self._tensors), *map(version_of, self._tensors)]

    def is_current(self) -> bool:
        return self._identities_now() == self._identities and self._marks_now() == self._marks


class WeightWatch:
    """Comparing values waits for the GPU, so it does that only when there is a sign of a change."""

    def __init__(self, graph: fx.Graph) -> None:
        self._graph, self._are_same = graph, True
        self._stamp: _Stamp | None = None

    def look_again(self) -> None:
        """Fused optimizers, and writes to a tensor's `.data`, leave no sign."""
        self._stamp = None

    def are_as_calibrated(self, root: nn.Module) -> bool:
        saved, stamp = root._buffers.get(WEIGHTS), self._stamp
        if saved is None:  # an earlier release calibrated it
            return True
        if stamp is None or not stamp.is_current():
            stamp = _Stamp(modules := _before_last_convolution(root, self._graph))
            can_read = stamp.has_values and type(saved) is Tensor and not saved.is_meta
            if can_read and not (saved.is_cuda and torch.cuda.is_current_stream_capturing()):
                now, then = _summary(modules), saved.float().cpu()
                self._are_same = len(now) == len(then) and now.allclose(then, _RELATIVE, _ABSOLUTE)
                self._stamp = stamp
        return self._are_same
