"""Reads from the GPU without waiting for it, and detects CUDA graph capture, which forbids that."""

import torch
from torch import Tensor


def is_being_captured(tensor: Tensor | None) -> bool:
    """Returns whether the tensor is on a GPU and the current stream is capturing a CUDA graph."""
    return type(tensor) is Tensor and tensor.is_cuda and torch.cuda.is_current_stream_capturing()


class HostCopy:
    """An asynchronous copy of a tensor to the host."""

    def __init__(self, tensor: Tensor) -> None:
        self._copy, self._arrival = tensor.to("cpu", non_blocking=True), None
        if tensor.is_cuda:
            self._arrival = torch.cuda.current_stream(tensor.device).record_event()

    def has_arrived(self) -> bool:
        return self._arrival is None or self._arrival.query()

    def wait(self) -> Tensor:
        if self._arrival is not None:
            self._arrival.synchronize()
        return self._copy
