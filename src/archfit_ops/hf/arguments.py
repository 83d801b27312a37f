"""Finds and checks the arguments of `from_pretrained` that a quantizer must honour or refuse."""

import inspect
from collections.abc import Mapping
from typing import Any


def loading_arguments() -> dict[str, Any]:
    """Returns the local variables of the `from_pretrained` that is calling a quantizer.

    Neither library tells a quantizer of a `key_mapping`, or of a plan for tensor parallelism.
    """
    frame: Any = inspect.currentframe()
    while frame.f_code.co_name != "from_pretrained":
        frame = frame.f_back
    return dict(frame.f_locals)


def refuse_offloading(device_map: Any) -> None:
    places = set(map(str, device_map.values())) if isinstance(device_map, dict) else set()
    if "disk" in places or ("cpu" in places and len(places) > 1):
        raise ValueError(
            "device_map offloads part of the model to the CPU or the disk, which frozen layers "
            "do not support; give it more GPU memory, or load it in float and use convert"
        )


def refuse_tensor_parallelism(arguments: Mapping[str, Any]) -> None:
    """Raises `ValueError` if these arguments of `from_pretrained` ask for tensor parallelism."""
    given = [name for name in ("tp_plan", "tp_size") if arguments.get(name) is not None]
    distributed = arguments.get("distributed_config")
    if getattr(distributed, "tp_plan", None) or (getattr(distributed, "tp_size", None) or 1) > 1:
        given.append("distributed_config")
    if getattr(arguments.get("parallel_config"), "tensor_parallel_config", None):
        given.append("parallel_config")
    if given:
        raise ValueError(
            f"{given[0]} asks for tensor parallelism, which int8 layers do not support; leave it "
            "out, and use a device_map to spread the layers over several GPUs"
        )
