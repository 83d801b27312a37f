"""Reading from the GPU without waiting for it, which a CUDA graph's capture does not allow."""

import torch
from torch import Tensor


def is_being_captured(tensor: Tensor | None) -> bool:
    return type(tensor) is Tensor and tensor.is_cuda and torch.cuda.is_current_stream_capturing()


class HostCopy:
    """A tensor on its way to the host."""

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
