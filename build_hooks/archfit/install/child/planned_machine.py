"""Makes torch report the GPUs and toolkit that the build is for, and not those of this machine."""

from types import SimpleNamespace
from typing import Any

import torch
from torch.utils import cpp_extension

from .torch_internals import CUDA_VERSION_CHECKS, disable


class _Properties(SimpleNamespace):
    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"archfit builds for a kind of GPU, not for one card, so it cannot tell its {name}"
        )


def show_to_torch(machine: dict[str, Any]) -> None:
    """Patches `torch.cuda` to report one GPU for each target, and sets torch's CUDA_HOME."""
    devices = [_Properties(**device) for device in machine["devices"]]

    def properties(device: Any = None) -> _Properties:
        index = device if isinstance(device, int) else torch.device(device or "cuda").index
        if (index or 0) >= len(devices):
            raise RuntimeError(
                f"the script asks for GPU {index or 0}; this build has no such target"
            )
        return devices[index or 0]

    def capability(device: Any = None) -> tuple[int, int]:
        return properties(device).major, properties(device).minor

    vars(torch.cuda).update(
        is_available=lambda: bool(devices),
        device_count=lambda: len(devices),
        current_device=lambda: 0,
        init=lambda: None,
        get_device_properties=properties,
        get_device_capability=capability,
        get_device_name=lambda device=None: properties(device).name,
    )
    vars(cpp_extension).update(
        CUDA_HOME=machine["cuda_home"],
        # ninja is not needed, but torch would pass other flags without it.
        is_ninja_available=lambda: True,
    )
    disable(cpp_extension, CUDA_VERSION_CHECKS)  # archfit checks the toolchain itself.
